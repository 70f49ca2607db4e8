"""The shapes that are timed, and the same layer with the same weights in torch.nn and torch_ext."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import torch_ext
from benchmarks.timing import Job


class Shape(NamedTuple):
    steps: int
    batch: int
    features: int
    hidden: int
    directions: int = 1

    def flops(self, cell: str) -> int:
        """Of the forward pass's matrix products."""
        weights = {"GRU": 3, "LSTM": 4}[cell] * self.hidden * (self.features + self.hidden)
        return 2 * weights * self.steps * self.batch * self.directions

    def input(self, **where: Any) -> Tensor:
        return torch.randn(self.steps, self.batch, self.features, **where)

    def ragged_lengths(self) -> Tensor:
        """Spread evenly over T/4 to T, longest first, which spares torch.nn a sort."""
        return torch.linspace(self.steps, self.steps / 4, self.batch).round().long()


def parse_shape(text: str) -> Shape:
    return Shape(*map(int, text.split(",")))


Shapes = Mapping[str, Shape]

WORKLOADS = {
    "step": Shape(1, 1, 64, 128),
    "keyword": Shape(100, 1, 40, 128),
    "small": Shape(100, 32, 32, 32),
    "tagger": Shape(64, 32, 128, 128, 2),
    "speech": Shape(200, 16, 256, 256, 2),
    "large": Shape(50, 64, 512, 512),
}
# One near each of those, in sizes that are no powers of two.
NEIGHBOURS = [
    Shape(1, 2, 48, 100),
    Shape(80, 3, 50, 150),
    Shape(120, 24, 20, 40),
    Shape(48, 20, 100, 150, 2),
    Shape(150, 12, 200, 300, 2),
    Shape(30, 48, 400, 600),
]
# Batches that take the short tiles, which are bound by reading the weights.
SMALL_BATCHES = [Shape(50, batch, 128, 256) for batch in (2, 3, 7)]
CELLS = ("GRU", "LSTM")
# The cells that torch.nn, oneDNN and cuDNN lack.
VARIANTS: dict[str, dict[str, bool]] = {
    "GRU": {"linear_before_reset": False},
    "LSTM": {"peephole": True, "layer_norm": True},
}


def our_layer(cell: str, shape: Shape, **options: Any) -> Module:
    make = getattr(torch_ext.nn, cell)
    return make(shape.features, shape.hidden, bidirectional=shape.directions == 2, **options)


def layers(cell: str, shape: Shape, **where: Any) -> dict[str, Module]:
    ours = our_layer(cell, shape, **where)
    make = getattr(torch.nn, cell)
    theirs = make(shape.features, shape.hidden, bidirectional=shape.directions == 2, **where)
    theirs.load_state_dict(ours.state_dict())
    return {"torch_ext": ours, "torch.nn": theirs}


def packed(input: Tensor, shape: Shape) -> PackedSequence:
    return pack_padded_sequence(input, shape.ragged_lengths())


def training(layer: Module, input: Tensor | PackedSequence, run: Any = None) -> Job:
    """Forward and backward, for the gradients of the input and of every parameter."""
    is_packed = isinstance(input, PackedSequence)
    values = input.data.detach().requires_grad_()
    given = input._replace(data=values) if is_packed else values
    variables = [values, *layer.parameters()]

    def forward() -> Tensor:
        output = (run or layer)(given)[0]
        return output.data if is_packed else output

    with torch.no_grad():
        shape = forward().shape
    weights = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(values)
    return lambda: torch.autograd.grad(forward(), variables, weights)
