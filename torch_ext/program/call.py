"""The arguments of the `recurrent` op."""

from collections.abc import Sequence
from itertools import accumulate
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

    def outline(self) -> tuple[Any, ...]:
        """All but the tensors, which autograd must be free to keep as it likes."""
        return self.program, len(self[1]), len(self[2]), len(self[3]), len(self[4]), self[11:]

    def with_tensors(self, flat: Sequence[Any]) -> "Call":
        return assembled(self.outline(), flat)

    def shortest(self) -> tuple[Any, ...]:
        """Each argument that is passed takes time, so the usual call leaves its defaults out."""
        is_usual = self.seed is self.lengths is self.offsets is self.batch_sizes is self.reset
        return self[:6] if is_usual and self.seed is None and not any(self[11:]) else self


def assembled(outline: tuple[Any, ...], flat: Sequence[Any]) -> Call:
    program, a, states, constants, statics, options = outline
    b, c, d, e = accumulate((a + states, constants, statics, states))
    fields: Any = program, flat[:a], flat[a:b], flat[b:c], flat[c:d], flat[d:e], *flat[e:], *options
    return Call(*fields)
