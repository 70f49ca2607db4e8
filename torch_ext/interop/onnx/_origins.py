"""Traces a value back, through nodes that only move elements, to the tensors that store it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from torch_ext.interop.onnx._file import File
from torch_ext.interop.onnx._protos import MOVERS, kind
from torch_ext.interop.onnx._stored import Stored

_KEEPERS = ("Identity", "Cast", "CastLike", "DequantizeLinear")


class Origin(NamedTuple):
    tensors: list[str]
    positions: Tensor  # of each of the value's elements in those tensors, flattened and joined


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


def origin(stored: Stored, value: str) -> Origin:
    """For a value that is constant."""
    file, constants = stored.file, stored.constants
    tensors = [name for name in upstream(file, [value]) if name in file.tensors]
    positions, count = {}, 0
    for name in tensors:
        array = constants.array(name)
        positions[name] = numpy.arange(count, count + array.size).reshape(array.shape)
        count += array.size

    def trace(name: str) -> Any:
        if name not in positions:
            node = file.writers[name]
            moved = [trace(each) for each in data_inputs(node)]
            is_plain = kind(node) != "DequantizeLinear" or node.input[0] in stored.quantised
            if not (moved and is_plain):
                raise ValueError(f"{value!r} is computed by {kind(node)}, which cannot be undone")
            settings = [constants.array(each) for each in node.input[len(moved) :]]
            if kind(node) in _KEEPERS:
                positions[name] = moved[0]
            else:
                positions.update(constants.evaluate(node, [*moved, *settings]))
        return positions[name]

    result = torch.from_numpy(trace(value).copy())
    if not all(stored.read(name).is_floating_point() for name in tensors):
        raise ValueError(f"{value!r} is cast from integers, which cannot be undone")
    return Origin([file.originals[name] for name in tensors], result)


def are_private(file: File, weights: list[tuple[Any, int]]) -> bool:
    """Whether the tensors behind these inputs, each a node and a position, serve nothing else."""
    values = set(upstream(file, (node.input[position] for node, position in weights)))
    own = {(tuple(node.output), position) for node, position in weights}
    originals = {file.originals[name] for name in values if name in file.tensors}
    values |= {name for name, original in file.originals.items() if original in originals}

    def stays_inside(node: Any, position: int) -> bool:
        passes_on = position < len(data_inputs(node)) and values.issuperset(node.output)
        return passes_on or (tuple(node.output), position) in own

    return not values & file.outputs and all(
        stays_inside(*reader) for value in values for reader in file.readers[value]
    )
