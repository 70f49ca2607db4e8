"""The `recurrent` op's rules, and the way that a call takes to its kernel."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext._library import RULES
from torch_ext._ops.autograd import is_differentiated, may_differentiate, refuse_forward_mode
from torch_ext._ops.common import ONNX_WRITERS, native_op, runner
from torch_ext._ops.vmap import any_legacy_batched, legacy_map
from torch_ext.program import reference
from torch_ext.program.call import Call, assembled
from torch_ext.program.native import describe

# A call's lists of tensors and their gradients. The last are the restarts.
_GROUPS = [(name, f"d_{name}") for name in ("input", "state", "constant", "static", "state")]


@functools.lru_cache(maxsize=64)
def _gradient_places(program: str) -> list[int]:
    graph, places, start = describe(program).graph, [], 0
    for source, gradient in _GROUPS:
        places += [start + slot for slot in graph.slots(gradient)]
        start += len(graph.slots(source))
    return places


def _differentiated(program: str, tensors: Sequence[Tensor | None]) -> list[int]:
    """The places among a call's tensors of those whose gradients the backward op gives."""
    return [place for place in _gradient_places(program) if tensors[place] is not None]


def fake_results(*args: Any) -> list[Tensor]:
    call = Call(*args)
    input, widths = call.inputs[0], describe(call.program).graph.widths("output")
    outputs = [input.new_empty((*input.shape[:-1], width)) for width in widths]
    return outputs + [state.new_empty(state.shape) for state in call.states]


def _fake_forward(*args: Any) -> list[Tensor]:
    call = Call(*args)
    input = call.inputs[0]
    size = describe(call.program).record_size(math.prod(input.shape[:-1]), input.is_cuda)
    return [
        *fake_results(*args),
        input.new_empty(size, dtype=torch.promote_types(input.dtype, torch.float32)),
    ]


def _fake_backward(grads: Any, saved: Tensor, *args: Any) -> list[Tensor]:
    tensors = (call := Call(*args)).tensors()
    return [
        tensors[place].new_empty(tensors[place].shape)
        for place in _differentiated(call.program, tensors)
    ]


def flops(backward: bool, *args: Any) -> int:
    call = Call(*args)
    nodes = describe(call.program).graph.nodes
    products = (n for n in nodes if n.op in ("product", "dot_total") and n.backward == backward)
    return 2 * math.prod(call.inputs[0].shape[:-1]) * sum(math.prod(n.loops) for n in products)


def run(call: Call) -> Sequence[Tensor]:
    """The outputs, and then the final states."""
    tensors = call.tensors()
    if is_differentiated(*tensors):
        return _record(call, *tensors)
    return _infer(*call.shortest())


def trace(call: Call) -> Sequence[Tensor]:
    """`run` under a tracer."""
    return ONNX_WRITERS["recurrent"](call) if torch.onnx.is_in_onnx_export() else PUBLIC(*call)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> tuple[Tensor, ...]:
        *results, saved = _forward(*call.shortest())
        ctx.outline = call.outline()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, *tensors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, *tensors = ctx.saved_tensors
        call = assembled(ctx.outline, tensors)
        places = _differentiated(call.program, tensors)
        gradients: Sequence[Tensor | None]
        if torch.is_grad_enabled():
            gradients = reference.gradients(call, places, grads)
        elif any_legacy_batched(grads):
            gradients = legacy_map(lambda *own: _backward(own, saved, *call), grads)
        else:
            gradients = _backward(grads, saved, *call.shortest())
        results: list[Tensor | None] = [None] * (1 + len(tensors))
        for place, gradient in zip(places, gradients, strict=True):
            results[1 + place] = gradient
        return tuple(results)

    jvp = staticmethod(refuse_forward_mode)  # type: ignore[assignment]


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(_infer(*call))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError(
            "this Recurrent layer was exported without its gradients: export it with grad mode on"
        )


_record = _compat.bare_apply(_Recorded)


def _autograd_kernel(keys: Any, program: str, *args: Any) -> Sequence[Tensor]:
    # AOTInductor passes None for a list that holds no tensor.
    inputs, states, constants, statics = (each or [] for each in args[:4])
    args = program, inputs, states, constants, statics, args[4] or [None] * len(states), *args[5:]
    tensors = (call := Call(*args)).tensors()
    if is_differentiated(*tensors):
        function = _Recorded if _gradient_places(call.program) else _ForwardOnly
        return list(function.apply(call, *tensors))
    return _compat.call_below_autograd(PUBLIC, keys, *args)


def _under_transform(*args: Any) -> Sequence[Tensor]:
    call = Call(*args)
    if may_differentiate():
        reference.refuse_custom_gradient(call)
    return reference.recurrent(*call)


PUBLIC = native_op("recurrent", fake_results, functools.partial(flops, False))
_PRIVATE = (
    native_op("_recurrent_inference", fake_results, functools.partial(flops, False)),
    native_op("_recurrent_forward", _fake_forward, functools.partial(flops, False)),
    native_op("_recurrent_backward", _fake_backward, lambda _, __, *args: flops(True, *args)),
)
_infer, _forward, _backward = map(runner, _PRIVATE)
RULES.impl(PUBLIC, _autograd_kernel, "Autograd", with_keyset=True)
RULES.impl(PUBLIC, _under_transform, _compat.BEFORE_TRANSFORMS)
for _op in _PRIVATE:
    RULES.impl(_op, torch.library.fallthrough_kernel, "Autograd")
