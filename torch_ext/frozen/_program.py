"""A frozen cell's step program, with its products' matrices packed and its statics computed."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext.frozen._base import FrozenLayer
from torch_ext.frozen._copy import independent_copy
from torch_ext.frozen._layer import packed
from torch_ext.frozen._packing import DTYPES
from torch_ext.frozen._watch import Watch
from torch_ext.program import graph, reference, tracing
from torch_ext.program.graph import Node, Use
from torch_ext.program.recording import Signature

_PORTS = ("input", "state", "constant", *graph.SINKS)


class PackedProgram:
    """It is the layer's step for as long as `watch` holds."""

    def __init__(self, layer: Any, signature: Signature) -> None:
        layer._check_unwritten()
        with (
            _compat.outside_tracing(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            step, statics = tracing.current_step(thawed(layer.cell), signature)
            if step.dtype != torch.float32:
                raise RuntimeError(f"a frozen cell must work in float32, got {step.dtype} values")
            statics = step.operands(statics)
            nodes = graph.read.__wrapped__(step.program).nodes  # the cache's are shared
            ports = [node for node in nodes if node.op in _PORTS]
            matrices = _take_matrices(graph.in_order(ports), statics, layer.frozen_dtype)
            nodes = graph.in_order(ports)
            self.matrices = [matrices[node] for node in nodes if node in matrices]
            kept = [node for node in nodes if node.op == "static"]
            self.statics = [statics[node.slot].flatten().clone() for node in kept]
        for slot, node in enumerate(kept):
            node.slot = slot
        text = graph.Template(nodes, False).text(())
        self.step = dataclasses.replace(step, program=text, orders=[], script=None)
        self.code, self.signature = DTYPES[layer.frozen_dtype], signature
        self.watch = Watch(layer)


def thawed(cell: torch.nn.Module) -> torch.nn.Module:
    """An ordinary copy, with the weights as they were rounded, whose step can be recorded."""
    for module in cell.modules():
        if isinstance(module, FrozenLayer):
            module._check_unwritten()
    copy = independent_copy(cell)
    for module in copy.modules():
        if isinstance(module, FrozenLayer):
            module._thaw()
    return copy


def _take_matrices(
    nodes: list[Node], statics: list[Tensor], dtype: torch.dtype
) -> dict[Node, Tensor]:
    """Packs each product's matrix and leaves zeros in its place."""
    products = [node for node in nodes if node.op == "product"]
    needed = graph.in_order([node.operands[1].node for node in products])
    like = torch.empty(1, 0, dtype=torch.float32, device="cpu")
    values: dict[Node, Tensor] = {}
    ports = {"input": [like], "static": [each.reshape(1, -1) for each in statics]}
    reference.evaluate(needed, values, ports)
    zeros = Use(Node("numbers", (1, 1, 1), numbers=(0.0,), serial=-1), 0, (0, 0, 0))
    distinct: dict[Any, Any] = {}
    matrices = {}
    for node in products:
        x, use, addend = node.operands
        shape, strides = node.loops[:0:-1], use.strides[:0:-1]
        if (key := (use, shape)) not in distinct:
            flat = values[use.node].flatten().contiguous()[use.offset :]
            name = "a matrix of the cell's"
            distinct[key] = packed({name: flat.as_strided(shape, strides)}, dtype)[name]
        matrices[node], node.operands = distinct[key].words, (x, zeros, addend)
    return matrices
