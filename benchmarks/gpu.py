"""Times the modules on a GPU beside torch.nn's, which run on cuDNN."""

import argparse
import os
import sys
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from benchmarks import report
from benchmarks.timing import Clock, Job, Race
from benchmarks.workloads import CELLS, Shape, layers, our_layer, packed, parse_shape, training
from torch_ext._self_check import DRIVERS

SHAPES = [
    Shape(100, 32, 32, 32),
    Shape(200, 64, 64, 64),
    Shape(100, 1024, 64, 64),
    Shape(100, 1, 40, 128),
    Shape(64, 32, 128, 128, 2),
    Shape(200, 16, 256, 256, 2),
    Shape(128, 128, 256, 256),
    Shape(50, 64, 512, 512),
    Shape(1024, 16, 768, 768),
    Shape(100, 256, 1024, 1024),
]


class Precision(NamedTuple):
    dtype: torch.dtype
    tf32: bool  # on both sides
    bound: float  # on the relative distance between their results


PRECISIONS = {
    "float32": Precision(torch.float32, False, 1e-4),
    "tf32": Precision(torch.float32, True, 1e-2),
    "bfloat16": Precision(torch.bfloat16, False, 8e-2),
    "float16": Precision(torch.float16, False, 1e-2),
}


def plain_races(cell: str, shape: Shape, precision: str, **where: Any) -> Iterator[Race]:
    input, both = shape.input(**where), layers(cell, shape, **where)
    race = partial(Race, workload=f"{cell} {tuple(shape)}", rounded=["torch.nn"])
    jobs = {name: partial(layer, input) for name, layer in both.items()}
    yield race(f"inference, {precision}", jobs=jobs, trains=False)
    for work, given in {"training": input, "ragged training": packed(input, shape)}.items():
        jobs = {name: training(layer, given) for name, layer in both.items()}
        yield race(f"{work}, {precision}", jobs=jobs)


def option_races(cell: str, shape: Shape, **where: Any) -> Iterator[Race]:
    """Against cuDNN's plain cell."""
    options: dict[str, dict[str, Any]] = {"resets": {}, "Ba's layer norm": {"layer_norm": "ba"}}
    if cell == "LSTM":
        options["layer norm"] = {"layer_norm": True}
        options["peepholes"] = {"peephole": True}
        options["projection"] = {"proj_size": shape.hidden // 2}
    input, theirs = shape.input(**where), layers(cell, shape, **where)["torch.nn"]
    reset = torch.rand(input.shape[:2], device=input.device) < 0.05
    for name, settings in options.items():
        layer = our_layer(cell, shape, **settings, **where)
        run = layer if settings else partial(layer, reset=reset)
        race = partial(Race, workload=f"{cell} {tuple(shape)} {name}", tolerance=None)
        jobs = {"torch_ext": partial(run, input), "torch.nn": partial(theirs, input)}
        yield race("inference, options", jobs=jobs, trains=False)
        jobs = {"torch_ext": training(layer, input, run), "torch.nn": training(theirs, input)}
        yield race("training, options", jobs=jobs)


def forced_milliseconds(job: Job, clock: Clock) -> dict[str, float]:
    """Our time under each driver that can run the job."""
    times = {}
    for driver in DRIVERS:
        with patch.dict(os.environ, TORCH_EXT_CUDA_DRIVER=driver):
            try:
                times[driver] = 1e3 * clock.race({driver: job})[driver].seconds
            except RuntimeError as error:
                if f"{driver} needs" not in str(error):
                    raise
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=CELLS)
    parser.add_argument(
        "--shapes", nargs="+", type=parse_shape, default=SHAPES, metavar="T,B,I,H,D"
    )
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--drivers", action="store_true", help="also time each driver, in ms")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/gpu.json"))
    arguments = parser.parse_args()
    device = torch.get_device_module(arguments.device)
    if not device.is_available():
        parser.error(f"no {arguments.device} device is available")

    torch.manual_seed(0)
    clock = Clock(3, 0.006, pause=0, wait=partial(device.synchronize, arguments.device))
    results, wrong = [], []
    for name, cell, shape in product(arguments.precisions, arguments.cells, arguments.shapes):
        dtype, tf32, bound = PRECISIONS[name]
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
        where = {"device": arguments.device, "dtype": dtype}
        races = [*plain_races(cell, shape, name, **where)]
        if name == "bfloat16":
            races += option_races(cell, shape, **where)
        for race in races:
            with torch.set_grad_enabled(race.trains):
                distances, timings = race.check(), clock.race(race.jobs)
                ours = race.jobs["torch_ext"]
                drivers = forced_milliseconds(ours, clock) if arguments.drivers else {}
            group = str(race.group)
            results.append(report.result(group, race.workload, timings, distances, **drivers))
            if not all(distance <= bound for distance in distances.values()):
                wrong.append(f"{group}, {race.workload}: the results differ from torch.nn's")

    model = torch.cuda.get_device_name(arguments.device) if device is torch.cuda else "cpu"
    about = {"device": model, "torch": torch.__version__, "cuDNN": torch.backends.cudnn.version()}
    report.save(arguments.output, about, results)
    sys.exit("\n".join(wrong) or None)


if __name__ == "__main__":
    main()
