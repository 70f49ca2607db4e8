"""torch.nn's modules under `enable()` against the same without it, over dtypes and sizes.

A module's jobs take turns, and each one's time is the least of its turns.
"""

import argparse
import statistics
import time
import timeit
from collections.abc import Iterator
from itertools import product

import torch

import torch_ext
from benchmarks.steps import NAMES
from benchmarks.timing import Job
from benchmarks.workloads import training

DTYPES = ("float32", "float64", "bfloat16", "float16", "autocast")
STEPS, BATCHES, SIZES = (1, 4, 30), (1, 8, 64), (32, 256, 1024)
MOST_WORK = 2**28  # of T B H H, beyond which torch takes seconds

Call = tuple[str, int, int, int]  # the mode, T, B, and both I and H


def calls(name: str, dtype: str) -> Iterator[tuple[Call, Job]]:
    is_cell = "Cell" in name
    stored = torch.float32 if dtype == "autocast" else getattr(torch, dtype)
    for size in SIZES:
        module = getattr(torch.nn, name)(size, size, dtype=stored)
        run = torch.autocast("cpu")(module.forward) if dtype == "autocast" else module
        first = (lambda x, run=run: (run(x),)) if name in ("RNNCell", "GRUCell") else run
        for steps, batch in product(STEPS[:1] if is_cell else STEPS, BATCHES):
            if steps * batch * size**2 <= MOST_WORK:
                x = torch.randn(*[steps] * (not is_cell), batch, size, dtype=stored)
                yield ("inference", steps, batch, size), lambda run=run, x=x: run(x)
                yield ("training", steps, batch, size), training(module, x, first)


def ratio(job: Job, trains: bool, seconds: float) -> tuple[float, float]:
    """torch's time over that under `enable()`, and torch's time."""
    best = {torch_ext.disable: float("inf"), torch_ext.enable: float("inf")}
    turns, deadline = 0, time.perf_counter() + seconds
    while turns < 2 or time.perf_counter() < deadline:
        turns += 1
        for setting in best:
            with setting(), torch.set_grad_enabled(trains):
                repeats = max(1, min(20, int(2e-3 / best[setting])))
                best[setting] = min(best[setting], *timeit.repeat(job, number=1, repeat=repeats))
    theirs, ours = best.values()
    return theirs / ours, theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--seconds", type=float, default=0.05, help="for each call")
    parser.add_argument("--below", type=float, default=0.95, help="the ratios to list")
    arguments = parser.parse_args()
    torch.set_num_threads(2)
    for dtype, name in product(arguments.dtypes, arguments.modules):
        ratios = []
        for call, job in calls(name, dtype):
            trains = call[0] == "training"
            gain, seconds = ratio(job, trains, arguments.seconds)
            if gain < arguments.below:  # the least of many short trials would be mostly noise
                gain, seconds = ratio(job, trains, 10 * arguments.seconds)
            if gain < arguments.below:
                print(f"    {call}: {gain:.2f} of {seconds * 1e6:.0f} microseconds")
            ratios.append(gain)
        mean = statistics.geometric_mean(ratios)
        print(f"{dtype:9}{name:9} mean {mean:5.2f}  least {min(ratios):.2f}", flush=True)


if __name__ == "__main__":
    main()
