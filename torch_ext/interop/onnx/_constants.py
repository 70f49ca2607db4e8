"""Evaluates the values of an ONNX file that are known before it runs."""

import math
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from functools import cached_property
from typing import Any

import numpy
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from torch_ext.interop.onnx._file import SMALL, File
from torch_ext.interop.onnx._flow import Flow, ancestry, downstream
from torch_ext.interop.onnx._protos import MOVERS, kind, to_torch

_DEQUANTIZE_OPSET = 19  # The evaluator has no older DequantizeLinear.
_BOUNDED_BY_INPUT = ("Compress", "NonZero", "Unique")
_LARGEST_SETTING = 64  # Inputs that decide a result's shape have no more elements.
_PRODUCTS_PER_ELEMENT = 64  # This many of a matrix product's terms cost as much as an element.

# Only operators whose work is known are evaluated. For these it is the size of the result.
_BY_RESULT = (
    *MOVERS,
    *("Abs", "Add", "And", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
    *("Cast", "CastLike", "Ceil", "Clip", "Constant", "ConstantOfShape", "Cos", "CumSum"),
    *("DequantizeLinear", "Div", "Equal", "Exp", "EyeLike", "Floor", "Greater", "GreaterOrEqual"),
    *("Identity", "IsInf", "IsNaN", "Less", "LessOrEqual", "Log", "LogSoftmax", "LpNormalization"),
    *("Mod", "Mul", "Neg", "Not", "Or", "Pad", "Pow", "QuantizeLinear", "Range", "Reciprocal"),
    *("Relu", "Round", "Shape", "Sigmoid", "Sign", "Sin", "Size", "Softmax", "Softplus", "Sqrt"),
    *("Sub", "Tanh", "Trilu", "Where", "Xor"),
)
_BY_INPUT = (
    *_BOUNDED_BY_INPUT,
    *(f"Reduce{each}" for each in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")),
)
_VARIADIC, _PRODUCTS = ("Max", "Mean", "Min", "Sum"), ("Gemm", "MatMul")
_EVALUATED = frozenset((*_BY_RESULT, *_BY_INPUT, *_VARIADIC, *_PRODUCTS))

Shape = tuple[int, ...]


class Constants:
    def __init__(self, file: File) -> None:
        self.file, self.flow = file, Flow(file)
        self._arrays: dict[str, Any] = {"": None}
        self._by_live_shape: dict[Shape, dict[str, Any]] = {}

    def tensor(self, name: str, live_shape: Shape | None = None) -> Tensor | None:
        array = self.array(name, live_shape)
        return None if array is None else to_torch(array)

    def can_evaluate(self, name: str) -> bool:
        return name not in self.flow.varying and name not in self._unevaluated

    def array(self, name: str, live_shape: Shape | None = None) -> Any:
        """None for a value that is only known when the model runs. It must not be written to.

        With `live_shape`, every value that depends on the model's inputs is taken to have it.
        """
        if name in (self.flow.live if live_shape else self.flow.varying):
            return None
        kept = self._by_live_shape.setdefault(live_shape, {}) if live_shape else self._arrays
        large: dict[str, Any] = {}
        arrays: MutableMapping[str, Any] = ChainMap(large, kept, self._arrays)
        try:
            for value in ancestry(name, self._known_inputs, arrays):
                if value in self.file.tensors:
                    self._arrays[value] = self._read(value)
                elif value not in arrays:
                    node = self.file.writers[value]
                    inputs = [self._input(x, arrays, live_shape) for x in node.input]
                    for output, array in self.evaluate(node, inputs).items():
                        (kept if array.size <= SMALL else large)[output] = array
        except Exception as error:  # The evaluator raises whatever NumPy does, and more.
            raise ValueError(f"the constant {name!r} cannot be evaluated ({error})") from error
        return arrays[name]

    def evaluate(self, node: Any, inputs: Sequence[Any]) -> dict[str, Any]:
        if kind(node) not in _EVALUATED:
            raise ValueError(f"{kind(node)} runs only in a whole model, from load_onnx")
        opset = self.file.opset
        opset = max(opset, _DEQUANTIZE_OPSET) if kind(node) == "DequantizeLinear" else opset
        feeds = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
        self._spend(node, feeds, opset)
        names = list(filter(None, node.output))
        ends = ([helper.make_empty_tensor_value_info(n) for n in x] for x in (feeds, names))
        graph = helper.make_graph([node], "constant", *ends)
        results = ReferenceEvaluator(graph, opsets={node.domain: opset}).run(None, feeds)
        return dict(zip(names, map(numpy.asarray, results), strict=True))

    @cached_property
    def _unevaluated(self) -> set[str]:
        writers = self.file.writers.items()
        return downstream(self.file, (x for x, node in writers if kind(node) not in _EVALUATED))

    def _known_inputs(self, name: str) -> list[str]:
        node = self.file.writers.get(name)
        return [x for x in node.input if x not in self.flow.live] if node else []

    def _input(self, name: str, arrays: Mapping[str, Any], shape: Shape | None) -> Any:
        """Of a live value, a node reads only the shape or the type."""
        return numpy.zeros(shape, "float32") if name in self.flow.live else arrays[name]

    def _read(self, name: str) -> Any:
        dims = self.file.tensors[name].dims
        if min(dims, default=0) < 0:
            raise ValueError(f"its shape must have no negative size, got {list(dims)}")
        self.file.allowance.spend(math.prod(dims), "it")
        return self.file.array(name)

    def _spend(self, node: Any, feeds: dict[str, Any], opset: int) -> None:
        """Finds a node's work and the size of its results before they are made."""
        name, spend = kind(node), self.file.allowance.spend
        if name == "Pad" and len(node.input) > 1:  # The evaluator may pad first and crop later.
            feeds = feeds | {node.input[1]: abs(feeds[node.input[1]])}
        if name in _BY_INPUT:
            spend(sum(x.size for x in feeds.values()), f"the input of {name}")
        if name in _BOUNDED_BY_INPUT:
            return
        count = sum(_result_sizes(node, feeds, opset))
        spend(count * (len(node.input) if name in _VARIADIC else 1), f"the result of {name}")
        if name in _PRODUCTS:
            is_transposed = any(each.name == "transA" and each.i for each in node.attribute)
            depth = feeds[node.input[0]].shape[0 if is_transposed else -1]
            spend(count * depth // _PRODUCTS_PER_ELEMENT, f"the terms of {name}")


def _result_sizes(node: Any, feeds: Mapping[str, Any], opset: int) -> list[int]:
    """An empty dim counts as 1, since the others may be made before it."""
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    }
    small = {n: numpy_helper.from_array(x) for n, x in feeds.items() if x.size <= _LARGEST_SETTING}
    schema = onnx.defs.get_schema(kind(node), opset)
    imports = [helper.make_opsetid(node.domain, opset)]
    results = shape_inference.infer_node_outputs(schema, node, types, small, None, imports)
    sizes = []
    for name in filter(None, node.output):
        result = results.get(name, onnx.TypeProto()).tensor_type
        if not (
            result.HasField("shape") and all(d.HasField("dim_value") for d in result.shape.dim)
        ):
            raise ValueError(f"the size of the result of {kind(node)} cannot be foreseen")
        sizes.append(math.prod(abs(dim.dim_value) or 1 for dim in result.shape.dim))
    return sizes
