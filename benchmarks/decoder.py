"""The modules for one step in a decoder's loop, beside torch.nn's."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

import torch_ext
from benchmarks.timing import Race
from benchmarks.workloads import Shapes, training

STEPS = 20


def decode(cell: Module, input: Tensor) -> tuple[Tensor]:
    state, outputs = None, []
    for frame in input.unbind():
        state = cell(frame, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return (torch.stack(outputs),)


def races(_: Shapes) -> Iterator[Race]:
    for name in ("RNNCell", "GRUCell", "LSTMCell"):
        for size in (64, 256, 512):
            theirs = getattr(torch.nn, name)(size, size)
            cells = {"torch_ext": torch_ext.convert(theirs), "torch.nn": theirs}
            for batch in (1, 4, 16, 64):
                input, label = torch.randn(STEPS, batch, size), f"B {batch}, H {size}"
                jobs = {key: training(c, input, partial(decode, c)) for key, c in cells.items()}
                yield Race(f"{name} training", label, jobs)
                jobs = {key: partial(decode, cell, input) for key, cell in cells.items()}
                yield Race(f"{name} inference", label, jobs, trains=False)
