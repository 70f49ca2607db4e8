"""Derivatives of the sequence ops: the first is native, later ones go through the reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_ext._ops.eager import eager_apply

_LAYOUT_TENSORS = 4  # lengths, offsets, batch_sizes, reset


class _Call:
    """What of a call is not a tensor. Its tensors travel flat: input, weights, states, layout."""

    def __init__(self, op: Any, weights: int, states: int, options: Sequence[Any]) -> None:
        self.op, self.options = op, options
        self.first_state = 1 + weights
        self.differentiable = self.first_state + states
        self.results = 1 + states

    def arguments(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        weights = tensors[1 : self.first_state]
        states = tensors[self.first_state : self.differentiable]
        layout = tensors[self.differentiable :]
        return tensors[0], list(weights), list(states), *layout, *self.options


class _Request:
    """Which gradients the backward op is asked for, and the tensors that they belong to."""

    def __init__(self, call: _Call, tensors: Sequence[Any], needs: Sequence[bool]) -> None:
        self.call = call
        self.wants = needs[0], any(needs[1 : call.first_state])
        self.positions = [
            index
            for index in range(call.differentiable)
            if tensors[index] is not None and (index >= call.first_state or self.wants[index > 0])
        ]


def apply(op: Any, input: Tensor, weights: Any, states: Any, *rest: Any) -> list[Tensor]:
    call = _Call(op, len(weights), len(states), rest[_LAYOUT_TENSORS:])
    run = _Forward.apply if torch._C._are_functorch_transforms_active() else _apply_eagerly
    return list(run(call, input, *weights, *states, *rest[:_LAYOUT_TENSORS])[:-1])


def may_differentiate() -> bool:
    return torch.is_grad_enabled() or forward_ad._current_level >= 0


def _refuse_forward_mode(*_: Any) -> None:
    raise NotImplementedError(
        "torch_ext's recurrent ops have no forward-mode derivative: use reverse mode (grad, vjp, "
        "jacrev), which works to any order"
    )


class _Forward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(call.op.forward(*call.arguments(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(output[-1])
        ctx.save_for_backward(output[-1], *inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, *tensors = ctx.saved_tensors
        request = _Request(ctx.call, tensors, ctx.needs_input_grad[1:])
        run = _Backward.apply if may_differentiate() else _Backward.forward
        results = run(request, saved, *grads[:-1], *tensors)
        return None, *_spread(results, request.positions, [None] * len(tensors))


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(request: _Request, saved: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        call = request.call
        grads, tensors = list(rest[: call.results]), rest[call.results :]
        return tuple(call.op.backward(grads, saved, *request.wants, *call.arguments(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.request = inputs[0]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        request, call, values = ctx.request, ctx.request.call, ctx.saved_tensors
        given = [i for i in range(call.results + call.differentiable) if values[i] is not None]

        def first_order(*variables: Tensor) -> tuple[Tensor, ...]:
            current = _spread(variables, given, values)
            grads, tensors = current[: call.results], current[call.results :]

            def run(*primals: Tensor) -> list[Tensor]:
                return call.op.reference(
                    *call.arguments(_spread(primals, request.positions, tensors))
                )

            outputs, pull_back = torch.func.vjp(run, *(tensors[i] for i in request.positions))[:2]
            pairs = zip(grads, outputs, strict=True)
            return pull_back([torch.zeros_like(out) if g is None else g for g, out in pairs])

        with torch.autocast(values[call.results].device.type, enabled=False):
            results = torch.func.vjp(first_order, *(values[i] for i in given))[1](cotangents)
        return None, None, *_spread(results, given, [None] * len(values))


def _spread(items: Sequence[Any], positions: Sequence[int], rest: Sequence[Any]) -> list[Any]:
    """A copy of `rest` with the items put at their positions."""
    result = list(rest)
    for position, item in zip(positions, items, strict=True):
        result[position] = item
    return result


for _function in (_Forward, _Backward):
    _function.jvp = staticmethod(_refuse_forward_mode)  # type: ignore[assignment, method-assign]

_apply_eagerly = eager_apply(_Forward)
