"""Races the stream of a whole frozen model against ONNX Runtime, for one caller and for many."""

import argparse
import logging
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor

import torch_ext
from benchmarks import machine
from benchmarks.served_models import Dtln, Graph, Spotter, SvdfStack
from benchmarks.timing import Clock, Job

CALLERS, IDLE, MOST_FRAMES = 64, 21, 8
DTYPES = {"float32": torch.float32, "int8": torch.int8}
ONE, MANY = "One frame", f"{CALLERS} callers"


def onnx_runtime(model: Any, dtype: str, frames: Tensor, lengths: Tensor | None) -> Job:
    """Each call goes on from the states that the last one left."""
    graph, options = Graph(ragged=lengths is not None), onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(graph.model(model.write(graph), model.features), path)
        if dtype == "int8":  # it has no int8 GRU, and its int8 Conv is slower than its float one
            quantize_dynamic(path, path, op_types_to_quantize=["MatMul", "LSTM"])
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {"X": frames.numpy()} | ({} if lengths is None else {"lengths": lengths.int().numpy()})
    for name, (depth, _, width) in graph.states.items():
        feed[name] = np.zeros((int(depth), frames.shape[1], int(width)), np.float32)
    results, states = [each.name for each in session.get_outputs()], list(graph.states)

    def run() -> np.ndarray:
        output, *finals = session.run(results, feed)
        feed.update(zip(states, finals))  # noqa: B905 (the check would be timed)
        return output

    return run


def jobs_of(model: Any, dtype: str, work: str) -> tuple[dict[str, Job], Any]:
    """Also gives what picks the live frames from each job's result."""
    frozen = torch_ext.freeze(torch_ext.nn.Recurrent(model), DTYPES[dtype])
    generator = torch.Generator().manual_seed(0)
    chunk = torch.rand(MOST_FRAMES, CALLERS, model.features, generator=generator)
    if work == ONE:
        stream, frame = frozen.stream(1, model.first_state()), chunk[0, :1]
        theirs = onnx_runtime(model, dtype, frame[None], None)
        return {"ours": lambda: stream(frame), "theirs": theirs}, {"ours": ..., "theirs": 0}
    lengths = torch.randint(1, MOST_FRAMES + 1, (CALLERS,), generator=generator)
    lengths[torch.randperm(CALLERS, generator=generator)[:IDLE]] = 0
    active, live = lengths > 0, torch.arange(MOST_FRAMES)[:, None] < lengths
    stream = frozen.stream(CALLERS, model.first_state())
    theirs = onnx_runtime(model, dtype, chunk[:, active].contiguous(), lengths[active])
    jobs = {"ours": lambda: stream.run(chunk, lengths), "theirs": theirs}
    return jobs, {"ours": live, "theirs": live[:, active]}


def third_result(job: Job, live: Any) -> Tensor:
    """It depends on the states that two calls left."""
    return torch.as_tensor([job() for _ in range(3)][-1])[live]


def slowest_percent(job: Job, count: int) -> float:
    """The 99th percentile of its time."""
    time.sleep(Clock().pause)
    stamps = [time.perf_counter()]
    for _ in range(count):
        job()
        stamps.append(time.perf_counter())
    return float(np.percentile(np.diff(stamps)[count // 10 :], 99))


def memory_growth(job: Job, frames: int) -> int:
    """In KiB of resident memory, from the first thousand frames on."""

    def resident_after(count: int) -> int:
        for _ in range(count):
            job()
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 10

    before = resident_after(1000)
    return resident_after(frames) - before


def race(models: dict[str, Any], work: str) -> None:
    print(f"\n{work}: microseconds for a call, ours / ONNX Runtime's\n")
    print("| Model | dtype | Median | Ratio | 99th percentile | Error |\n" + "|---" * 6 + "|")
    ratios = []
    for name, model in models.items():
        want = None
        for dtype in DTYPES:
            jobs, live = jobs_of(model, dtype, work)
            results = [third_result(job, live[key]) for key, job in jobs.items()]
            if want is None:
                torch.testing.assert_close(want := results[1], results[0], rtol=0, atol=1e-4)
            errors = [f"{(each - want).norm() / want.norm():.0e}" for each in results]
            timings = Clock().race(jobs)
            ratios.append(timings["theirs"].over(timings["ours"]))
            medians = [f"{each.seconds * 1e6:.1f}" for each in timings.values()]
            count = 10000 if work == ONE else 500
            tails = [f"{slowest_percent(job, count) * 1e6:.1f}" for job in jobs.values()]
            row = [[name], [dtype], medians, [f"{ratios[-1]:.2f}"], tails, errors]
            print("| " + " | ".join(map(" / ".join, row)) + " |", flush=True)
    print(f"\nLeast {min(ratios):.2f}, geometric mean {statistics.geometric_mean(ratios):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtln", type=Path, help="by default TORCH_EXT_MODELS/dtln/model_1.onnx")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--frames", type=int, default=10**6, help="over which to watch the memory")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    logging.disable(logging.WARNING)  # the quantiser's advice
    models: dict[str, Any] = {"Keyword spotter": Spotter(), "SVDF stack": SvdfStack()}
    if folder := os.environ.get("TORCH_EXT_MODELS"):
        arguments.dtln = arguments.dtln or Path(folder, "dtln", "model_1.onnx")
    if arguments.dtln:
        models["DTLN"] = Dtln(arguments.dtln)
    else:
        print("DTLN is left out: give --dtln or set TORCH_EXT_MODELS")
    print(machine.describe() | {"ONNX Runtime": onnxruntime.__version__})
    with torch.inference_mode():
        for work in (ONE, MANY):
            race(models, work)
        job = jobs_of(models["Keyword spotter"], "int8", ONE)[0]["ours"]
        growth = memory_growth(job, arguments.frames)
    print(f"\nResident memory grew by {growth} KiB over {arguments.frames:,} frames")


if __name__ == "__main__":
    main()
