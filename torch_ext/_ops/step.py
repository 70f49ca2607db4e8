"""One step of a cell's op, on tensors that lack the dims for time and direction."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext._ops import autograd
from torch_ext._ops.sequence import OptionalTensors, SequenceOp


class StepOp:
    """Takes input [B, I] and states [B, width], and gives the next states.

    In training, recording a view for each tensor would cost as much as a small step does. So the
    dims come and go inside the autograd function, which sees this class in the op's place.
    """

    def __init__(self, op: SequenceOp) -> None:
        self._op, self.positional = op, op.positional

    def __call__(
        self, input: Tensor, weights: OptionalTensors, states: OptionalTensors, **named: Any
    ) -> Sequence[Tensor]:
        if torch.compiler.is_compiling() or _compat.transforms_active():
            results = self._op(input.unsqueeze(0), weights, _deeper(states), **named)
            return [state.squeeze(0) for state in results[1:]]
        if autograd.is_differentiated(input, *weights, *states):
            input, weights, states = self._op.with_precision(input, weights, states, named)
            return autograd.apply(self, input, weights, states, *self.positional(named))
        results = self._op(input.unsqueeze(0), weights, _deeper(states), **named)
        return [state.squeeze_(0) for state in results[1:]]

    def run_forward(self, input: Tensor, weights: Any, states: Any, *rest: Any) -> list[Tensor]:
        _, *finals, saved = self._op.run_forward(
            input.unsqueeze(0), weights, _deeper(states), *rest
        )
        # In place, since the caller may not change a view that an autograd function returns.
        return [*[state.squeeze_(0) for state in finals], saved]

    def run_backward(
        self,
        grads: OptionalTensors,
        saved: Tensor,
        wants_input: bool,
        wants_weights: bool,
        input: Tensor,
        weights: Any,
        states: Any,
        *rest: Any,
    ) -> list[Tensor]:
        results = self._op.run_backward(
            [None, *_deeper(grads)],
            saved,
            wants_input,
            wants_weights,
            input.unsqueeze(0),
            weights,
            _deeper(states),
            *rest,
        )
        return [result.squeeze(0) if result.dim() == 3 else result for result in results]

    def reference(self, input: Tensor, weights: Any, states: Any, *rest: Any) -> list[Tensor]:
        results = self._op.reference(input.unsqueeze(0), weights, _deeper(states), *rest)
        return [state.squeeze(0) for state in results[1:]]


def _deeper(tensors: OptionalTensors) -> list[Tensor | None]:
    return [None if tensor is None else tensor.unsqueeze(0) for tensor in tensors]
