"""A step program's forward pass in plain PyTorch, which defines what the kernels must compute and
supplies second derivatives."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext.program import graph, operations
from torch_ext.program.call import Call
from torch_ext.program.graph import Loops, Node, Use
from torch_ext.program.loop import over_time
from torch_ext.program.native import describe
from torch_ext.reference.recurrence import Loop, python_loop

_WORD = (1 << 32) - 1

_MAPS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("copy", *graph.SINKS), lambda a: a),
    "to_float32": lambda a: a.float(),
    "to_bfloat16": lambda a: a.bfloat16(),
    "to_float16": lambda a: a.half(),
    "sigmoid_backward": lambda a, b: a * (1 - b) * b,
    "tanh_backward": lambda a, b: a * (1 - b * b),
    "where": lambda a, b, c: torch.where(a != 0, b, c),
    "mul_add": lambda a, b, c: a * b + c,
}


def recurrent(*args: Any, **named: Any) -> list[Tensor]:
    """`torch.ops.torch_ext.recurrent` in plain PyTorch, whose requirements it does not check."""
    return run(Call(*args, **named), python_loop)


def run(call: Call, loop: Loop) -> list[Tensor]:
    """With no seed, noise comes from torch's generator."""
    nodes, count = describe(call.program).graph.nodes, len(call.states)
    sinks = sorted((n for n in nodes if n.op in ("output", "next")), key=lambda n: n.slot)
    needed = graph.in_order(sinks)
    in_loop = [node for node in needed if node.scope == graph.ROW or node in sinks]
    uniform: dict[Node, Tensor] = {}
    ports = {"input": call.inputs, "static": [each.reshape(1, -1) for each in call.statics]}
    evaluate([n for n in needed if n.scope == graph.UNIFORM and n not in sinks], uniform, ports)
    read = [*{use.node: None for node in in_loop for use in node.operands if use.node in uniform}]

    def advance(frames: Any, states: Any, shared: Any, sequences: Tensor, times: Tensor) -> Any:
        values, seed = dict(zip(read, shared, strict=False)), [*shared[len(read) :], None][0]
        ports = {"input": frames, "state": states[:count], "constant": states[count:]}
        evaluate(in_loop, values, ports, (seed, sequences, times))
        outputs, new = (
            [values[n].expand(times.shape[0], -1).clone() for n in sinks if n.op == op]
            for op in ("output", "next")
        )
        return outputs, new + states[count:]

    def flat(tensor: Any) -> Any:
        width = 0 if tensor is None else math.prod(tensor.shape[1:])
        return None if tensor is None else tensor.reshape(tensor.shape[0], width)

    states = [flat(each) for each in (*call.states, *call.constants)]
    restarts = [flat(each) for each in call.restarts]
    shared = [uniform[node] for node in read] + ([] if call.seed is None else [call.seed])
    outputs, finals = over_time(
        advance,
        call.inputs,
        states,
        restarts,
        call.reverse,
        *call[7:12],
        shared,
        loop,  # type: ignore[call-arg]
    )
    return outputs + [new.reshape(old.shape) for new, old in zip(finals, call.states, strict=False)]


def refuse_custom_gradient(call: Call) -> None:
    if describe(call.program).graph.has_custom_gradient:
        raise RuntimeError(
            "Recurrent has no second derivative for a cell with an autograd.Function or a gradient "
            "hook: use torch.func on the layer itself, or write the surrogate gradient with detach"
        )


def gradients(call: Call, places: Sequence[int], grads: Sequence[Tensor | None]) -> Any:
    """Of the call's tensors at those places, in a form that can be differentiated again."""
    refuse_custom_gradient(call)
    tensors = list(call.tensors())

    def of(*variables: Tensor) -> list[Tensor]:
        for place, variable in zip(places, variables, strict=True):
            tensors[place] = variable
        return recurrent(*call.with_tensors(tensors))

    with torch.autocast(tensors[0].device.type, enabled=False):
        results, pull_back = torch.func.vjp(of, *(tensors[place] for place in places))[:2]
        pairs = zip(grads, results, strict=True)
        return pull_back([torch.zeros_like(result) if g is None else g for g, result in pairs])


def evaluate(
    nodes: Sequence[Node], values: dict[Node, Tensor], ports: dict[str, Any], place: Any = ()
) -> None:
    """Adds each node to `values`, as [B, width], or as [1, width] if all sequences share it."""
    like = ports["input"][0]
    for node in nodes:
        op = node.op
        if op in ports:
            value = ports[op][node.slot]
        elif op == "numbers":
            value = _numbers(node, like)
        elif op == "noise":
            value = _noise(node, *place)
        elif op == "concat":
            parts = [values[use.node] for use in node.operands]
            rows = like.shape[0] if node.scope == graph.ROW else 1
            value = torch.cat([part.expand(rows, -1) for part in parts], 1)
        elif _is_flat_map(node):  # the commonest, which would otherwise swell an ONNX file
            parts = [_run_of(values[use.node], use, node.width) for use in node.operands]
            value = _map(op)(*parts)
            value = value if value.shape[1] == node.width else value.expand(-1, node.width)
        else:
            value = _combine(
                node, *(_read(values[use.node], use, node.loops) for use in node.operands)
            )
        values[node] = value if value.dtype == like.dtype else value.to(like.dtype)


def _numbers(node: Node, like: Tensor) -> Tensor:
    """As torch.tensor makes them, but without its `detach_`, which no decomposition may hold."""
    if node.width == 1:
        return like.new_full((1, 1), node.numbers[0])
    with _compat.outside_tracing():
        numbers = torch.tensor([node.numbers], dtype=like.dtype, device=like.device)
    return torch.ops.aten.lift_fresh_copy(numbers)


def _map(op: str) -> Callable[..., Tensor]:
    return _MAPS.get(op) or getattr(torch, op)


def _is_flat_map(node: Node) -> bool:
    is_map = node.op in _MAPS or node.op in operations.MAPS
    return (
        is_map
        and node.loops[:2] == (1, 1)
        and all(use.strides[2] in (0, 1) for use in node.operands)
    )


def _run_of(value: Tensor, use: Use, width: int) -> Tensor:
    value, count = value.detach() if use.detached else value, width if use.strides[2] else 1
    return value if count == use.node.width else value[:, use.offset : use.offset + count]


def _read(value: Tensor, use: Use, loops: Loops) -> Tensor:
    """[B, outer, depth, inner], with a size of 1 where the operand stands still."""
    value = value.detach() if use.detached else value
    counts = [count if stride else 1 for count, stride in zip(loops, use.strides, strict=True)]
    order = sorted(range(3), key=lambda loop: -use.strides[loop] if counts[loop] > 1 else 0)
    size, is_dense = 1, True
    for loop in reversed(order):
        is_dense &= counts[loop] == 1 or use.strides[loop] == size
        size *= counts[loop]
    if is_dense:
        block = value[:, use.offset : use.offset + size].unflatten(
            1, [counts[loop] for loop in order]
        )
        return block.permute(0, *(1 + order.index(loop) for loop in range(3)))
    o, d, i = (
        torch.arange(n, device=value.device) * s for n, s in zip(counts, use.strides, strict=True)
    )
    columns = use.offset + o[:, None, None] + d[:, None] + i
    return value.index_select(1, columns.flatten()).unflatten(1, counts)


def _combine(node: Node, *operands: Tensor) -> Tensor:
    op, (outer, depth, inner), a = node.op, node.loops, operands[0]
    if op == "product":
        matrix = operands[1][0, 0].expand(depth, inner)
        result = (a[..., 0] @ matrix + operands[2][:, :, 0]).expand(-1, outer, inner)
    elif op == "dot":
        result = (a * operands[1]).expand(-1, *node.loops).sum(2)
    elif op == "max":
        result = a.expand(-1, *node.loops).amax(2)
    elif op == "cumsum":
        result = a.expand(-1, *node.loops).cumsum(2)
    elif op == "take":
        rows = torch.broadcast_shapes(a.shape[:1], operands[1].shape[:1])[0]
        index = operands[1].long().expand(rows, outer, 1, inner)
        # A table that all share, whose gradient must not be expanded.
        if node.operands[0].node.scope == graph.UNIFORM and a.shape[1] == 1:
            result = a[0, 0].expand(depth, inner)[index[:, :, 0, 0]]
        else:
            result = a.expand(rows, *node.loops).gather(2, index)
    elif op == "put":
        terms, index = torch.broadcast_tensors(a.expand(-1, outer, 1, inner), operands[1].long())
        result = a.new_zeros(terms.shape[0], depth, inner).scatter_add(
            1, index[:, :, 0], terms[:, :, 0]
        )
    else:
        result = _map(op)(*operands).expand(-1, *node.loops)
    return result.flatten(1)


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16


def _noise(node: Node, seed: Tensor | None, sequences: Tensor, times: Tensor) -> Tensor:
    if seed is None:
        return torch.rand(times.shape[0], node.width, device=times.device)
    first = _mix(_mix(_mix(seed ^ node.slot) + sequences) + times)
    second = _mix(_mix(_mix((seed >> 32) + times) ^ sequences) + node.slot)
    index = torch.arange(node.width, device=seed.device)
    return (_mix(_mix(index + first[:, None]) ^ second[:, None]) >> 8).float() * 2.0**-24
