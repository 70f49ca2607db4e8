"""Opens a TFLite file, and reads its operators and constants."""

import math
import struct
from collections import defaultdict
from typing import Any

import numpy
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from torch_ext.interop._files import Allowance, check_node_count

_DTYPES = {
    "FLOAT32": "<f4",
    "FLOAT16": "<f2",
    "FLOAT64": "<f8",
    "INT8": "i1",
    "UINT8": "u1",
    "INT16": "<i2",
    "INT32": "<i4",
    "INT64": "<i8",
    "BOOL": "?",
}


def _names(enum: type) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if name.isupper()}


_OPERATORS, _TYPES = _names(schema.BuiltinOperator), _names(schema.TensorType)


class File:
    def __init__(self, data: bytes) -> None:
        self.model = _unpack(data)
        self.allowance = Allowance(len(data))
        self.graphs = [Subgraph(self, entry) for entry in self.model.subgraphs or ()]

    def operators(self) -> list["Operator"]:
        """Those of every subgraph, in order."""
        return [op for graph in self.graphs for op in graph.operators]


def _unpack(data: bytes) -> Any:
    if not schema.Model.ModelBufferHasIdentifier(data, 0):
        raise ValueError(f"not a TFLite model: the file starts with {data[:8]!r}")
    try:
        _check_counts(schema.Model.GetRootAs(data, 0), len(data))
        model = schema.ModelT.InitFromPackedBuf(data, 0)
        for buffer in model.buffers or ():
            if buffer.offset > 1:  # Large models keep their weights after the flatbuffer.
                buffer.data = numpy.frombuffer(data, "u1", buffer.size, buffer.offset)
    except (struct.error, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"the TFLite file is truncated or damaged ({error})") from error
    return model


def _check_counts(model: Any, size: int) -> None:
    """Entries may point at one table or name, which unpacking would copy for each of them."""
    operators, left = 0, 4 * size
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        operators += graph.OperatorsLength()
        check_node_count(operators)
        left -= 16 * graph.OperatorsLength()
        for tensor in map(graph.Tensors, range(graph.TensorsLength())):
            left -= 16 * (1 + tensor.VariantTensorsLength()) + len(tensor.Name() or b"")
            if left < 0:
                break
        if left < 0:
            raise ValueError(f"it lists more tensors, operators and names than {size} bytes hold")


def _indices(array: Any) -> list[int]:
    return [] if array is None else array.tolist()


class Subgraph:
    def __init__(self, file: File, entry: Any) -> None:
        self.file = file
        self.tensors = [Slot(file, *each) for each in enumerate(entry.tensors or ())]
        self.inputs, self.outputs = (
            [self.tensor(index) for index in _indices(each)]
            for each in (entry.inputs, entry.outputs)
        )
        self.operators = [Operator(self, each) for each in entry.operators or ()]
        self.writers: dict[Slot, Operator] = {}
        self.readers: dict[Slot | None, list[Operator]] = defaultdict(list)
        for op in self.operators:
            self.writers |= dict.fromkeys(op.outputs, op)
            for input in op.inputs:
                self.readers[input].append(op)

    def tensor(self, index: int) -> "Slot":
        if not 0 <= index < len(self.tensors):
            raise ValueError(f"a tensor's index must be below {len(self.tensors)}, got {index}")
        return self.tensors[index]


class Slot:
    """A tensor of the file."""

    def __init__(self, file: File, index: int, entry: Any) -> None:
        self._file, self.entry = file, entry
        self.own_name = (entry.name or b"").decode(errors="replace")
        self.name = self.own_name or f"tensor_{index}"
        self.shape = _indices(entry.shape)
        self.type = _TYPES.get(entry.type, f"type {entry.type}")

    @property
    def is_constant(self) -> bool:
        data = self._file.model.buffers[self.entry.buffer].data
        return data is not None and len(data) > 0

    @property
    def is_quantised(self) -> bool:
        parameters = self.entry.quantization
        return "INT" in self.type and parameters is not None and bool(_indices(parameters.scale))

    @property
    def dtype(self) -> torch.dtype:
        return torch.from_numpy(numpy.empty(0, self._numpy_type(repr(self.name)))).dtype

    def quantisation(self) -> tuple[Any, Any]:
        """The scales and the zero points, in shapes that broadcast to this one."""
        parameters, rank = self.entry.quantization, len(self.shape)
        # Some converters give a bias its filter's dim.
        along = [-1 if rank == 1 or d == parameters.quantizedDimension else 1 for d in range(rank)]
        zero = parameters.zeroPoint if _indices(parameters.zeroPoint) else numpy.zeros(1)
        if not (numpy.isfinite(parameters.scale).all() and (parameters.scale >= 0).all()):
            raise ValueError(f"the scales of {self.name!r} must be finite and not negative")
        return parameters.scale.astype("float64").reshape(along), zero.reshape(along)

    def read(self, label: str) -> Tensor:
        """Real numbers as float32, and integers that are not quantised as they are."""
        if self.entry.sparsity is not None:
            raise ValueError(f"{label} must be dense, got a sparse tensor")
        data = self._file.model.buffers[self.entry.buffer].data
        count, dtype = math.prod(self.shape), numpy.dtype(self._numpy_type(label))
        size = 0 if data is None else len(data)
        if min(self.shape, default=0) < 0 or count * dtype.itemsize != size:
            raise ValueError(f"{label} is {self.type} {self.shape}, but its data has {size} bytes")
        self._file.allowance.spend(count, label)
        values = numpy.frombuffer(data if size else b"", dtype).reshape(self.shape)
        if self.is_quantised:
            scale, zero = self.quantisation()
            if {scale.size, zero.size} - {1, *self.shape} or scale.ndim != values.ndim:
                raise ValueError(f"{label} has shape {self.shape}, but {scale.size} scales")
            values = (values.astype("float64") - zero) * scale
        tensor = torch.from_numpy(numpy.array(values))
        return tensor.float() if tensor.is_floating_point() else tensor

    def _numpy_type(self, label: str) -> str:
        if self.type not in _DTYPES:
            raise ValueError(f"{label} must be one of {', '.join(_DTYPES)}; got {self.type}")
        return _DTYPES[self.type]


class Operator:
    def __init__(self, graph: Subgraph, entry: Any) -> None:
        self.graph, self.entry = graph, entry
        code = graph.file.model.operatorCodes[entry.opcodeIndex]
        # Old files fill in only the deprecated field.
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        self.kind = _OPERATORS.get(number, f"operator {number}")
        if self.kind == "CUSTOM":
            self.kind = f"CUSTOM {(code.customCode or b'').decode(errors='replace')!r}"
        self.inputs = [None if i == -1 else graph.tensor(i) for i in _indices(entry.inputs)]
        self.outputs = [graph.tensor(index) for index in _indices(entry.outputs)]

    @property
    def options(self) -> Any:
        if self.entry.builtinOptions is None:
            raise ValueError("the operator's options are missing")
        return self.entry.builtinOptions

    @property
    def output(self) -> Slot:
        return self.outputs[0]

    def has(self, position: int) -> bool:
        slot = self.inputs[position] if position < len(self.inputs) else None
        # Some writers put an empty tensor where an optional one is left out.
        return slot is not None and 0 not in slot.shape

    def input(self, position: int) -> Slot:
        slot = self.inputs[position] if position < len(self.inputs) else None
        if slot is None:
            raise ValueError(f"input {position} is missing")
        return slot

    def constant(self, position: int) -> Tensor:
        """A weight, as float32."""
        slot, label = self.input(position), f"input {position}"
        source = self.graph.writers.get(slot)
        if source is not None and source.kind == "DEQUANTIZE":  # as in float16 models
            slot = source.input(0)
        if not slot.is_constant:
            raise ValueError(f"{label} must be a constant, but the file holds no data for it")
        values = slot.read(label)
        if not values.is_floating_point():
            raise ValueError(f"{label} is {slot.type}, so it needs a quantisation scale; got none")
        return values
