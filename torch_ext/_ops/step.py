"""One step of a cell's op, on tensors that lack the dims for time and direction."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._compat import any_autocast_enabled, transforms_active
from torch_ext._ops import autograd
from torch_ext._ops.sequence import OptionalTensors, SequenceOp
from torch_ext._ops.vmap import any_legacy_batched


class StepOp:
    """Takes input [B, I] and states [B, width], and gives the next states."""

    def __init__(self, op: SequenceOp) -> None:
        self.op = op

    def __call__(
        self, input: Tensor, weights: OptionalTensors, states: OptionalTensors, **named: Any
    ) -> Sequence[Tensor]:
        op = self.op
        if torch.compiler.is_compiling() or transforms_active():
            results = op(input.unsqueeze(0), weights, _deeper(states), **named)
            return [state.squeeze(0) for state in results[1:]]
        if input.is_cuda or any_autocast_enabled():
            input, weights, states = op.with_precision(input, weights, states, named)
        rest = op.positional(named) if named else ()
        if autograd.is_differentiated(input, *weights, *states):
            return _apply((op, len(weights), rest), input, *weights, *states)
        results = op.infer(input.unsqueeze(0), weights, _deeper(states), *rest)
        return [state.squeeze_(0) for state in results[1:]]


class _Step(torch.autograd.Function):
    """Adds and drops the dims itself: recording a view for each would cost as much as a step."""

    @staticmethod
    def forward(ctx: Any, call: Any, input: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        op, count, rest = ctx.call = call
        states = _deeper(tensors[count:])
        _, *finals, saved = op.run_forward(input.unsqueeze(0), tensors[:count], states, *rest)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, input, *tensors)
        # In place, since the caller may not change a view that an autograd function returns.
        return (*[state.squeeze_(0) for state in finals],)

    @staticmethod
    def backward(ctx: Any, *finals: Tensor | None) -> tuple[Tensor | None, ...]:
        (op, count, rest), (saved, input, *tensors) = ctx.call, ctx.saved_tensors
        needs, weights, states = ctx.needs_input_grad[1:], tensors[:count], tensors[count:]
        grads = [None, *_deeper(finals)]
        args: Any = (input.unsqueeze(0), weights, _deeper(states), *rest)
        if autograd.may_differentiate() or any_legacy_batched(finals):
            results = autograd.gradients(op, grads, saved, needs, *args)
            return None, *[r if r is None or r.dim() < 3 else r.squeeze(0) for r in results]
        wants_weights = True in needs[1 : 1 + count]
        given = iter(op.run_backward(grads, saved, needs[0], wants_weights, *args))
        return (
            None,
            next(given).squeeze_(0) if needs[0] else None,
            *[next(given) if wants_weights and w is not None else None for w in weights],
            *[None if state is None else next(given).squeeze_(0) for state in states],
        )

    jvp = staticmethod(autograd.refuse_forward_mode)  # type: ignore[assignment]


# Past Function.apply, whose only work is for torch.func.
_apply = super(torch.autograd.Function, _Step).apply  # type: ignore[misc]


def _deeper(tensors: OptionalTensors) -> list[Tensor | None]:
    return [None if tensor is None else tensor.unsqueeze(0) for tensor in tensors]
