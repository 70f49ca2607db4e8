"""Derivatives of the sequence ops: the first is native, later ones go through the reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_ext._compat import any_requires_grad, bare_apply, in_forward_mode, transforms_active
from torch_ext._ops.vmap import any_legacy_batched, legacy_map


class _Call:
    """What of a call is not a tensor. Its tensors travel flat: input, weights, states, the rest."""

    __slots__ = ("op", "first_state", "differentiable", "places", "rest")

    def __init__(self, op: Any, weights: int, states: int, rest: Sequence[Any]) -> None:
        self.op, self.first_state, self.differentiable = op, 1 + weights, 1 + weights + states
        self.places = rest and [i for i, value in enumerate(rest) if isinstance(value, Tensor)]
        self.rest = _spread([None] * len(self.places), self.places, rest) if self.places else rest

    def arguments(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        first, last = self.first_state, self.differentiable
        rest = _spread(tensors[last:], self.places, self.rest) if self.places else self.rest
        return tensors[0], tensors[1:first], tensors[first:last], *rest


class _Request:
    """Whether the backward op is asked for the gradients of the input, and of the weights."""

    __slots__ = ("call", "results", "wants")

    def __init__(self, call: _Call, results: int, needs: Sequence[bool]) -> None:
        self.call, self.results = call, results
        self.wants = needs[0], True in needs[1 : call.first_state]

    def positions(self, tensors: Sequence[Any]) -> list[int]:
        """Of the tensors whose gradients it gives."""
        wanted = [self.wants[0]] + [self.wants[1]] * (self.call.first_state - 1)
        wanted += [True] * (self.call.differentiable - len(wanted))
        return [i for i, want in enumerate(wanted) if want and tensors[i] is not None]


def apply(op: Any, input: Tensor, weights: Any, states: Any, *rest: Any) -> list[Tensor]:
    call = _Call(op, len(weights), len(states), rest)
    others = call.places and [rest[place] for place in call.places]
    if transforms_active():
        return list(_Transformed.apply(call, input, *weights, *states, *others)[:-1])
    return list(_record(call, input, *weights, *states, *others))


def is_differentiated(*tensors: Any) -> bool:
    # An op with no forward mode must refuse it rather than lose the tangents.
    if in_forward_mode() and any(
        isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in tensors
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
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Any) -> tuple[Tensor, ...]:
        results = call.op.run_forward(*call.arguments(tensors))
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(results.pop(), *tensors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, *tensors = ctx.saved_tensors
        request = _Request(ctx.call, len(grads), ctx.needs_input_grad[1:])
        run = _Backward.apply if may_differentiate() else _Backward.forward
        results: Sequence[Tensor]
        if any_legacy_batched(grads):
            results = legacy_map(lambda *own: run(request, saved, *own, *tensors), grads)
        else:
            results = run(request, saved, *grads, *tensors)
        if len(results) == len(tensors) - (not request.wants[0]):  # none is missing in between
            return (None, *results) if request.wants[0] else (None, None, *results)
        return None, *_spread(results, request.positions(tensors), [None] * len(tensors))

    jvp = staticmethod(refuse_forward_mode)  # type: ignore[assignment]


_record = bare_apply(_Forward)


class _Transformed(_Forward):
    """The slower form that torch.func needs, in which what is saved has to be a result."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: Any) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(call.op.run_forward(*call.arguments(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(output[-1])
        ctx.save_for_backward(output[-1], *inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return _Forward.backward(ctx, *grads[:-1])


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True
    jvp = staticmethod(refuse_forward_mode)  # type: ignore[assignment]

    @staticmethod
    def forward(request: _Request, saved: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        call = request.call
        grads, tensors = rest[: request.results], rest[request.results :]
        return tuple(call.op.run_backward(grads, saved, *request.wants, *call.arguments(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.request = inputs[0]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        request, call, values = ctx.request, ctx.request.call, ctx.saved_tensors
        given = [i for i in range(request.results + call.differentiable) if values[i] is not None]
        positions = request.positions(values[request.results :])

        def first_order(*variables: Tensor) -> tuple[Tensor, ...]:
            current = _spread(variables, given, values)
            grads, tensors = current[: request.results], current[request.results :]

            def run(*primals: Tensor) -> list[Tensor]:
                return call.op.reference(*call.arguments(_spread(primals, positions, tensors)))

            outputs, pull_back = torch.func.vjp(run, *(tensors[i] for i in positions))[:2]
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
