"""Puts a step's backward on its tape, by running torch's own."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from torch_ext import _compat
from torch_ext.program.refusals import Refusal
from torch_ext.program.results import Results
from torch_ext.program.tape import Tape, tensors_in

ONCE_FOR_ALL_STEPS = "Compute the weight once, before calling the layer"


def record_backward(
    tape: Tape, results: Results, leaves: list[Tensor], wanted: list[bool], read: dict[int, Tensor]
) -> bool:
    """`leaves` are the inputs and the state. Returns whether an autograd.Function takes part."""
    ends = (*results.outputs, *results.new_states)
    nodes = _nodes_behind(each.grad_fn for each in ends)
    functions = [node for node in nodes if isinstance(node, BackwardCFunction)]
    direct = _statics_given_to(functions, nodes, tape, read)
    if not (any(wanted) or direct or any(each.requires_grad for each in tape.stand_ins.values())):
        return False
    tape.backward = True
    tape.add("backward", ())
    roots, seeds = [], []
    for name, own in (("d_output", results.outputs), ("d_next", results.new_states)):
        for slot, end in enumerate(own):
            if end.is_floating_point():
                seed = tape.add_source(name, slot, end.shape, end.dtype)
                if end.requires_grad:
                    roots.append(end)
                    seeds.append(seed)

    first_state = len(leaves) - len(results.carried) - len(results.constants)
    sinks = [("d_input", slot, leaves[slot]) for slot in range(first_state)]
    for name, places in (("d_state", results.carried), ("d_constant", results.constants)):
        for slot, place in enumerate(places):
            if name == "d_state" or wanted[first_state + place]:
                sinks.append((name, slot, leaves[first_state + place]))
    sinks += [
        ("d_static", slot, tape.stand_ins[id(each)]) for slot, each in enumerate(tape.statics)
    ]
    sinks = [sink for sink in sinks if sink[2].requires_grad]
    sources = [leaf for _, _, leaf in sinks] + direct
    gradients: Any = [None] * len(sources)
    if roots:
        gradients = torch.autograd.grad(roots, sources, seeds, allow_unused=True)
    further = {
        id(tape.stand_in(s)): g for s, g in zip(direct, gradients[len(sinks) :], strict=True)
    }

    tape.source = None
    for (name, slot, leaf), gradient in zip(sinks, gradients, strict=False):
        if (more := further.get(id(leaf))) is not None:
            gradient = more if gradient is None else gradient + more
        if gradient is not None or name == "d_state":
            tape.add_sink(name, slot, torch.zeros_like(leaf) if gradient is None else gradient)
    return bool(functions)


def _nodes_behind(roots: Iterable[Any]) -> dict[Any, None]:
    found: dict[Any, None] = {}
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


def _statics_given_to(
    functions: list[Any], nodes: dict[Any, None], tape: Tape, read: dict[int, Tensor]
) -> list[Tensor]:
    """A Function takes statics as they are, so their gradients do not reach the stand-ins."""
    leaves = [node for node in nodes if hasattr(node, "variable")]
    foreign = {node for node in leaves if tape.index_of(node.variable) is None}
    direct: dict[int, Tensor] = {}

    def is_static(node: Any) -> bool:
        return foreign.issuperset(_nodes_behind([node]).keys() & leaves)

    for function in functions if foreign else ():
        for node, number in () if is_static(function) else function.next_functions:
            if node is None or not is_static(node):
                continue
            tape.foreign_nodes.update(_nodes_behind([node]))
            with tape.paused():
                known = [*read.values(), *function.saved_tensors, getattr(node, "variable", None)]
                static = next((each for each in known if _is_at(each, node, number)), None)
            if static is None:
                raise Refusal(
                    "gives an autograd.Function a weight that it neither uses nor saves",
                    "Save the weight with ctx.save_for_backward",
                )
            tape.stand_in(static)
            direct[id(static)] = static
    return list(direct.values())


def _is_at(tensor: Tensor | None, node: Any, number: int) -> bool:
    return (
        tensor is not None
        and tensor.requires_grad
        and get_gradient_edge(tensor)[:2] == (node, number)
    )


def check_linear(statics: list[Tensor], first_node: int) -> None:
    """A computed weight's backward gets the sum of all steps' gradients, where the loop gives it
    each step's. Only a linear one cannot tell, so the Functions from `first_node` on are tried."""
    generator = torch.Generator().manual_seed(0)
    for node in _nodes_behind(each.grad_fn for each in statics):
        if not isinstance(node, BackwardCFunction) or _compat.node_number(node) < first_node:
            continue
        likes = _compat.gradient_metadata(node)
        small = [
            torch.randn(each.shape, generator=generator, device="cpu").to(each.device, each.dtype)
            / 64
            for each in likes
        ]
        with torch.no_grad():
            large = [each * -1024 for each in small]  # a power of two scales without rounding
            pairs = zip(*(tensors_in(node.apply(*each)) for each in (small, large)), strict=True)
            if not all(torch.allclose(a, b / -1024, 1e-2, 1e-6, True) for a, b in pairs):
                raise Refusal(
                    f"computes a weight with {type(node).__name__.removesuffix('Backward')}, whose "
                    "backward is not linear in its gradient",
                    ONCE_FOR_ALL_STEPS,
                )
