"""Opens an ONNX file as one graph without functions, and says what gives and reads each value."""

import hashlib
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import]
from onnx import TensorProto, helper, numpy_helper

from torch_ext.interop._files import Allowance
from torch_ext.interop.onnx._external import extent
from torch_ext.interop.onnx._inlining import inlined
from torch_ext.interop.onnx._protos import (
    FIRST_BYTE,
    STANDARD_DOMAINS,
    kind,
    nodes_in,
    numbers_in,
    subgraphs,
    tensors_in,
)

MAX_BYTES = 2**31 - 1  # of any protobuf message
VALUE_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")
SMALL = 1024  # A tensor with more elements is held apart from the graph.


def _parse(path: Path) -> Any:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(
            f"an ONNX file must be under 2 GiB, got {size:,} bytes: save the model with external "
            "data"
        )
    data = path.read_bytes()
    if not data.startswith(FIRST_BYTE):
        raise ValueError(f"not an ONNX model: the file starts with {data[:8]!r}")
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise ValueError(f"the file is truncated, damaged or not ONNX ({error})") from error
    if not (model.HasField("graph") and model.opset_import):
        raise ValueError("the ONNX file is truncated: it lacks its graph or its opset")
    return model


def _split(model: Any) -> tuple[bytes, dict[int, bytearray], dict[int, bytes]]:
    """Protobuf copies a message's bytes at each use, and frees none until the whole model goes."""
    raw, typed = {}, {}
    for number, tensor in enumerate(tensors_in(model)):
        if math.prod(tensor.dims) > SMALL and tensor.data_location != TensorProto.EXTERNAL:
            if tensor.HasField("raw_data"):
                raw[number] = bytearray(tensor.raw_data)  # PyTorch wraps only writable memory.
            else:
                typed[number] = tensor.SerializeToString()
            for field in VALUE_FIELDS:
                tensor.ClearField(field)
    return model.SerializeToString(), raw, typed


def number_of(holder: Any) -> int:
    """A tensor's place in `tensors_in` of the file as it is stored, or one after those.

    The later places are those of `numbers_in`.
    """
    return int(holder.doc_string)


class File:
    """A model, opened for reading.

    Attributes:
        outline: the stored model, without the values of its large tensors.
        raw, typed: those by their numbers, as `raw_data` or else as whole serialised tensors.
        extents: where each tensor's external data lies, if it has any.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.outline, self.raw, self.typed = _split(_parse(path))
        model = onnx.load_model_from_string(self.outline)
        self.opset = _opset(model)
        self.extents = [extent(tensor, path.parent) for tensor in tensors_in(model)]
        self.data_files = {each.path for each in self.extents if each}
        self.allowance = Allowance(sum(each.stat().st_size for each in (path, *self.data_files)))
        for number, holder in enumerate([*tensors_in(model), *numbers_in(model)]):
            holder.doc_string = str(number)  # which survives inlining
        for tensor, place in zip(tensors_in(model), self.extents, strict=True):
            if place:
                self.allowance.spend(place.length, f"the external data of {tensor.name!r}")
                tensor.ClearField("data_location")
                if math.prod(tensor.dims) <= SMALL:
                    tensor.raw_data = bytes(place.read())
        self.graph = inlined(model, self.allowance)
        self.nodes = list(nodes_in(self.graph))

        graphs = [self.graph, *(each for node in self.nodes for each in subgraphs(node).values())]
        self.outputs = {value.name for graph in graphs for value in graph.output}
        self.tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self.writers: dict[str, Any] = {}
        self.readers: dict[str, list[tuple[Any, int]]] = defaultdict(list)
        for node in self.nodes:
            if kind(node) == "Constant" and node.attribute[0].HasField("t"):
                self.tensors[node.output[0]] = node.attribute[0].t
                continue
            self.writers |= dict.fromkeys(filter(None, node.output), node)
            for position, name in enumerate(node.input):
                self.readers[name].append((node, position))
        # Each call of a function has a copy of its constants. The first stands for them all.
        firsts = {number_of(tensor): name for name, tensor in reversed(self.tensors.items())}
        self.originals = {name: firsts[number_of(tensor)] for name, tensor in self.tensors.items()}
        self.copies: dict[str, list[str]] = defaultdict(list)
        for name, original in self.originals.items():
            self.copies[original].append(name)

    def array(self, name: str) -> Any:
        """A stored tensor's values, which must not be written to."""
        tensor = self.tensors[name]
        number = number_of(tensor)
        if number in self.typed:
            return numpy_helper.to_array(TensorProto.FromString(self.typed[number]))
        if math.prod(tensor.dims) <= SMALL:
            return numpy_helper.to_array(tensor)
        data = place.read() if (place := self.extents[number]) else self.raw[number]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if dtype.isbuiltin == 1:
            return numpy.frombuffer(data, dtype).reshape(tensor.dims)
        whole = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data))
        return numpy_helper.to_array(whole)  # which unpacks types of less than a byte

    def fingerprint(self) -> str:
        """Of the graph's connections and its tensors' shapes."""
        nodes = [(kind(node), *node.input, *node.output) for node in self.nodes]
        tensors = [(name, *tensor.dims) for name, tensor in self.tensors.items()]
        return hashlib.sha256(repr((nodes, tensors)).encode()).hexdigest()

    def settings_digest(self) -> str:
        """Of all else that decides what the graph computes, but for its constants' values."""
        attributes = [
            sorted(_setting(each) for each in node.attribute if kind(node) != "Constant")
            for node in self.nodes
        ]
        graphs = [self.graph, *(each for node in self.nodes for each in subgraphs(node).values())]
        ends = [[value.name for value in (*graph.input, *graph.output)] for graph in graphs]
        types = [tensor.data_type for tensor in self.tensors.values()]
        return hashlib.sha256(repr((self.opset, attributes, ends, types)).encode()).hexdigest()


def _setting(attribute: Any) -> tuple[str, str]:
    value: Any = None if attribute.HasField("g") else helper.get_attribute_value(attribute)
    if attribute.HasField("t"):
        value = value.data_type, numpy_helper.to_array(value).tolist()
    return attribute.name, repr(value)


def _opset(model: Any) -> int:
    for owner in (model, *model.functions):
        for entry in owner.opset_import:
            if entry.domain in STANDARD_DOMAINS:
                return entry.version
    return onnx.defs.onnx_opset_version()
