"""One step at a time, in microseconds: torch.nn's module, ours, and torch.nn's under `enable()`.

The differences are a few microseconds, which a shared machine's noise would hide. So all the jobs
take turns, and each one's time is the least of its turns.
"""

import argparse
import time
import timeit
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

import torch_ext

STEPS = 5
NAMES = ("RNNCell", "GRUCell", "LSTMCell", "RNN", "GRU", "LSTM")
SIZES = tuple(product((1, 16), (32, 256)))  # B, and both I and H


def decode(module: Module, frames: list[Tensor], state: Any, trains: bool) -> Any:
    is_cell = frames[0].dim() == 2
    for frame in frames:
        state = module(frame, state) if is_cell else module(frame, state)[1]
    if trains:
        h = state[0] if isinstance(state, tuple) else state
        torch.autograd.grad(h.sum(), list(module.parameters()))
    return state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    seconds = parser.parse_args().seconds
    torch.set_num_threads(2)
    jobs = {}
    for name, (batch, size) in product(NAMES, SIZES):
        theirs = getattr(torch.nn, name)(size, size)
        frames = [torch.randn(*[1] * ("Cell" not in name), batch, size) for _ in range(STEPS)]
        with torch.no_grad():
            state = decode(theirs, frames, None, False)
        modules = {"torch": theirs, "ours": torch_ext.convert(theirs), "enable": theirs}
        for trains, (way, module) in product((False, True), modules.items()):
            jobs[name, trains, batch, size, way] = partial(decode, module, frames, state, trains)

    best, deadline = dict.fromkeys(jobs, float("inf")), time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for way in ("torch", "ours", "enable"):
            with torch_ext.enable() if way == "enable" else torch_ext.disable():
                for key in (key for key in jobs if key[-1] == way):
                    with torch.set_grad_enabled(key[1]):
                        best[key] = min(best[key], *timeit.repeat(jobs[key], number=1, repeat=4))
    for name, trains, (batch, size) in product(NAMES, (False, True), SIZES):
        keys = [(name, trains, batch, size, way) for way in ("torch", "ours", "enable")]
        theirs, ours, enabled = (best[key] / STEPS * 1e6 for key in keys)
        print(
            f"{name:8} {'training' if trains else 'inference':9} B {batch:2} H {size:3}  torch.nn "
            f"{theirs:6.1f}  ours {ours:6.1f} ({theirs / ours:.2f})  "
            f"enable {enabled:6.1f} ({theirs / enabled:.2f}, {enabled - ours:+.1f})"
        )


if __name__ == "__main__":
    main()
