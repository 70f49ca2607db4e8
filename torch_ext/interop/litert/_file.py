"""Opens a TFLite file, and reads its operators' constant inputs as float32."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

_DTYPES = {"FLOAT32": "<f4", "FLOAT16": "<f2", "INT8": "i1", "INT16": "<i2", "INT32": "<i4"}


def _names(enum: type) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if name.isupper()}


_OPERATORS, _TYPES = _names(schema.BuiltinOperator), _names(schema.TensorType)


def read_operators(path: Path) -> Iterator["Operator"]:
    """Those of every subgraph, in order."""
    model = _load(path)
    for graph in model.subgraphs or ():
        for entry in graph.operators or ():
            yield Operator(model, graph, entry)


def _load(path: Path) -> Any:
    data = path.read_bytes()
    if not schema.Model.ModelBufferHasIdentifier(data, 0):
        raise ValueError(f"not a TFLite model: the file starts with {data[:8]!r}")
    try:
        model = schema.ModelT.InitFromPackedBuf(data, 0)
        for buffer in model.buffers or ():
            if buffer.offset > 1:  # Large models keep their weights after the flatbuffer.
                buffer.data = numpy.frombuffer(data, "u1", buffer.size, buffer.offset)
    except (struct.error, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"the TFLite file is truncated or damaged ({error})") from error
    return model


class Operator:
    def __init__(self, model: Any, graph: Any, entry: Any) -> None:
        self._model, self._graph, self._entry = model, graph, entry
        code = model.operatorCodes[entry.opcodeIndex]
        # Old files fill in only the deprecated field.
        self.kind = _OPERATORS.get(max(code.builtinCode, code.deprecatedBuiltinCode), "")

    @property
    def options(self) -> Any:
        if self._entry.builtinOptions is None:
            raise ValueError("the operator's options are missing")
        return self._entry.builtinOptions

    @property
    def output(self) -> Any:
        return self._graph.tensors[self._entry.outputs[0]]

    def has(self, position: int) -> bool:
        inputs = self._entry.inputs
        if position >= len(inputs) or inputs[position] < 0:
            return False
        # Some writers put an empty tensor where an optional one is left out.
        shape = self._graph.tensors[inputs[position]].shape
        return shape is None or 0 not in shape

    def constant(self, position: int) -> Tensor:
        if not self.has(position):
            raise ValueError(f"input {position} is missing")
        index = self._entry.inputs[position]
        tensor = self._graph.tensors[index]
        data = self._model.buffers[tensor.buffer].data
        if data is not None and len(data):
            return _dequantised(tensor, data, f"input {position}")
        for source in self._writers(index):
            if source.kind == "DEQUANTIZE":  # as in float16 models
                return source.constant(0)
        raise ValueError(f"input {position} must be a constant, but the file holds no data for it")

    def between_flips(self, dim: int) -> bool:
        """Whether its input is flipped along `dim`, and all that reads its output flips it back."""
        before = self._writers(self._entry.inputs[0])
        after = [op for op in self._all() if self._entry.outputs[0] in op._entry.inputs]
        return bool(before and after) and all(
            op.kind == "REVERSE_V2" and op._axes() in ([dim], [dim - 3]) for op in before + after
        )

    def _axes(self) -> list[int]:
        data = self._model.buffers[self._graph.tensors[self._entry.inputs[1]].buffer].data
        return [] if data is None else numpy.frombuffer(data, _DTYPES["INT32"]).tolist()

    def _writers(self, tensor: int) -> list["Operator"]:
        return [op for op in self._all() if tensor in op._entry.outputs]

    def _all(self) -> list["Operator"]:
        return [Operator(self._model, self._graph, entry) for entry in self._graph.operators]


def _dequantised(tensor: Any, data: Any, name: str) -> Tensor:
    kind = _TYPES.get(tensor.type)
    if kind not in _DTYPES or tensor.sparsity is not None:
        got = kind if tensor.sparsity is None else "a sparse tensor"
        raise ValueError(f"{name} must be dense and one of {', '.join(_DTYPES)}; got {got}")
    values = numpy.frombuffer(data, _DTYPES[kind]).reshape(tensor.shape).astype("float64")
    if kind.startswith("INT"):
        parameters = tensor.quantization
        if parameters is None or parameters.scale is None:
            raise ValueError(f"{name} is {kind}, so it needs a quantisation scale; got none")
        along = [-1 if dim == parameters.quantizedDimension else 1 for dim in range(values.ndim)]
        zero = 0 if parameters.zeroPoint is None else parameters.zeroPoint.reshape(along)
        values = (values - zero) * parameters.scale.reshape(along)
    return torch.from_numpy(values).float()
