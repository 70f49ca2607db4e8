"""Traces a value back, through nodes that only move elements, to the tensors that store it."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy
from onnx import TensorProto

from torch_ext.interop.onnx._constants import Shape
from torch_ext.interop.onnx._file import File
from torch_ext.interop.onnx._flow import ancestry
from torch_ext.interop.onnx._protos import MOVERS, attributes_of, kind
from torch_ext.interop.onnx._stored import Stored

_KEEPERS = ("Identity", "Cast", "CastLike", "DequantizeLinear")
_IN_ORDER = (*_KEEPERS, "Flatten", "Reshape", "Squeeze", "Unsqueeze")
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


class Origin(NamedTuple):
    shapes: dict[str, Shape]  # of the tensors
    # Of each of the value's elements in those tensors, flattened and joined. It is a slice if the
    # value is all of one tensor, in order.
    positions: Any

    def has_repeats(self) -> bool:
        if isinstance(self.positions, slice):
            return False
        is_read = numpy.zeros(sum(map(math.prod, self.shapes.values())), bool)
        is_read[self.positions] = True
        return numpy.count_nonzero(is_read) < self.positions.size


def data_inputs(node: Any) -> list[str]:
    """The inputs whose elements it passes on. There are none if it computes."""
    if kind(node) not in (*_KEEPERS, *MOVERS):
        return []
    return list(node.input if kind(node) == "Concat" else node.input[:1])


def upstream(file: File, values: Iterable[str]) -> list[str]:
    """The values, and those whose elements they hold."""
    found = dict.fromkeys(filter(None, values))
    pending = list(found)
    while pending:
        node = file.writers.get(pending.pop())
        new = [name for name in (data_inputs(node) if node else ()) if name not in found]
        found |= dict.fromkeys(new)
        pending += new
    return list(found)


def origin(stored: Stored, value: str, live_shape: Shape | None = None) -> Origin:
    """For a value that is constant, or is so for a `live_shape`."""
    file, constants = stored.file, stored.constants
    order = ancestry(value, lambda x: data_inputs(file.writers[x]) if x in file.writers else ())
    nodes = [file.writers[name] for name in order if name in file.writers]
    for node in nodes:
        if not _can_be_undone(stored, node):
            raise ValueError(f"{value!r} is computed by {kind(node)}, which cannot be undone")
    leaves = {name: file.originals[name] for name in order if name not in file.writers}
    if not all(x in stored.quantised or file.tensors[x].data_type in _FLOATS for x in leaves):
        raise ValueError(f"{value!r} is cast from integers, which cannot be undone")
    shapes = {name: constants.array(name).shape for name in leaves.values()}
    if all(kind(node) in _IN_ORDER for node in nodes):
        return Origin(shapes, slice(None))

    sizes = [math.prod(shape) for shape in shapes.values()]
    numbers = numpy.arange(sum(sizes), dtype="int32" if sum(sizes) < 2**31 else "int64")
    parts = dict(
        zip(shapes, numpy.split(numbers, numpy.cumsum(sizes[:-1], dtype=int)), strict=True)
    )
    positions = {name: parts[own].reshape(shapes[own]) for name, own in leaves.items()}
    for node in nodes:
        moved = [positions[each] for each in data_inputs(node)]
        if kind(node) in _KEEPERS:
            positions[node.output[0]] = moved[0]
        else:
            settings = [constants.array(each, live_shape) for each in node.input[len(moved) :]]
            positions.update(constants.evaluate(node, [*moved, *settings]))
    return Origin(shapes, positions[value].reshape(-1))


def _can_be_undone(stored: Stored, node: Any) -> bool:
    if kind(node) == "DequantizeLinear":
        own = stored.quantised.get(node.input[0])
        return own is not None and [own.scale, own.zero] == [*node.input, ""][1:3]
    return bool(data_inputs(node)) and attributes_of(node).get("to", _FLOATS[0]) in _FLOATS


def are_private(file: File, weights: list[tuple[Any, int]], ignored: tuple[str, ...] = ()) -> bool:
    """Whether the tensors behind these inputs, each a node and a position, serve nothing else.

    Readers of the `ignored` kinds do not count.
    """
    values = set(upstream(file, (node.input[position] for node, position in weights)))
    own = {(tuple(node.output), position) for node, position in weights}
    originals = {file.originals[name] for name in values if name in file.tensors}
    values.update(*(file.copies[original] for original in originals))

    def stays_inside(node: Any, position: int) -> bool:
        passes_on = position < len(data_inputs(node)) and values.issuperset(node.output)
        return passes_on or kind(node) in ignored or (tuple(node.output), position) in own

    return not values & file.outputs and all(
        stays_inside(*reader) for value in values for reader in file.readers[value]
    )
