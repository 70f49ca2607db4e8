"""Times torch.nn's layers under `enable()`, beside the converted layers and the untouched ones."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

import torch_ext
from benchmarks import machine, report
from benchmarks.timing import Clock, Job, check_equal
from benchmarks.workloads import WORKLOADS, Shape, packed, training

# A decoder's loop of ten steps, as (B, H) with I = H.
DECODERS = [(batch, hidden) for hidden in (128, 512) for batch in (1, 8, 64)]
Race = tuple[str, str, Module, Callable[[Module], Job]]


def decode(cell: Module, frames: Tensor) -> tuple[Tensor]:
    state, outputs = None, []
    for frame in frames:
        state = cell(frame, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return (torch.stack(outputs),)


def layer_races(name: str) -> Iterator[Race]:
    for workload, shape in WORKLOADS.items():
        make, x = getattr(torch.nn, name), shape.input()
        layer = make(shape.features, shape.hidden, bidirectional=shape.directions == 2)
        yield "inference", workload, layer, lambda own, x=x: partial(own, x)
        yield "training", workload, layer, partial(training, input=x)
        if shape.batch > 1:
            yield "ragged", workload, layer, partial(training, input=packed(x, shape))


def cell_races(name: str) -> Iterator[Race]:
    for batch, hidden in DECODERS:
        cell, x = getattr(torch.nn, name)(hidden, hidden), Shape(10, batch, hidden, hidden).input()
        workload = f"B={batch} H={hidden}"
        yield "inference", workload, cell, lambda own, x=x: partial(decode, own, x)
        yield "training", workload, cell, lambda own, x=x: training(own, x, partial(decode, own))


def switched(job: Job, switch: Callable[[], Any]) -> Job:
    """Registering takes time, so it is left to the first call, which no round counts."""

    def run() -> Any:
        global _current
        if _current is not switch:
            _current = switch
            switch()
        return job()

    return run


_current = None


def main() -> None:
    layers = ["GRU", "LSTM", "RNN"]
    choices = [*layers, *(f"{name}Cell" for name in layers)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", nargs="+", choices=choices, default=choices)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/switch.json"))
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    results, clock = [], Clock(arguments.rounds, seconds_per_round=0.02, pause=0)
    for name in arguments.modules:
        races = layer_races(name) if name in layers else cell_races(name)
        for work, workload, theirs, make in races:
            jobs = {
                "enabled": switched(make(theirs), torch_ext.enable),
                "converted": switched(make(torch_ext.convert(theirs)), torch_ext.disable),
                "torch.nn": switched(make(theirs), torch_ext.disable),
            }
            with torch.inference_mode() if work == "inference" else contextlib.nullcontext():
                check_equal(jobs)
                timings = clock.race(jobs)
            enabled = timings["enabled"]
            ratios = {f"{peer} / enabled": timings[peer].over(enabled) for peer in list(jobs)[1:]}
            results.append(report.result(f"{name} {work}", workload, timings, **ratios))
    report.save(arguments.output, machine.describe(), results)


if __name__ == "__main__":
    main()
