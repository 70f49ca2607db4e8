"""Times forward and backward on a GPU, beside cuDNN and beside a plain PyTorch loop."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.loops import python_loop
from benchmarks.timing import Clock, Job, check_equal
from benchmarks.workloads import (
    VARIANTS,
    WORKLOADS,
    Shape,
    layers,
    our_layer,
    packed,
    training,
)

SHAPES = {**WORKLOADS, "narrow": Shape(200, 64, 64, 64), "many": Shape(100, 1024, 64, 64)}


def races(cell: str, shape: Shape, device: str) -> Iterator[tuple[str, dict[str, Job]]]:
    input, both = shape.input(device=device), layers(cell, shape, device=device)
    yield "training", {key: training(layer, input) for key, layer in both.items()}
    if shape.batch > 1:
        ragged = packed(input, shape)
        yield "ragged training", {key: training(layer, ragged) for key, layer in both.items()}
    layer = our_layer(cell, shape, device=device, **VARIANTS[cell])
    loop = training(layer, input, lambda x: python_loop(layer, x))
    yield "variant, loop", {"torch_ext": training(layer, input), "loop": loop}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/gpu.json"))
    arguments = parser.parse_args()
    device = torch.get_device_module(arguments.device)
    if not device.is_available():
        parser.error(f"no {arguments.device} device is available")
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # both sides compute in float32
    clock = Clock(rounds=3, pause=0, wait=device.synchronize)
    results = []
    for cell in VARIANTS:
        for name in arguments.shapes:
            for work, jobs in races(cell, SHAPES[name], arguments.device):
                check_equal(jobs, 1e-3)
                results.append(report.result(f"{cell} {work}", name, clock.race(jobs)))
    model = torch.cuda.get_device_name() if device is torch.cuda else arguments.device
    about = {"device": model, "torch": torch.__version__, "cuDNN": torch.backends.cudnn.version()}
    report.save(arguments.output, about, results)


if __name__ == "__main__":
    main()
