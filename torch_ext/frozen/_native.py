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
from torch_ext._ops.prepared import PreparedCall
from torch_ext._ops.step import as_sequence
from torch_ext.frozen._packing import DTYPES, PackedMatrix
from torch_ext.program import op as program_op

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


def accepted(tensor: Tensor, name: str) -> Tensor:
    """As a frozen layer takes it: in float32, or under autocast in a half type."""
    if _compat.any_autocast_enabled():
        tensor = precision.autocast(tensor, [], [])[0]
    check_frozen_call(tensor, name)
    return tensor


def accepted_leaf(tensor: Tensor, name: str) -> Tensor:
    """A user's cell may take integers and bools too."""
    is_whole = not (tensor.is_floating_point() or tensor.is_complex())
    return tensor if is_whole and tensor.is_cpu else accepted(tensor, name)


def refuse_onnx_export() -> None:
    if torch.onnx.is_in_onnx_export():
        raise RuntimeError("ONNX cannot hold a frozen layer: export the model before freezing")


def _refuse_gradient(*_: Any) -> None:
    raise RuntimeError(
        "a frozen layer has no gradient, but got a tensor that asks for one: call it under "
        "torch.no_grad(), or differentiate the model that it was frozen from"
    )


class _NoGradient(torch.autograd.Function):
    """An exported program skips the layer's checks. Its op runs, and refuses a backward pass."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], *tensors: Any) -> Any:
        results = run()
        return results if isinstance(results, Tensor) else tuple(results)

    backward = jvp = staticmethod(_refuse_gradient)  # type: ignore[assignment]


def _frozen_op(name: str, fake: Callable[..., Any], flops: Callable[..., int]) -> Any:
    op = native_op(name, fake, flops)

    def autograd_kernel(keys: Any, *args: Any) -> Any:
        run = functools.partial(_compat.call_below_autograd, op, keys, *args)
        tensors = [each for each in _compat.leaves(args) if isinstance(each, Tensor)]
        if not autograd.is_differentiated(*tensors):
            return run()
        results = _NoGradient.apply(run, *tensors)
        return results if isinstance(results, Tensor) else list(results)

    RULES.impl(op, autograd_kernel, "Autograd", with_keyset=True)
    return op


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

        self._op = _frozen_op(
            f"_{operator.name}_frozen",
            lambda *args: fake.results(operator, with_matrices(*args)),
            lambda *args: flops.forward(operator, with_matrices(*args)),
        )
        self._prepare = _declining(f"_{operator.name}_prepare", [])

    def with_precision(self, input: Tensor, weights: Weights, states: Any, *rest: Any) -> Any:
        input, _, states, _ = precision.autocast(input, [], states)
        return input, weights, states, *rest

    def trace(self, *args: Any) -> Sequence[Tensor]:
        if not torch.compiler.is_compiling():  # but under torch.func, for which the op has no rules
            return self.infer(*self.with_precision(*args))
        refuse_onnx_export()
        return as_sequence(self._trace, *self.with_precision(*args))

    def _trace(self, *args: Any) -> Sequence[Tensor]:
        return self._op(*_arguments(*args))

    def infer(self, *args: Any) -> Sequence[Tensor]:
        return as_sequence(self._infer, *args)

    def _infer(self, *args: Any) -> Sequence[Tensor]:
        args = _arguments(*args)
        with _compat.below_autograd():
            return _compat.direct(self._op)(*args)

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


_numbers = itertools.count(1)


def _new_number(owner: Any, release: Any) -> int:
    """For a native object that lasts as long as its owner."""
    number = next(_numbers)
    # Not at exit, when other handlers and threads may still use it.
    weakref.finalize(owner, release, ctypes.c_int64(number)).atexit = False
    return number


class Stack(PreparedCall):
    """A prepared call that owns a native stack."""

    def __init__(self, op: FrozenOp, layers: Sequence[Weights], named: Mapping[str, Any]) -> None:
        super().__init__(op, named)
        self.number, self.layers = _new_number(self, CPU_LIBRARY.torch_ext_release_stack), layers
        for weights in layers:
            op.prepare(self.number, weights, self.rest)


class BoundProgram:
    """Owns the native stream of a step program."""

    def __init__(self, *args: Any) -> None:
        self.number = _new_number(self, CPU_LIBRARY.torch_ext_release_stream)
        with _compat.outside_tracing():
            _prepare_program(self.number, *args)


def linear(*args: Any) -> Tensor:
    if torch.compiler.is_compiling():
        return _linear(*args)
    with _compat.below_autograd():
        return _compat.direct(_linear)(*args)


def run_program(*args: Any) -> Sequence[Tensor]:
    if torch.compiler.is_exporting():
        return _program(*args)
    with _compat.below_autograd():
        return runner(_program)(*args)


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
    chunk = _compat.direct(_declining("_stack_chunk", None))
    _prepare_program = _compat.direct(_declining("_program_prepare", []))
    program_step = _compat.direct(_declining("_program_step", None))
    program_chunk = _compat.direct(_declining("_program_chunk", []))
    _linear = _frozen_op(
        "_linear_frozen",
        lambda _, rows, input, *weights: input.new_empty((*input.shape[:-1], rows)),
        lambda _, rows, input, *weights: 2 * rows * input.numel(),
    )
    _program = _frozen_op(
        "_recurrent_frozen",
        lambda _, matrices, *args: program_op.fake_results(*args),
        lambda _, matrices, *args: program_op.flops(False, *args),
    )
OPS: Any = {name: FrozenOp(op) if AVAILABLE else None for name, op in _ops.BY_NAME.items()}
