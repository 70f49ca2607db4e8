"""A sequence op's rules, and what a prepared call runs on each of its routes.

csrc/ops/sequence_op.h lists the op's four entry points, and its declaration in torch_ext/cells
names their arguments. The results are [output, *final states, *further sequences].
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_ext import _compat
from torch_ext._in_step import in_step
from torch_ext._library import RULES
from torch_ext._ops import autograd, fake, flops, precision, vmap
from torch_ext._ops.common import ONNX_WRITERS, native_op, runner
from torch_ext._ops.prepared import PreparedCall
from torch_ext._ops.step import as_sequence, is_step
from torch_ext.cells.operator import Operator


class SequenceOp:
    def __init__(self, operator: Operator, reference: Callable[..., list[Tensor]]) -> None:
        self.operator, self.positional, name = operator, operator.positional, operator.name
        self.reference = partial(as_sequence, reference)

        def results(*args: Any) -> list[Tensor]:
            return fake.results(operator, operator.Call(*args))

        def with_saved(*args: Any) -> list[Tensor]:
            own = as_sequence(results, *args)
            return [*own, fake.saved(operator, operator.Call(*args), own, self.forward)]

        def count(*args: Any) -> int:
            return flops.forward(operator, operator.Call(*args))

        def backward(rule: Callable[..., Any]) -> Callable[..., Any]:
            return lambda grads, saved, wants_input, wants_weights, *args: rule(
                operator.Call(*args), wants_input, wants_weights
            )

        self.public = native_op(name, results, count)
        self.inference = native_op(f"_{name}_inference", partial(as_sequence, results), count)
        self.forward: Any = native_op(f"_{name}_forward", with_saved, count)
        self.backward = native_op(
            f"_{name}_backward",
            backward(fake.backward),
            backward(partial(flops.backward, operator)),
        )
        self.infer, self.run_forward = _compat.direct(self.inference), runner(self.forward)
        self.run_backward = runner(self.backward)
        self.record = partial(autograd.apply, self)

        for op in (self.inference, self.forward, self.backward):
            RULES.impl(op, torch.library.fallthrough_kernel, "Autograd")
            torch.library.register_vmap(
                op,
                vmap.as_larger_batch(op, operator) if op is self.inference else vmap.one_by_one(op),
            )
        RULES.impl(name, self._autograd_kernel, "Autograd", with_keyset=True)
        RULES.impl(name, self._under_transform, _compat.BEFORE_TRANSFORMS)
        for key in precision.AUTOCAST_KEYS.values():
            RULES.impl(name, self._autocast_kernel, key)

    def __call__(self, input: Tensor, weights: Any, states: Any, **named: Any) -> Sequence[Tensor]:
        """For one layer of sequences."""
        call = PreparedCall(self, named)
        if is_step(input, weights, states, *call.rest):
            return self.public(input, weights, states, *call.rest)  # which refuses it
        return call.run(input, [weights], states)

    def trace(self, *args: Any) -> Sequence[Tensor]:
        return as_sequence(self._trace, *args)

    def _trace(self, *args: Any) -> Sequence[Tensor]:
        if torch.onnx.is_in_onnx_export() and not in_step():
            return ONNX_WRITERS["sequence"](self.operator, self.operator.Call(*args))
        return self.public(*self.with_precision(*args))

    def with_precision(self, input: Tensor, weights: Any, states: Any, *rest: Any) -> Any:
        """The arguments, with the tensors cast as autocast asks, and with `operands`."""
        operands = precision.OWN
        # Not left to the op's own autocast rule, which the compiler of torch 2.10 skips.
        if is_compiling() or _compat.any_autocast_enabled():
            input, weights, states, operands = precision.autocast(input, weights, states)
        if input.is_cuda:
            operands = precision.on_cuda(input, operands)
        own = self.positional({"operands": operands}, rest) if operands else rest
        return input, weights, states, *own

    def _autocast_kernel(self, *args: Any) -> Sequence[Tensor]:
        return _compat.call_without_autocast(self.public, *self.with_precision(*args))

    def _under_transform(self, *args: Any) -> Sequence[Tensor]:
        """torch.func sees through an autograd.Function only before it unwraps the tensors."""
        if autograd.may_differentiate():
            return self.record(*self.with_precision(*args))
        return self.infer(*self.with_precision(*args))

    def _autograd_kernel(
        self, keys: Any, input: Tensor, weights: Any, states: Any, *rest: Any
    ) -> Sequence[Tensor]:
        if autograd.is_differentiated(input, *weights, *states):
            return self.record(input, weights, states, *rest)
        return _compat.call_below_autograd(self.public, keys, input, weights, states, *rest)
