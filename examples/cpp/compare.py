"""Compiles a frozen model, streams a recording through it in C++, and compares with Python.

`make cpp` builds stream_wav and then runs this. The model's weights are random.
"""

import argparse
import subprocess
import sys
import wave
from pathlib import Path

import numpy
import torch
from torch import Tensor

import torch_ext

RATE, HOP, LAYERS, HIDDEN, WORDS = 16000, 160, 2, 128, 12


class Spotter(torch.nn.Module):
    """One frame of a keyword spotter. Its caller keeps the state."""

    def __init__(self) -> None:
        super().__init__()
        self.front = torch.nn.Linear(HOP, 64)
        self.gru = torch.nn.GRU(64, HIDDEN, LAYERS)
        self.head = torch.nn.Linear(HIDDEN, WORDS)

    def forward(self, samples: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        output, state = self.gru(self.front(samples).relu()[None], state)
        return self.head(output[0]).softmax(-1), state


def write_chirp(path: Path) -> Tensor:
    """Returns its frames."""
    seconds = torch.arange(RATE) / RATE
    samples = (torch.sin(2 * torch.pi * 2000 * seconds**2) * 30000).short()
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(samples.numpy().tobytes())
    return samples.view(-1, 1, HOP) / 32768


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder in which CMake built stream_wav")
    build = parser.parse_args().build.resolve()
    model, recording = build / "spotter.pt2", build / "chirp.wav"

    torch.manual_seed(0)
    frozen, state = torch_ext.freeze(Spotter(), torch.int8), torch.zeros(LAYERS, 1, HIDDEN)
    frames = write_chirp(recording)
    settings = {"rate": RATE, "hop": HOP, "layers": LAYERS, "hidden": HIDDEN}
    torch._inductor.aoti_compile_and_package(
        torch.export.export(frozen, (frames[0].clone(), state)),
        package_path=str(model),
        inductor_configs={"aot_inductor.metadata": {k: str(v) for k, v in settings.items()}},
    )

    command = [build / "stream_wav", build / "kernels", model, recording]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    got, want = torch.from_numpy(numpy.loadtxt(lines.splitlines(), numpy.float32)), []
    for frame in frames:
        scores, state = frozen(frame, state)
        want.append(scores)
    error = (got - torch.cat(want)).abs().max().item()
    print(f"{len(got)} frames; C++ and Python differ by at most {error:.1e}")
    sys.exit(not error < 1e-6)


if __name__ == "__main__":
    main()
