"""Registers a sequence op's rules, and sends each call down the cheapest route that is right.

csrc/ops/sequence_op.h lists the op's four entry points, and its declaration in torch_ext/cells
names their arguments. The results are [output, *final states, *further sequences].
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from torch_ext import _compat
from torch_ext._compat import any_autocast_enabled, in_forward_mode, transforms_active
from torch_ext._library import RULES
from torch_ext._ops import autograd, fake, flops, precision, vmap
from torch_ext._ops.common import ONNX_WRITERS, native_op, runner
from torch_ext.cells.operator import Operator

OptionalTensors = Sequence[Tensor | None]


class Positional:
    """Moves an op's arguments after the states between their names and their places."""

    def __init__(self, operator: Operator, names: Sequence[str]) -> None:
        self._defaults = tuple(getattr(operator.Call(), name) for name in names)
        self._places = {name: place for place, name in enumerate(names)}

    def __call__(self, named: Mapping[str, Any]) -> list[Any]:
        """As far as the last one that is named."""
        rest, count = list(self._defaults), 0
        for name, value in named.items():
            place = self._places[name]
            rest[place] = value
            count = place + 1 if place >= count else count
        return rest[:count]

    def named(self, rest: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._places, rest, strict=False))


class SequenceOp:
    def __init__(self, operator: Operator, reference: Callable[..., list[Tensor]]) -> None:
        self.operator, self.reference, name = operator, reference, operator.name
        self.positional = Positional(operator, operator.Call._fields[3:])

        def forward(rule: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args: rule(operator, operator.Call(*args))

        def backward(rule: Callable[..., Any]) -> Callable[..., Any]:
            return lambda grads, saved, wants_input, wants_weights, *args: rule(
                operator.Call(*args), wants_input, wants_weights
            )

        results, count = forward(fake.results), forward(flops.forward)
        self.public = native_op(name, results, count)
        self.inference = native_op(f"_{name}_inference", results, count)
        with_saved = forward(lambda _, call: fake.forward(operator, call, self.forward))
        self.forward: Any = native_op(f"_{name}_forward", with_saved, count)
        self.backward = native_op(
            f"_{name}_backward",
            backward(fake.backward),
            backward(partial(flops.backward, operator)),
        )
        self.infer, self.run_forward, self.run_backward = map(
            runner, (self.inference, self.forward, self.backward)
        )

        for op in (self.inference, self.forward, self.backward):
            RULES.impl(op, torch.library.fallthrough_kernel, "Autograd")
            torch.library.register_vmap(
                op,
                vmap.as_larger_batch(op, operator) if op is self.inference else vmap.one_by_one(op),
            )
        RULES.impl(name, self._autograd_kernel, "Autograd", with_keyset=True)
        RULES.impl(name, self._under_transform, "FuncTorchDynamicLayerFrontMode")
        for key in precision.AUTOCAST_KEYS.values():
            RULES.impl(name, self._autocast_kernel, key)

    def __call__(
        self, input: Tensor, weights: OptionalTensors, states: OptionalTensors, **named: Any
    ) -> Sequence[Tensor]:
        """Each argument costs time, beside one step: leave out those that have their default."""
        if not (is_compiling() or transforms_active()):
            return self.eager(input, weights, states, named)
        if torch.onnx.is_in_onnx_export():
            call = self.operator.Call(input, weights, states, **named)
            return ONNX_WRITERS["sequence"](self.operator, call)
        input, weights, states = self.with_precision(input, weights, states, named)
        return self.public(input, weights, states, *self.positional(named))

    def eager(
        self,
        input: Tensor,
        weights: OptionalTensors,
        states: OptionalTensors,
        named: dict[str, Any],
    ) -> Sequence[Tensor]:
        """The call, outside compilation and torch.func."""
        if input.is_cuda or any_autocast_enabled():
            input, weights, states = self.with_precision(input, weights, states, named)
        if (is_grad_enabled() or in_forward_mode()) and autograd.is_differentiated(
            input, *weights, *states
        ):
            return autograd.apply(self, input, weights, states, *self.positional(named))
        if named:
            return self.infer(input, weights, states, *self.positional(named))
        return self.infer(input, weights, states)

    def with_precision(
        self, input: Tensor, weights: Any, states: Any, named: dict[str, Any]
    ) -> tuple[Tensor, Any, Any]:
        """Casts the tensors as autocast asks, and adds `operands` to the named arguments."""
        operands = precision.OWN
        # Not left to the op's own autocast rule, which the compiler of torch 2.10 skips.
        if is_compiling() or any_autocast_enabled():
            input, weights, states, operands = precision.autocast(input, weights, states)
        if input.is_cuda:
            operands = precision.on_cuda(input, operands)
        if operands:
            named["operands"] = operands
        return input, weights, states

    def _autocast(self, input: Tensor, weights: Any, states: Any, *rest: Any) -> tuple[Any, ...]:
        named = self.positional.named(rest)
        tensors = self.with_precision(input, weights, states, named)
        return *tensors, *self.positional(named)

    def _autocast_kernel(self, *args: Any) -> Sequence[Tensor]:
        return _compat.call_without_autocast(self.public, *self._autocast(*args))

    def _under_transform(self, *args: Any) -> Sequence[Tensor]:
        """torch.func sees through an autograd.Function only before it unwraps the tensors."""
        if autograd.may_differentiate():
            return autograd.apply(self, *self._autocast(*args))
        return self.infer(*self._autocast(*args))

    def _autograd_kernel(
        self, keys: Any, input: Tensor, weights: Any, states: Any, *rest: Any
    ) -> Sequence[Tensor]:
        if autograd.is_differentiated(input, *weights, *states):
            return autograd.apply(self, input, weights, states, *rest)
        return _compat.call_below_autograd(self.public, keys, input, weights, states, *rest)
