"""One step of a cell, on tensors that lack the dims for time and direction.

Eager calls have two short ops of their own, _NAME_step and _NAME_step_backward. Compiled and
transformed calls, and higher derivatives, go through the sequence op.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._compat import any_autocast_enabled, bare_apply, schema, transforms_active
from torch_ext._library import RULES
from torch_ext._ops import autograd, fake, flops
from torch_ext._ops.common import native_op, runner
from torch_ext._ops.sequence import OptionalTensors, Positional, SequenceOp
from torch_ext._ops.vmap import any_legacy_batched
from torch_ext.cells.operator import Call


class StepOp:
    """Takes input [B, I], states [B, width] and the cell's options, and gives the next states."""

    def __init__(self, op: SequenceOp) -> None:
        self.op = op
        self.positional, self.run_forward, self.run_backward = _register(op)

    def __call__(
        self, input: Tensor, weights: OptionalTensors, states: OptionalTensors, **named: Any
    ) -> Sequence[Tensor]:
        if torch.compiler.is_compiling() or transforms_active():
            results = self.op(input.unsqueeze(0), weights, _deeper(states), **_for_sequence(named))
            return [state.squeeze(0) for state in results[1:]]
        if input.is_cuda or any_autocast_enabled():
            input, weights, states = self.op.with_precision(input, weights, states, named)
        rest = self.positional(named) if named else ()
        if autograd.is_differentiated(input, *weights, *states):
            return _apply((self, len(weights), rest), input, *weights, *states)
        return self.run_forward(False, input, weights, states, *rest)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, input: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        step, count, rest = ctx.call = call
        *finals, saved = step.run_forward(True, input, tensors[:count], tensors[count:], *rest)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, input, *tensors)
        return tuple(finals)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (step, count, rest), (saved, input, *tensors) = ctx.call, ctx.saved_tensors
        needs, weights, states = ctx.needs_input_grad[1:], tensors[:count], tensors[count:]
        if autograd.may_differentiate() or transforms_active() or any_legacy_batched(grads):
            rest = step.op.positional(_for_sequence(step.positional.named(rest)))
            args: Any = (input.unsqueeze(0), weights, _deeper(states), *rest)
            results = autograd.gradients(step.op, [None, *_deeper(grads)], saved, needs, *args)
            return None, *[r if r is None or r.dim() < 3 else r.squeeze(0) for r in results]
        wants = needs[0], True in needs[1 : 1 + count]
        results = step.run_backward(grads, saved, *wants, input, weights, states, *rest)
        if len(results) == len(needs):
            return None, *results
        given, wanted = iter(results), [wants[0], *[wants[1]] * count, *[True] * len(states)]
        pairs = zip(wanted, (input, *tensors), strict=True)
        return None, *[next(given) if want and t is not None else None for want, t in pairs]

    jvp = staticmethod(autograd.refuse_forward_mode)  # type: ignore[assignment]


_apply = bare_apply(_Step)


@functools.cache
def _register(op: SequenceOp) -> tuple[Positional, Any, Any]:
    """The two ops' rules are those of a sequence of one step."""
    cell, name = op.operator, f"_{op.operator.name}_step"
    names = [each.name for each in schema(getattr(torch.ops.torch_ext, name).default).arguments]
    positional = Positional(cell, names[1 + 3 :])

    def call(input: Tensor, weights: Any, states: Any, *rest: Any) -> Call:
        return cell.Call(input.unsqueeze(0), weights, _deeper(states), **positional.named(rest))

    def fake_forward(saves: bool, *args: Any) -> list[Tensor]:
        _, *finals, saved = fake.forward(cell, call(*args), op.forward)
        return [final.new_empty(final.shape[1:]) for final in finals] + [saved] * saves

    def fake_backward(_: Any, saved: Tensor, of_input: bool, of_weights: bool, *args: Any) -> Any:
        return fake.backward(cell.Call(*args[:3]), of_input, of_weights)

    def flops_backward(_: Any, saved: Tensor, of_input: bool, of_weights: bool, *args: Any) -> int:
        return flops.backward(cell, call(*args), of_input, of_weights)

    ops = (
        native_op(name, fake_forward, lambda _, *args: flops.forward(cell, call(*args))),
        native_op(f"{name}_backward", fake_backward, flops_backward),
    )
    for each in ops:
        RULES.impl(each, torch.library.fallthrough_kernel, "Autograd")
    return positional, runner(ops[0]), runner(ops[1])


def _deeper(tensors: OptionalTensors) -> list[Tensor | None]:
    return [None if tensor is None else tensor.unsqueeze(0) for tensor in tensors]


def _for_sequence(named: Mapping[str, Any]) -> dict[str, Any]:
    """The zoneout mask is the only tensor among a step's options."""
    return {k: v.unsqueeze(0) if isinstance(v, Tensor) else v for k, v in named.items()}
