"""A step program's forward pass in plain PyTorch, which defines what the kernels must compute and
supplies second derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext.program import graph
from torch_ext.program.call import Call
from torch_ext.program.graph import Loops, Node, Use
from torch_ext.program.loop import over_time
from torch_ext.program.native import describe

_WORD = (1 << 32) - 1

_MAPS: dict[str, Callable[..., Tensor]] = {
    "copy": lambda a: a,
    "to_float32": lambda a: a.float(),
    "to_bfloat16": lambda a: a.bfloat16(),
    "to_float16": lambda a: a.half(),
    "sigmoid_backward": lambda a, b: a * (1 - b) * b,
    "tanh_backward": lambda a, b: a * (1 - b * b),
    "where": lambda a, b, c: torch.where(a != 0, b, c),
    "mul_add": lambda a, b, c: a * b + c,
}


def recurrent(*args: Any, **named: Any) -> list[Tensor]:
    """`torch.ops.torch_ext.recurrent`, whose requirements it does not check."""
    call = Call(*args, **named)
    nodes = describe(call.program).graph.nodes
    sinks = [node for node in nodes if node.op in ("output", "next")]
    count = len(call.states)

    def advance(frames: Any, states: Any, sequences: Tensor, times: Tensor) -> Any:
        ports = {"input": frames, "state": states[:count], "constant": states[count:]}
        values = evaluate(graph.in_order(sinks), ports, call.statics, (call.seed, sequences, times))
        outputs, new = (
            [
                values[n].expand(len(times), -1)
                for n in sorted(sinks, key=lambda n: n.slot)
                if n.op == op
            ]
            for op in ("output", "next")
        )
        return outputs, [each.clone() for each in new] + states[count:]

    def flat(tensor: Any) -> Any:
        return None if tensor is None else tensor.reshape(len(tensor), tensor.shape[1:].numel())

    states = [flat(each) for each in (*call.states, *call.constants)]
    restarts = [flat(each) for each in call.restarts]
    outputs, finals = over_time(advance, call.inputs, states, restarts, call.reverse, *call[7:12])
    return outputs + [new.reshape(old.shape) for new, old in zip(finals, call.states, strict=False)]


def gradients(call: Call, places: Sequence[int], grads: Sequence[Tensor | None]) -> Any:
    """Of the call's tensors at those places, in a form that can be differentiated again."""
    if describe(call.program).graph.has_custom_gradient:
        raise RuntimeError(
            "Recurrent has no second derivative for a cell with an autograd.Function or a gradient "
            "hook: use torch.func, or write the surrogate gradient with detach"
        )
    tensors = list(call.tensors())

    def run(*variables: Tensor) -> list[Tensor]:
        for place, variable in zip(places, variables, strict=True):
            tensors[place] = variable
        return recurrent(*call.with_tensors(tensors))

    with torch.autocast(tensors[0].device.type, enabled=False):
        results, pull_back = torch.func.vjp(run, *(tensors[place] for place in places))[:2]
        pairs = zip(grads, results, strict=True)
        return pull_back([torch.zeros_like(result) if g is None else g for g, result in pairs])


def evaluate(
    nodes: Sequence[Node], ports: dict[str, Any], statics: Sequence[Tensor], place: Any
) -> dict[Node, Tensor]:
    """Each node as [B, width], or as [1, width] if all sequences share it."""
    like = ports["input"][0]
    values: dict[Node, Tensor] = {}
    for node in nodes:
        op = node.op
        if op in ports:
            value = ports[op][node.slot]
        elif op == "static":
            value = statics[node.slot].reshape(1, -1)
        elif op == "numbers":
            value = like.new_tensor([node.numbers])
        elif op == "noise":
            value = _noise(node, *place)
        elif op == "concat":
            parts = [values[use.node] for use in node.operands]
            rows = len(like) if node.scope == graph.ROW else 1
            value = torch.cat([part.expand(rows, -1) for part in parts], 1)
        else:
            value = _combine(
                node, *(_read(values[use.node], use, node.loops) for use in node.operands)
            )
        values[node] = value.to(like.dtype)
    return values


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
        rows = len(operands[1]) if operands[1].shape[0] != 1 else len(a)
        index = operands[1].long().expand(rows, outer, 1, inner)
        if a.shape[:2] == (1, 1):  # a table that all share, whose gradient must not be expanded
            result = a[0, 0].expand(depth, inner)[index[:, :, 0, 0]]
        else:
            result = a.expand(rows, *node.loops).gather(2, index)
    elif op == "put":
        terms, index = torch.broadcast_tensors(a.expand(-1, outer, 1, inner), operands[1].long())
        result = a.new_zeros(len(terms), depth, inner).scatter_add(
            1, index[:, :, 0], terms[:, :, 0]
        )
    elif op in graph.SINKS:
        result = a
    else:
        result = (_MAPS.get(op) or getattr(torch, op))(*operands).expand(-1, *node.loops)
    return result.flatten(1)


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16


def _noise(node: Node, seed: Tensor, sequences: Tensor, times: Tensor) -> Tensor:
    first = _mix(_mix(_mix(seed ^ node.slot) + sequences) + times)
    second = _mix(_mix(_mix((seed >> 32) + times) ^ sequences) + node.slot)
    index = torch.arange(node.width, device=seed.device)
    return (_mix(_mix(index + first[:, None]) ^ second[:, None]) >> 8).float() * 2.0**-24
