"""Times several implementations of one job, interleaved, so that drift hits them all alike."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

Job = Callable[[], Any]


class Race(NamedTuple):
    # The result's name; or several results' names, each with its jobs. The first job is ours.
    group: str | Mapping[str, Sequence[str]]
    workload: str
    jobs: dict[str, Job]
    flops: float = 0
    tolerance: float | None = 1e-4  # None when the jobs compute different things
    trains: bool = True
    rounded: Sequence[str] = ()  # jobs in narrow types, whose errors are reported

    def groups(self) -> Mapping[str, Sequence[str]]:
        return {self.group: list(self.jobs)} if isinstance(self.group, str) else self.group

    def check(self) -> dict[str, float]:
        """Compares the jobs' results, and returns the errors of the rounded ones."""
        if not self.tolerance:
            return {}
        exact = {name: job for name, job in self.jobs.items() if name not in self.rounded}
        check_equal(exact, self.tolerance)
        if not self.rounded:
            return {}
        want = _joined(next(iter(exact.values())))
        return {
            name: float((_joined(self.jobs[name]) - want).norm() / want.norm())
            for name in self.rounded
        }


def _joined(job: Job) -> torch.Tensor:
    return torch.cat([torch.as_tensor(each).double().flatten() for each in tree_leaves(job())])


class Timing(NamedTuple):
    seconds: float  # the median of the rounds' medians
    spread: float  # their interquartile range, as a share of that
    rounds: list[float]

    def over(self, other: "Timing") -> float:
        """Round by round, which cancels a machine's slower and faster spells."""
        return statistics.median(a / b for a, b in zip(self.rounds, other.rounds, strict=True))


class Clock(NamedTuple):
    rounds: int = 5
    seconds_per_round: float = 0.06
    pause: float = 0.06  # a library's idle threads spin for a while after its last call
    wait: Job = lambda: None  # for work that runs asynchronously

    def race(self, jobs: Mapping[str, Job]) -> dict[str, Timing]:
        samples: dict[str, list[float]] = {name: [] for name in jobs}
        for _ in range(self.rounds):
            for name, job in jobs.items():
                time.sleep(self.pause)
                samples[name].append(self._round(job))
        return {name: _summarise(values) for name, values in samples.items()}

    def _round(self, job: Job) -> float:
        self._repeat(job, self.seconds_per_round / 2, 1)  # wakes the threads and fills the caches
        return statistics.median(self._repeat(job, self.seconds_per_round, 2))

    def _repeat(self, job: Job, seconds: float, least: int) -> list[float]:
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(times) < least or time.perf_counter() < deadline:
            start = time.perf_counter()
            job()
            self.wait()
            times.append(time.perf_counter() - start)
        return times


def add_run_options(parser: argparse.ArgumentParser, name: str, rounds: int, turn: float) -> None:
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--turn", type=float, default=turn, help="seconds of a turn and of a pause")
    parser.add_argument("--output", type=Path, default=Path(f"build/benchmarks/{name}.json"))


def _summarise(values: list[float]) -> Timing:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return Timing(median, (high - low) / median, values)


def check_equal(jobs: Mapping[str, Job], tolerance: float = 1e-4) -> None:
    """Each job must give the first one's tensors, within `tolerance` of their largest value."""
    (_, want), *others = [(name, tree_leaves(job())) for name, job in jobs.items()]
    for name, got in others:
        for ours, theirs in zip(want, got, strict=True):
            torch.testing.assert_close(
                torch.as_tensor(theirs).reshape(ours.shape),
                ours,
                rtol=0,
                atol=tolerance * max(1.0, ours.abs().max().item()),
                msg=lambda message, name=name: f"{name} disagrees: {message}",
            )
