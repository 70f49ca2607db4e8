"""torch.nn's layers under `enable()`, beside the converted layers and the untouched ones."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

import torch_ext
from benchmarks import decoder
from benchmarks.timing import Job, Race
from benchmarks.workloads import CELLS, Shapes, packed, training


class _Switch:
    """A change takes time, so it falls to a job's first call, which no round counts."""

    def __init__(self) -> None:
        self._last = torch_ext.disable

    def run(self, setting: Callable[[], object], job: Job) -> object:
        if setting is not self._last:
            self._last = setting
            setting()
        return job()


def _race(
    group: str, workload: str, theirs: Module, make: Callable[[Module], Job], one_step: bool = False
) -> Race:
    """Other suites have torch.nn on sequences, where it would take most of this one's time."""
    run = _Switch().run
    # The last one leaves the switch off, for the races that follow.
    jobs = {
        "enable": partial(run, torch_ext.enable, make(theirs)),
        "convert": partial(run, torch_ext.disable, make(torch_ext.convert(theirs))),
    }
    if one_step:
        jobs["torch.nn"] = partial(run, torch_ext.disable, make(theirs))
    groups = {f"{group}, enable / {peer}": ["enable", peer] for peer in list(jobs)[1:]}
    return Race(groups, workload, jobs, trains=not group.endswith("inference"))


def layers(shapes: Shapes) -> Iterator[Race]:
    for cell in CELLS:
        for workload, shape in shapes.items():
            make, x = getattr(torch.nn, cell), shape.input()
            layer = make(shape.features, shape.hidden, bidirectional=shape.directions == 2)
            race = partial(_race, workload=workload, theirs=layer, one_step=shape.steps == 1)
            yield race(f"{cell} inference", make=lambda own, x=x: partial(own, x))
            yield race(f"{cell} training", make=partial(training, input=x))
            if shape.batch > 1:
                ragged = partial(training, input=packed(x, shape))
                yield race(f"{cell} ragged training", make=ragged)


def cells(_: Shapes) -> Iterator[Race]:
    def infer(x: Tensor, cell: Module) -> Job:
        return partial(decoder.decode, cell, x)

    def train(x: Tensor, cell: Module) -> Job:
        return training(cell, x, partial(decoder.decode, cell))

    for name in ("GRUCell", "LSTMCell"):
        for batch, size in ((1, 64), (16, 64), (1, 256), (16, 256), (64, 512)):
            cell, x = getattr(torch.nn, name)(size, size), torch.randn(decoder.STEPS, batch, size)
            race = partial(_race, workload=f"B {batch}, H {size}", theirs=cell, one_step=True)
            yield race(f"{name} inference", make=partial(infer, x))
            yield race(f"{name} training", make=partial(train, x))
