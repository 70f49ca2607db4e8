"""Times the training of the gallery's cells on a GPU: `Recurrent` beside the Python loop, and
beside that loop's forward and backward in one CUDA graph."""

import argparse
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import report
from benchmarks.gpu import PRECISIONS, forced_milliseconds
from benchmarks.timing import Clock, Job, Race
from examples import gallery
from torch_ext.nn import Recurrent

STEPS, BATCH, FEATURES = 200, 32, 32
SIZES = (32, 128, 256, 512, 1024)
LARGEST_SMALL = 256
# These have H x H values in each sequence's step, and the loop keeps several for every step.
LARGEST = {"MCLSTM": 256, "LTC": 128}


def training(run: Any, cell: torch.nn.Module, frames: Tensor, state: Any) -> Job:
    sources = [frames, *cell.parameters()]

    def job() -> Any:
        outputs = run(frames, state)[0]
        return outputs.detach(), torch.autograd.grad(outputs.square().sum(), sources)

    return job


def captured(job: Job) -> Job:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        job()  # libraries set themselves up on a stream's first use
    with torch.cuda.graph(graph, stream=stream):
        results = job()
    return lambda: graph.replay() or results


def race(name: str, size: int, steps: int, precision: str) -> Race:
    where: dict[str, Any] = {"device": "cuda", "dtype": PRECISIONS[precision].dtype}
    cell = gallery.CELLS[name](FEATURES, size).to(**where)
    frames = torch.randn(steps, BATCH, FEATURES, requires_grad=True, **where)
    given = cell, frames, cell.first_state(BATCH)
    jobs = {
        "torch_ext": training(Recurrent(cell), *given),
        "loop": training(partial(gallery.python_loop, cell), *given),
    }
    groups = {f"large, loop, {precision}": list(jobs)}
    if size <= LARGEST_SMALL:
        jobs["graph"] = captured(jobs["loop"])
        groups = {f"small, {peer}, {precision}": ["torch_ext", peer] for peer in ("loop", "graph")}
    # The RSSM's two sides draw different samples.
    tolerance = None if name == "RSSM" else PRECISIONS[precision].bound
    return Race(groups, f"{name} {size}", jobs, tolerance=tolerance, rounded=list(jobs)[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", choices=gallery.CELLS, default=list(gallery.CELLS))
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["float32"])
    parser.add_argument("--drivers", action="store_true", help="also time each form, in ms")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/gpu_cells.json"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no CUDA device is available")

    torch.manual_seed(0)
    clock, results = Clock(2, 0.006, pause=0, wait=torch.cuda.synchronize), []
    for precision, name, size in product(arguments.precisions, arguments.cells, arguments.sizes):
        if size > LARGEST.get(name, size):
            continue
        torch.backends.cuda.matmul.allow_tf32 = PRECISIONS[precision].tf32
        own = race(name, size, arguments.steps, precision)
        distances, timings = own.check(), clock.race(own.jobs)
        drivers = forced_milliseconds(own.jobs["torch_ext"], clock) if arguments.drivers else {}
        for group, names in own.groups().items():
            pair = {each: timings[each] for each in names}
            results.append(report.result(group, own.workload, pair, distances, **drivers))
    about = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    report.save(arguments.output, about, results)


if __name__ == "__main__":
    main()
