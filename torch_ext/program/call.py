"""The arguments of the `recurrent` op."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Call(NamedTuple):
    """All its float tensors have one dtype, and an input has one dim of features."""

    program: str
    inputs: Sequence[Tensor]
    states: Sequence[Tensor]
    constants: Sequence[Tensor]
    statics: Sequence[Tensor]
    restarts: Sequence[Tensor | None]
    seed: Tensor | None = None
    lengths: Tensor | None = None
    offsets: Tensor | None = None
    batch_sizes: Tensor | None = None
    reset: Tensor | None = None
    batch_first: bool = False
    reverse: bool = False
    operands: int = 0
    longest: int = 0

    def tensors(self) -> tuple[Any, ...]:
        """Flat, as an autograd.Function takes them, with the differentiable ones first."""
        return *self[1], *self[2], *self[3], *self[4], *self[5], *self[6:11]

    def with_tensors(self, flat: Sequence[Any]) -> "Call":
        groups, start = [], 0
        for group in self[1:6]:
            groups.append(list(flat[start : start + len(group)]))
            start += len(group)
        fields: Any = self.program, *groups, *flat[start:], *self[11:]
        return Call(*fields)
