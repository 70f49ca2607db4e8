"""Times `Recurrent` on the gallery's cells beside their Python loops, compiled cells and JAX."""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_ext
from benchmarks import machine, memory, report
from benchmarks.timing import Clock, Job, add_run_options, check_equal
from benchmarks.workloads import Shape, parse_shape
from examples.gallery import CELLS, python_loop

SHAPES = [
    Shape(100, 1, 32, 32),
    Shape(100, 1, 40, 256),
    Shape(100, 8, 64, 64),
    Shape(100, 64, 32, 32),
    Shape(64, 32, 128, 128),
    Shape(50, 64, 256, 256),
]
PEERS = ("loop", "compiled", "jax", "built-in")
# A step of these has H x H values for each sequence, so the loop needs gigabytes at the full T.
WIDE_CELLS = ("MCLSTM", "LTC")


def shortened(name: str, shape: Shape) -> Shape:
    if name not in WIDE_CELLS:
        return shape
    return shape._replace(steps=min(shape.steps, 4 if shape.hidden >= 128 else 20))


class Problem:
    def __init__(self, name: str, shape: Shape) -> None:
        steps, batch, features, hidden = shape[:4]
        self.cell = CELLS[name](features, hidden).eval()  # so that the RSSM does not sample
        self.frames = torch.randn(steps, batch, features, requires_grad=True)
        self.state, self.layer = self.cell.first_state(batch), torch_ext.nn.Recurrent(self.cell)
        with torch.no_grad():
            width = python_loop(self.cell, self.frames[:1], self.state)[0].shape[-1]
        self.grad = torch.randn(steps, batch, width)

    def infer(self, run: Callable[..., Any]) -> Job:
        return torch.no_grad()(lambda: run(self.frames, self.state)[0])

    def train(self, run: Callable[..., Any], module: torch.nn.Module | None = None) -> Job:
        sources = self.frames, *(module or self.cell).parameters()

        def job() -> tuple[Tensor, ...]:
            outputs = run(self.frames, self.state)[0]
            return outputs.detach(), *torch.autograd.grad(outputs, sources, self.grad)

        return job

    def races(self, peers: list[str]) -> Iterator[tuple[str, dict[str, Job]]]:
        loop = partial(python_loop, self.cell)
        training = {"torch_ext": self.train(self.layer)}
        inference = {"torch_ext": self.infer(self.layer)}
        if "loop" in peers:
            training["loop"] = self.train(loop)
        if "compiled" in peers:
            torch.compiler.reset()
            step = torch.compile(self.cell, dynamic=False)
            training["compiled"] = self.train(partial(python_loop, step))
        if "built-in" in peers and isinstance(self.cell, torch.nn.LSTMCell):
            lstm = torch_ext.nn.LSTM(self.cell.input_size, self.cell.hidden_size)
            lstm.load_state_dict({f"{key}_l0": w for key, w in self.cell.state_dict().items()})
            training["built-in"] = self.train(lambda frames, _: lstm(frames), lstm)
        for work, jobs in (("training", training), ("inference", inference)):
            checked = dict(jobs)
            if "jax" in peers:
                from benchmarks import jax_cells

                grad = self.grad if work == "training" else None
                jobs["jax"] = job = jax_cells.job(self.cell, self.frames, self.state, grad)
                checked["jax"] = lambda job=job: jax_cells.as_tensors(job())
            check_equal(checked, 1e-3)
            yield work, jobs


def costs(name: str, shape: Shape) -> dict[str, float]:
    """The first call, and time and memory at the usual T and at ten times that."""
    found = {}
    for factor in (1, 10):
        problem = Problem(name, shape._replace(steps=factor * shape.steps))
        train, loop = problem.train(problem.layer), partial(python_loop, problem.cell)
        for label in ("first call, s", "later call, s"):
            start = time.perf_counter()
            train()
            found[f"{factor} T: {label}"] = time.perf_counter() - start
        problem.infer(problem.layer)()
        jobs = {
            "training": train,
            "loop": problem.train(loop),
            "inference": problem.infer(problem.layer),
        }
        found |= {f"{factor} T: {key}, MB": memory.peak_megabytes(job) for key, job in jobs.items()}
        found[f"{factor} T: outputs, MB"] = problem.grad.nbytes / 1e6
    print(name, "  ".join(f"{key} {value:.3g}" for key, value in found.items()), flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=SHAPES, help="T,B,I,H")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument(
        "--costs", action="store_true", help="first calls and memory, in place of speed"
    )
    add_run_options(parser, "cells", rounds=5, turn=0.04)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    clock, results, found = Clock(arguments.rounds, arguments.turn, arguments.turn), [], {}
    for name in arguments.cells:
        for shape in (shortened(name, each) for each in arguments.shapes):
            label = f"{name} {','.join(map(str, shape[:4]))}"
            if arguments.costs:
                found[label] = costs(name, shape)
                continue
            for work, jobs in Problem(name, shape).races(arguments.peers):
                if len(jobs) == 1:
                    continue
                timings = clock.race(jobs)
                for peer in list(jobs)[1:]:
                    pair = {key: timings[key] for key in ("torch_ext", peer)}
                    results.append(report.result(f"{work}, {peer}", label, pair))
    report.save(arguments.output, machine.describe(), results, costs=found)


if __name__ == "__main__":
    main()
