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
from torch_ext._ops.common import native_op, runner
from torch_ext.frozen._packing import DTYPES, PackedMatrix

Weights = Sequence[PackedMatrix | Tensor | None]

# Whatever is not a plain tensor on the CPU, or is being traced.
_UNUSUAL_KEYS = (
    *("CompositeExplicitAutograd", "NestedTensorCPU", "Conjugate", "Negative", "ZeroTensor"),
    *("Python", "Tracer", "FuncTorchDynamicLayerFrontMode"),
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
    def __init__(self, unfrozen: _ops.SequenceOp) -> None:
        self._unfrozen, operator = unfrozen, unfrozen.operator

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
        self._run = runner(self._op)
        self._prepare = _declining(f"_{operator.name}_prepare", [])

    def __call__(
        self, input: Tensor, weights: Weights, states: Sequence[Any], named: Mapping[str, Any]
    ) -> Sequence[Tensor]:
        traced = torch.compiler.is_compiling()
        if traced and torch.onnx.is_in_onnx_export():
            raise RuntimeError("ONNX cannot hold a frozen layer: export the model before freezing")
        input, _, states, _ = precision.autocast(input, [], states)
        check_frozen_call(input, "input", *states)
        arguments = self._arguments(input, weights, states, named)
        if traced:
            return self._op(*arguments)
        with _compat.below_autograd():
            return self._run(*arguments)

    def _autograd_kernel(self, keys: Any, *args: Any) -> Sequence[Tensor]:
        run = functools.partial(_compat.call_below_autograd, self._op, keys, *args)
        input, weights, states = args[2:5]
        if autograd.is_differentiated(input, *weights, *states):
            return list(_NoGradient.apply(run, input, *weights, *states))
        return run()

    def prepare(self, stack: int, weights: Weights, named: Mapping[str, Any]) -> None:
        first: Any = weights[0]
        no_steps = torch.empty(0, 0, first.depth, dtype=torch.float32, device="cpu")
        states = [None] * len(self._unfrozen.operator.states)
        code, shapes, input, tensors, *rest = self._arguments(no_steps, weights, states, named)
        # The stack checks sizes once, so it gets tensors whose `data` nobody can replace.
        own = [None if tensor is None else tensor.detach() for tensor in tensors]
        self._prepare(stack, code, shapes, input, own, *rest)

    def _arguments(
        self, input: Tensor, weights: Weights, states: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Any, ...]:
        code, shapes, tensors = 0, [], []
        for weight in weights:
            if isinstance(weight, PackedMatrix):
                code = DTYPES[weight.dtype]
                shapes += [weight.rows, weight.depth]
                tensors.append(weight.words)
            else:
                shapes += [0, 0]
                tensors.append(weight)  # type: ignore[arg-type]
        return code, shapes, input, tensors, states, *self._unfrozen.positional(named)


class Stack:
    """Owns the native stack of that `number`."""

    _numbers = itertools.count(1)

    def __init__(self, op: FrozenOp, layers: Sequence[Weights], named: Mapping[str, Any]) -> None:
        self.number = next(self._numbers)
        release = CPU_LIBRARY.torch_ext_release_stack
        # Not at exit, when other handlers and threads may still use it.
        weakref.finalize(self, release, ctypes.c_int64(self.number)).atexit = False
        for weights in layers:
            op.prepare(self.number, weights, named)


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
    OPS = {name: FrozenOp(op) for name, op in _ops.BY_NAME.items()}
    run, step = (
        runner(_declining("_stack_run", [])),
        _compat.direct(_declining("_stack_step", None)),
    )
