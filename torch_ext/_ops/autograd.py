"""Derivatives of the sequence ops: the first is native, later ones go through the reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_ext._compat import any_requires_grad, in_forward_mode, transforms_active
from torch_ext._ops.eager import eager_apply
from torch_ext._ops.vmap import any_legacy_batched, legacy_map


class _Call:
    """What of a call is not a tensor. Its tensors travel flat: input, weights, states, the rest."""

    __slots__ = ("op", "first_state", "differentiable", "places", "rest")

    def __init__(self, op: Any, weights: int, states: int, rest: Sequence[Any]) -> None:
        self.op, self.first_state, self.differentiable = op, 1 + weights, 1 + weights + states
        self.places = [place for place, value in enumerate(rest) if isinstance(value, Tensor)]
        self.rest = _spread([None] * len(self.places), self.places, rest) if self.places else rest

    def arguments(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        first, last = self.first_state, self.differentiable
        rest = _spread(tensors[last:], self.places, self.rest) if self.places else self.rest
        return tensors[0], list(tensors[1:first]), list(tensors[first:last]), *rest


class _Request:
    """Which gradients the backward op is asked for, and the tensors that they belong to."""

    __slots__ = ("call", "results", "wants", "positions")

    def __init__(
        self, call: _Call, results: int, tensors: Sequence[Any], needs: Sequence[bool]
    ) -> None:
        self.call, self.results, first = call, results, call.first_state
        self.wants = wants = needs[0], any(needs[1:first])
        self.positions = [
            index
            for index in range(call.differentiable)
            if tensors[index] is not None and (index >= first or wants[index > 0])
        ]


def apply(op: Any, input: Tensor, weights: Any, states: Any, *rest: Any) -> list[Tensor]:
    call = _Call(op, len(weights), len(states), rest)
    run = _Forward.apply if transforms_active() else _apply_eagerly
    return list(run(call, input, *weights, *states, *[rest[place] for place in call.places])[:-1])


def gradients(
    op: Any,
    grads: Any,
    saved: Tensor,
    needs: Any,
    input: Tensor,
    weights: Any,
    states: Any,
    *rest: Any,
) -> list[Tensor | None]:
    """Of the input, each weight and each state, in a form that can be differentiated again."""
    call = _Call(op, len(weights), len(states), rest)
    tensors = [input, *weights, *states, *[rest[place] for place in call.places]]
    return _gradients(call, grads, saved, needs, tensors)[: call.differentiable]


def _gradients(call: _Call, grads: Any, saved: Tensor, needs: Any, tensors: Any) -> list[Any]:
    request = _Request(call, len(grads), tensors, needs)
    run = _Backward.apply if may_differentiate() else _Backward.forward
    results: Sequence[Tensor]
    if any_legacy_batched(grads):
        results = legacy_map(lambda *own: run(request, saved, *own, *tensors), grads)
    else:
        results = run(request, saved, *grads, *tensors)
    return _spread(results, request.positions, [None] * len(tensors))


def is_differentiated(*tensors: Tensor | None) -> bool:
    # An op with no forward mode must refuse it rather than lose the tangents.
    if in_forward_mode() and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    ):
        return True
    return torch.is_grad_enabled() and any_requires_grad(*tensors)


def may_differentiate() -> bool:
    return torch.is_grad_enabled() or in_forward_mode()


def refuse_forward_mode(*_: Any) -> None:
    raise NotImplementedError(
        "torch_ext's recurrent ops have no forward-mode derivative: use reverse mode (grad, vjp, "
        "jacrev), which works to any order"
    )


class _Forward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(call.op.run_forward(*call.arguments(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(output[-1])
        ctx.save_for_backward(output[-1], *inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, *tensors = ctx.saved_tensors
        return None, *_gradients(ctx.call, grads[:-1], saved, ctx.needs_input_grad[1:], tensors)


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(request: _Request, saved: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        call = request.call
        grads, tensors = list(rest[: request.results]), rest[request.results :]
        return tuple(call.op.run_backward(grads, saved, *request.wants, *call.arguments(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.request = inputs[0]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        request, call, values = ctx.request, ctx.request.call, ctx.saved_tensors
        given = [i for i in range(request.results + call.differentiable) if values[i] is not None]

        def first_order(*variables: Tensor) -> tuple[Tensor, ...]:
            current = _spread(variables, given, values)
            grads, tensors = current[: request.results], current[request.results :]

            def run(*primals: Tensor) -> list[Tensor]:
                return call.op.reference(
                    *call.arguments(_spread(primals, request.positions, tensors))
                )

            outputs, pull_back = torch.func.vjp(run, *(tensors[i] for i in request.positions))[:2]
            pairs = zip(grads, outputs, strict=True)
            return pull_back([torch.zeros_like(out) if g is None else g for g, out in pairs])

        with torch.autocast(values[request.results].device.type, enabled=False):
            results = torch.func.vjp(first_order, *(values[i] for i in given))[1](cotangents)
        return None, None, *_spread(results, given, [None] * len(values))


def _spread(items: Sequence[Any], positions: Sequence[int], rest: Sequence[Any]) -> list[Any]:
    """A copy of `rest` with the items put at their positions."""
    result = list(rest)
    for position, item in zip(positions, items, strict=True):
        result[position] = item
    return result


for _function in (_Forward, _Backward):
    _function.jvp = staticmethod(refuse_forward_mode)  # type: ignore[assignment, method-assign]

_apply_eagerly = eager_apply(_Forward)
