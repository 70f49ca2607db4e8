"""Evaluates the values of an ONNX file that are known before it runs."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from torch_ext.interop.onnx._file import File
from torch_ext.interop.onnx._protos import kind, subgraphs, to_torch

_DEQUANTIZE_OPSET = 19  # The evaluator has no older DequantizeLinear.
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_BOUNDED_BY_INPUT = ("Compress", "NonZero", "Unique")
_LARGEST_SETTING = 64  # Inputs that decide a result's shape have no more elements.


class Constants:
    def __init__(self, file: File) -> None:
        self.file = file
        self._arrays: dict[str, Any] = {"": None}

    def tensor(self, name: str, live_size: int | None = None) -> Tensor | None:
        array = self.array(name, live_size)
        return None if array is None else to_torch(array)

    def array(self, name: str, live_size: int | None = None) -> Any:
        """None for a value that is only known when the model runs.

        With `live_size`, the shape of such a value counts as known: three dims of that size.
        """
        order = self._ancestry(name, live_size)
        if order is None:
            return None
        arrays = dict(self._arrays) if live_size else self._arrays
        try:
            for value in order:
                if value in self.file.tensors and value not in arrays:
                    arrays[value] = self._read(self.file.tensors[value])
                elif value not in arrays:
                    node = self.file.writers[value]
                    if live_size and self._is_live_shape(node):
                        inputs = [numpy.zeros([live_size] * 3, "float32")]
                    else:
                        inputs = [arrays[each] for each in node.input]
                    arrays |= self.evaluate(node, inputs)
        except Exception as error:  # The evaluator raises whatever NumPy does, and more.
            raise ValueError(f"the constant {name!r} cannot be evaluated ({error})") from error
        return arrays[name]

    def evaluate(self, node: Any, inputs: Sequence[Any]) -> dict[str, Any]:
        opset = self.file.opset
        opset = max(opset, _DEQUANTIZE_OPSET) if kind(node) == "DequantizeLinear" else opset
        feeds = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
        self._spend(node, feeds, opset)
        names = list(filter(None, node.output))
        ends = ([helper.make_empty_tensor_value_info(n) for n in x] for x in (feeds, names))
        graph = helper.make_graph([node], "constant", *ends)
        results = ReferenceEvaluator(graph, opsets={node.domain: opset}).run(None, feeds)
        return dict(zip(names, map(numpy.asarray, results), strict=True))

    def _read(self, tensor: Any) -> Any:
        count = math.prod(tensor.dims)
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape must have no negative size, got {list(tensor.dims)}")
        self.file.allowance.spend(count, "it")
        return numpy_helper.to_array(tensor)

    def _spend(self, node: Any, feeds: dict[str, Any], opset: int) -> None:
        """Finds the size of a node's results before they are made."""
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        }
        small = {
            n: numpy_helper.from_array(x) for n, x in feeds.items() if x.size <= _LARGEST_SETTING
        }
        schema = onnx.defs.get_schema(kind(node), opset)
        imports = [helper.make_opsetid(node.domain, opset)]
        results = shape_inference.infer_node_outputs(schema, node, types, small, None, imports)
        for name in filter(None, node.output):
            result = results.get(name, onnx.TypeProto()).tensor_type
            if result.HasField("shape") and all(d.HasField("dim_value") for d in result.shape.dim):
                count = math.prod(abs(dim.dim_value) for dim in result.shape.dim)
                self.file.allowance.spend(count, f"the result of {kind(node)}")
            elif kind(node) not in _BOUNDED_BY_INPUT:
                raise ValueError(f"the size of the result of {kind(node)} cannot be foreseen")

    def _ancestry(self, name: str, live_size: int | None = None) -> list[str] | None:
        """The values behind one, each after its inputs."""
        # No recursion: an initial state may lie behind thousands of nodes.
        found: list[str] = []
        seen = {""}
        pending = [(name, False)]
        while pending:
            value, inputs_done = pending.pop()
            if inputs_done:
                found.append(value)
            elif value not in seen:
                seen.add(value)
                pending.append((value, True))
                if value in self.file.tensors or value in self._arrays:
                    continue
                node = self.file.writers.get(value)
                if node is None or _is_opaque(node):
                    return None
                if not (live_size and self._is_live_shape(node)):
                    pending += [(input, False) for input in node.input]
        return found

    def _is_live_shape(self, node: Any) -> bool:
        return kind(node) == "Shape" and node.input[0] in self._live

    @cached_property
    def _live(self) -> set[str]:
        """The values that depend on more than the shapes of the model's inputs."""
        file = self.file
        read = (name for name in file.readers if name and name not in file.tensors)
        pending = [x for x in read if x not in file.writers or _is_opaque(file.writers[x])]
        live = set(pending)
        while pending:
            for node, _ in file.readers[pending.pop()]:
                new = set() if kind(node) == "Shape" else set(node.output) - live - {""}
                live |= new
                pending += new
        return live


def _is_opaque(node: Any) -> bool:
    """Whether its inputs leave its results open."""
    return node.op_type.startswith(_RANDOM) or bool(subgraphs(node))
