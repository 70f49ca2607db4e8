"""A `Recurrent` layer under dynamo.

Dynamo traces one call of the cell as the body of a higher-order op. So it guards all that the cell
reads, and lifts each tensor to an operand. When the graph runs or is traced on, `_fused` gets that
subgraph, and treats the part between `_begin` and `_finish` as the cell.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.overrides import handle_torch_function

from torch_ext import _compat, _in_step
from torch_ext._ops.precision import HALF_TYPES
from torch_ext.program import results, running, trees
from torch_ext.program.leaves import Leaves, widened
from torch_ext.program.recording import Signature
from torch_ext.program.refusals import StepError

_call_wrapped, _with_side_effects, _FUNCTION_APPLY = _compat.for_compiled_steps()
_BATCH = 7_368_787  # a prime, so that each multiple of it in the subgraph is the batch's size


def run(layer: Any, leaves: Leaves) -> running.Ran:
    cell, reverse = layer.cell, layer.reverse
    if not torch.compiler.is_dynamo_compiling():  # it has given up on this frame
        return running.run(cell, leaves, reverse)
    signature = leaves.graph_signature(cell)
    for module in cell.modules():
        _compat.count_hooks(module)
    refusal, writes = layer._examine(*signature)
    if refusal:
        raise StepError(refusal)
    _in_step.traced.append(True)
    try:
        output, finals = _call_wrapped(
            _fused, lambda: _body(cell, leaves, signature, reverse, writes)
        )
    finally:
        _in_step.traced.pop()
    outputs: list[Tensor] = []
    return trees.flatten(output, outputs), outputs, list(finals)


def _body(
    cell: torch.nn.Module, leaves: Leaves, signature: Signature, reverse: bool, writes: Any
) -> Any:
    if not torch.compiler.is_dynamo_compiling():  # after a graph break
        form, outputs, finals = running.run(cell, leaves, reverse)
        return trees.unflatten(form, iter(outputs)), finals
    given = iter(_begin(signature.inputs, signature.states, signature.device))
    x, state = trees.unflatten(leaves.input_form, given), trees.unflatten(leaves.state_form, given)
    if signature.autocast and not any([each.dtype in HALF_TYPES for each in cell.parameters()]):
        with torch.autocast(signature.device.type, enabled=False):  # as in a recording
            result = _called(cell, x, state, writes)
    else:
        result = _called(cell, x, state, writes)
    output, new = results.split(result, leaves.state_form)
    outputs = []
    form = trees.flatten(output, outputs)
    outputs, finals = _finish(
        (outputs, new),
        (leaves.inputs, leaves.states, leaves.restarts, leaves.layout, leaves.leading),
        reverse,
        signature.autocast,
    )
    return trees.unflatten(form, iter(outputs)), finals


def _called(cell: torch.nn.Module, x: Any, state: Any, writes: Any) -> Any:
    return _with_side_effects(_restoring, cell, x, state, writes) if writes else cell(x, state)


def _restoring(cell: torch.nn.Module, x: Any, state: Any, writes: Any) -> Any:
    places = [(cell.get_submodule(path), name) for path, name in writes]
    before = [[getattr(owner, name)] if hasattr(owner, name) else [] for owner, name in places]
    result = cell(x, state)
    for (owner, name), value in zip(places, before, strict=True):
        if value:
            setattr(owner, name, value[0])
        else:
            delattr(owner, name)
    return result


@torch.compiler.allow_in_graph
def _begin(inputs: Any, states: Any, device: torch.device) -> list[Tensor]:
    """A frame of each input, and the states. Like `_finish`, it only ever runs on fake tensors."""
    leaves = [
        torch.empty(_BATCH, *shape, dtype=dtype, device=device)
        for shape, dtype, _ in (*inputs, *states)
    ]
    return [each.requires_grad_(each.is_floating_point()).clone() for each in leaves]


@torch.compiler.allow_in_graph
def _finish(step: Any, leaves: Any, reverse: bool, autocast: bool) -> Any:
    inputs, states, *_, leading = leaves

    def result(like: Tensor, *shape: int) -> Tensor:
        made = like.new_empty(shape, dtype=widened(like.dtype) if autocast else like.dtype)
        return made.requires_grad_(like.requires_grad).clone()

    outputs = [result(each, *inputs[0].shape[:leading], *each.shape[1:]) for each in step[0]]
    return outputs, [result(new, *old.shape) for new, old in zip(step[1], states, strict=True)]


def _fused(body: Any) -> Callable[..., Any]:
    if not isinstance(body, fx.GraphModule):
        return body
    if body not in _cells:
        _cells[body] = _TracedCell(body)
    cell, nodes = _cells[body], body.graph.nodes
    placeholders = body.graph.find_nodes(op="placeholder")
    (finish,) = (node for node in nodes if node.target is _finish)

    def run(*operands: Any) -> Any:
        values = dict(zip(placeholders, operands, strict=True))

        def value(node: fx.Node) -> Any:
            if node not in values and node > finish and callable(node.target):  # picks a result
                values[node] = node.target(*fx.map_arg(node.args, value))
            return values.get(node)  # dynamo may return the step's own values too, for no user

        (inputs, states, restarts, layout, leading), reverse = fx.map_arg(finish.args[1:3], value)
        forms = trees.flatten(list(inputs), []), trees.flatten(list(states), [])
        leaves = Leaves(*forms, [*inputs], [*states], [*restarts], dict(layout), leading)
        cell.now.operands = [_fixed(operands[place], placeholders[place]) for place in cell.places]
        try:
            # Without grad mode, dynamo has dropped any custom backward.
            values[finish] = running.run(cell, leaves, reverse, torch.is_grad_enabled())[1:]
        finally:
            del cell.now.operands
        return fx.map_arg(body.graph.output_node().args[0], value)

    return run


@dataclass(frozen=True)
class _Float:
    """In place of the tensor in which dynamo passes a float that may change."""

    value: Any

    def item(self) -> float:
        return self.value


def _fixed(operand: Any, node: fx.Node) -> Any:
    """A program holds its numbers, so the graph gets a guard on each."""
    if _compat.stands_for_float(node):
        return _Float(guard_scalar(operand.item()))
    is_symbolic = isinstance(operand, (torch.SymInt, torch.SymFloat, torch.SymBool))
    return guard_scalar(operand) if is_symbolic else operand


class _TracedCell(torch.nn.Module):
    def __init__(self, body: fx.GraphModule) -> None:
        super().__init__()
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        given = graph.placeholder("given")
        for node in body.graph.nodes:
            if node.target is _finish:
                graph.output(fx.map_arg(node.args[0], copies.__getitem__))
                break
            is_begin = node.target is _begin
            copies[node] = given if is_begin else graph.node_copy(node, copies.__getitem__)
        operands = [copies[node] for node in body.graph.find_nodes(op="placeholder")]
        self.places = [place for place, node in enumerate(operands) if node.users]
        for node in operands:
            if not node.users:  # such as T and B, which must stay symbolic
                graph.erase_node(node)
        self.now, step = threading.local(), fx.GraphModule(body, graph)
        by_batch: dict[int, fx.GraphModule] = {}
        self.at_batch = lambda n: by_batch.get(n) or by_batch.setdefault(n, _at_batch(step, n))

    def forward(self, inputs: list[Tensor], states: list[Tensor]) -> Any:
        outputs, new = self.at_batch(len(inputs[0]))([*inputs, *states], *self.now.operands)
        return list(outputs), list(new)


def _at_batch(module: fx.GraphModule, batch: int) -> fx.GraphModule:
    def resized(value: Any) -> Any:
        return value // _BATCH * batch if type(value) is int and value % _BATCH == 0 else value

    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), resized)  # type: ignore[assignment, misc]
        if node.target is _FUNCTION_APPLY:
            node.target = _apply_function
    copy = fx.GraphModule(module, graph)
    for name, child in list(copy.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(copy, name, _at_batch(child, batch))
    return copy


def _apply_function(*args: Any, **kwargs: Any) -> Any:
    """An autograd.Function, as one call of the step."""
    if _in_step.in_step():
        return handle_torch_function(_apply_function, (), *args, **kwargs)
    return _FUNCTION_APPLY(*args, **kwargs)


_cells: "weakref.WeakKeyDictionary[fx.GraphModule, _TracedCell]" = weakref.WeakKeyDictionary()
