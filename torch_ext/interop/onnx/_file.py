"""Opens an ONNX file as one graph without functions, and says what gives and reads each value."""

import hashlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import]

from torch_ext.interop._files import Allowance
from torch_ext.interop.onnx._external import embed, extent
from torch_ext.interop.onnx._inlining import inlined
from torch_ext.interop.onnx._protos import STANDARD_DOMAINS, kind, nodes_in, subgraphs, tensors_in

_FIRST_BYTE = b"\x08"  # The format has no signature, but its first field is ir_version.


def parse(data: bytes) -> Any:
    if not data.startswith(_FIRST_BYTE):
        raise ValueError(f"not an ONNX model: the file starts with {data[:8]!r}")
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise ValueError(f"the file is truncated, damaged or not ONNX ({error})") from error
    if not (model.HasField("graph") and model.opset_import):
        raise ValueError("the ONNX file is truncated: it lacks its graph or its opset")
    return model


def number_of(tensor: Any) -> int:
    """A tensor's place in `tensors_in` of the file as it is stored."""
    return int(tensor.doc_string)


class File:
    def __init__(self, data: bytes, folder: Path) -> None:
        model = parse(data)
        self.opset = _opset(model)
        self.extents = []
        for number, tensor in enumerate(tensors_in(model)):
            tensor.doc_string = str(number)  # which survives inlining
            self.extents.append(extent(tensor, folder))
        self.data_files = {each.path for each in self.extents if each}
        self.allowance = Allowance(len(data) + sum(p.stat().st_size for p in self.data_files))
        for tensor, place in zip(tensors_in(model), self.extents, strict=True):
            if place:
                self.allowance.spend(place.length, f"the external data of {tensor.name!r}")
                embed(tensor, place.read())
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

    def fingerprint(self) -> str:
        """Of the graph without its tensors' values."""
        nodes = [(kind(node), *node.input, *node.output) for node in self.nodes]
        tensors = [(name, *tensor.dims) for name, tensor in self.tensors.items()]
        return hashlib.sha256(repr((nodes, tensors)).encode()).hexdigest()


def _opset(model: Any) -> int:
    for owner in (model, *model.functions):
        for entry in owner.opset_import:
            if entry.domain in STANDARD_DOMAINS:
                return entry.version
    return onnx.defs.onnx_opset_version()
