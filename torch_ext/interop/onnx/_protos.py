"""Walks ONNX's messages, and moves tensors between them and PyTorch."""

from collections.abc import Iterator
from typing import Any

import numpy
import torch
from onnx import helper
from torch import Tensor

FIRST_BYTE = b"\x08"  # The format has no signature, but its first field is ir_version.
STANDARD_DOMAINS = ("", "ai.onnx")
# The operators that only rearrange elements: those of their first input, or of all for Concat.
MOVERS = (
    *("Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
)
NUMBER_TYPES = {
    **dict.fromkeys(("value_float", "value_floats"), "float32"),
    **dict.fromkeys(("value_int", "value_ints"), "int64"),
}


def text(name: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def kind(node: Any) -> str:
    """The operator's name, after its domain unless that is the standard one."""
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def label_of(node: Any) -> str:
    return f"{kind(node)} node {node.name or next(filter(None, node.output), '')!r}"


def attributes_of(node: Any) -> dict[str, Any]:
    values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    return {name: text(x) if isinstance(x, bytes) else x for name, x in values.items()}


def subgraphs(node: Any) -> dict[str, Any]:
    return {each.name: each.g for each in node.attribute if each.HasField("g")}


def nodes_in(graph: Any) -> Iterator[Any]:
    """In graph order, with those of its subgraphs."""
    for node in graph.node:
        yield node
        for subgraph in subgraphs(node).values():
            yield from nodes_in(subgraph)


def tensors_in(model: Any) -> Iterator[Any]:
    """Every stored tensor, in an order that depends only on the model's structure."""
    yield from model.graph.initializer
    for owner in (model.graph, *model.functions):
        defaults = getattr(owner, "attribute_proto", ())
        for attribute in (*defaults, *(a for node in nodes_in(owner) for a in node.attribute)):
            if attribute.HasField("t"):
                yield attribute.t
            yield from (*attribute.tensors, *attribute.g.initializer)


def numbers_in(model: Any) -> Iterator[Any]:
    """The attributes with which Constant nodes spell out numbers, in an order like `tensors_in`."""
    for owner in (model.graph, *model.functions):
        for node in nodes_in(owner):
            if kind(node) == "Constant":
                yield from (each for each in node.attribute if each.name in NUMBER_TYPES)


def to_torch(array: Any) -> Tensor:
    """Shares the array's memory, which may be the file's: clone what is kept or changed."""
    if array.dtype.name == "bfloat16":  # which torch does not take from NumPy
        return to_torch(array.view("int16")).view(torch.bfloat16)
    if array.dtype.kind not in "biuf" or array.dtype.isbuiltin != 1:
        raise ValueError(f"a tensor must have a type that PyTorch computes with, got {array.dtype}")
    return torch.from_numpy(numpy.require(array, requirements=("C", "A", "W")))
