"""Peak memory of a job, as PyTorch's profiler counts its allocations."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from torch.profiler import ProfilerActivity, profile

from benchmarks.timing import Job
from benchmarks.workloads import CELLS, Shape, layers, training


def peak_megabytes(job: Job) -> float:
    """In a new thread, which has no scratch left from earlier calls."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_profile, job).result()


def _profile(job: Job) -> float:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces every start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        job()
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events)) / 1e6


def training_peaks(shapes: dict[str, Shape]) -> dict[str, dict[str, float]]:
    peaks = {}
    for cell in CELLS:
        for name, shape in shapes.items():
            input = shape.input()
            own = {
                key: peak_megabytes(training(m, input)) for key, m in layers(cell, shape).items()
            }
            print(f"{cell} training, peak MB   {name:16} {own}", flush=True)
            peaks[f"{cell} {name}"] = own
    return peaks
