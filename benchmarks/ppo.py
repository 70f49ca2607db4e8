"""Times an update of RecurrentPPO: as it comes, converted, and with the manual's policy."""

import re
from pathlib import Path
from typing import Any

import torch
from sb3_contrib import RecurrentPPO

import torch_ext
from benchmarks.timing import Clock


def main() -> None:
    torch.set_num_threads(2)
    page = (Path(__file__).parent.parent / "docs/ppo.md").read_text("utf-8")
    recipe: dict[str, Any] = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], recipe)
    policies = dict.fromkeys(("torch.nn", "convert"), "MlpLstmPolicy")
    updates = {}
    for name, policy in (policies | {"reset=": recipe["FusedPolicy"]}).items():
        agent = RecurrentPPO(policy, "CartPole-v1", n_epochs=2, seed=0, device="cpu")
        if name == "convert":
            torch_ext.convert(agent.policy)
        updates[name] = agent.learn(agent.n_steps).train
    timings = Clock().race(updates)
    for name, timing in timings.items():
        print(f"{name:10}{timing.seconds * 1e3:8.1f} ms{timings['torch.nn'].over(timing):8.2f}")


if __name__ == "__main__":
    main()
