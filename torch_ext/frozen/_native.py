"""The ops of csrc/ops/cpu, and their rules.

_NAME_frozen is a sequence op on packed matrices. It has no state, so it can be compiled and
exported. A *stack* holds a frozen module's layers natively, checked once, for the short calls in
which passing their weights and options would take longer than the arithmetic.
"""

import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat, _ops
from torch_ext._library import CPU_LIBRARY, RULES
from torch_ext._ops import autograd, fake, flops, precision
from torch_ext._ops.common import native_op
from torch_ext._ops.prepared import PreparedCall
from torch_ext.frozen._packing import DTYPES, PackedMatrix

Weights = Sequence[PackedMatrix | Tensor | None]

# Whatever is not a plain tensor on the CPU, or is being traced.
_UNUSUAL_KEYS = (
    *("CompositeExplicitAutograd", "NestedTensorCPU", "Python", "Tracer"),
    *(*_compat.LAZY_KEYS, _compat.BEFORE_TRANSFORMS),
)


def check_frozen_call(input: Tensor, name: str, *states: Tensor | None) -> None:
    if input.dtype != torch.float32 or not (input.is_cpu or input.is_meta):
        raise RuntimeError(
            f"{name} must be float32 and on the CPU for a frozen layer, "
            f"got {input.dtype} on {input.device}"
        )
    tensors = (input, *states)
    if torch.compiler.is_compiling():
        asks = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    else:
        asks = autograd.is_differentiated(*tensors)
    if asks:
        _refuse_gradient()


def _refuse_gradient(*_: Any) -> None:
    raise RuntimeError(
        "a frozen layer has no gradient, but got a tensor that asks for one: call it under "
        "torch.no_grad(), or differentiate the model that it was frozen from"
    )


class _NoGradient(torch.autograd.Function):
    """An exported program skips the layer's checks. Its op runs, and refuses a backward pass."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(run())

    backward = jvp = staticmethod(_refuse_gradient)  # type: ignore[assignment]


class FrozenOp:
    """What a prepared call runs on each route, as `SequenceOp` is for unfrozen weights."""

    record = staticmethod(_refuse_gradient)

    def __init__(self, unfrozen: _ops.SequenceOp) -> None:
        self.operator = operator = unfrozen.operator
        self.positional, self.run_stack = unfrozen.positional, _run_stack

        def with_matrices(code: int, shapes: list[int], input: Tensor, *args: Any) -> Any:
            sizes = zip(shapes[::2], shapes[1::2], strict=True)
            weights = [
                input.new_empty(size) if size[0] else weight
                for weight, size in zip(args[0], sizes, strict=True)
            ]
            return operator.Call(input, weights, *args[1:])

        self._op = native_op(
            f"_{operator.name}_frozen",
            lambda *args: fake.results(operator, with_matrices(*args)),
            lambda *args: flops.forward(operator, with_matrices(*args)),
        )
        RULES.impl(self._op, self._autograd_kernel, "Autograd", with_keyset=True)
        self._prepare = _declining(f"_{operator.name}_prepare", [])

    def with_precision(self, input: Tensor, weights: Weights, states: Any, *rest: Any) -> Any:
        input, _, states, _ = precision.autocast(input, [], states)
        return input, weights, states, *rest

    def trace(self, *args: Any) -> Sequence[Tensor]:
        if not torch.compiler.is_compiling():  # but under torch.func, for which the op has no rules
            return self.infer(*self.with_precision(*args))
        if torch.onnx.is_in_onnx_export():
            raise RuntimeError("ONNX cannot hold a frozen layer: export the model before freezing")
        return self._op(*_arguments(*self.with_precision(*args)))

    def infer(self, *args: Any) -> Sequence[Tensor]:
        args = _arguments(*args)
        with _compat.below_autograd():
            return _compat.direct(self._op)(*args)

    def _autograd_kernel(self, keys: Any, *args: Any) -> Sequence[Tensor]:
        run = functools.partial(_compat.call_below_autograd, self._op, keys, *args)
        input, weights, states = args[2:5]
        if autograd.is_differentiated(input, *weights, *states):
            return list(_NoGradient.apply(run, input, *weights, *states))
        return run()

    def prepare(self, stack: int, weights: Weights, rest: Sequence[Any]) -> None:
        first: Any = weights[0]
        no_steps = torch.empty(0, 0, first.depth, dtype=torch.float32, device="cpu")
        states = [None] * len(self.operator.states)
        code, shapes, input, tensors, _ = _arguments(no_steps, weights, states)
        # The stack checks sizes once, so it gets tensors whose `data` nobody can replace.
        own = [None if tensor is None else tensor.detach() for tensor in tensors]
        self._prepare(stack, code, shapes, input, own, states, *rest)


def _arguments(input: Tensor, weights: Weights, states: Any, *rest: Any) -> tuple[Any, ...]:
    check_frozen_call(input, "input", *states)
    code, shapes, tensors = 0, [], []
    for weight in weights:
        if isinstance(weight, PackedMatrix):
            code = DTYPES[weight.dtype]
            shapes += [weight.rows, weight.depth]
            tensors.append(weight.words)
        else:
            shapes += [0, 0]
            tensors.append(weight)  # type: ignore[arg-type]
    return code, shapes, input, tensors, states, *rest


class Stack(PreparedCall):
    """A prepared call that owns a native stack."""

    _numbers = itertools.count(1)

    def __init__(self, op: FrozenOp, layers: Sequence[Weights], named: Mapping[str, Any]) -> None:
        super().__init__(op, named)
        self.number, self.layers = next(self._numbers), layers
        release = CPU_LIBRARY.torch_ext_release_stack
        # Not at exit, when other handlers and threads may still use it.
        weakref.finalize(self, release, ctypes.c_int64(self.number)).atexit = False
        for weights in layers:
            op.prepare(self.number, weights, self.rest)


def _declining(name: str, refusal: Any) -> Any:
    """A stack's op gives `refusal` for any call but the plainest, which its caller then handles."""
    op = getattr(torch.ops.torch_ext, name).default
    RULES.impl(op, torch.library.fallthrough_kernel, "Autograd")
    for key in _UNUSUAL_KEYS:
        RULES.impl(op, lambda *args: refusal, key)
    return op


# The CUDA kernels, compiled for the host, come without these ops.
AVAILABLE = hasattr(torch.ops.torch_ext, "_stack_run")
if AVAILABLE:
    _run_stack = _compat.direct(_declining("_stack_run", []))
    step = _compat.direct(_declining("_stack_step", None))
OPS: Any = {name: FrozenOp(op) if AVAILABLE else None for name, op in _ops.BY_NAME.items()}
