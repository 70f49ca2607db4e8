"""Opens a TFLite file, and reads its operators and constants."""

import math
from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from torch_ext.interop._files import Allowance
from torch_ext.interop.litert._grid import Grid
from torch_ext.interop.litert._options import options_of
from torch_ext.interop.litert._unpacking import unpack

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
_MAX_DIMS = 32
_TINY = torch.finfo(torch.float32).tiny  # for the scale 0 of weights that are all zero


def _names(enum: type) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if name.isupper()}


_OPERATORS, _TYPES = _names(schema.BuiltinOperator), _names(schema.TensorType)


class File:
    def __init__(self, data: bytes) -> None:
        self.model = unpack(data)
        self.allowance = Allowance(len(data))
        self.kinds = [_kind(code) for code in self.model.operatorCodes]
        self.graphs = [Subgraph(self, entry) for entry in self.model.subgraphs]

    def operators(self) -> list["Operator"]:
        """Those of every subgraph, in order."""
        return [op for graph in self.graphs for op in graph.operators]


def _kind(code: Any) -> str:
    # Old files fill in only the deprecated field.
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    kind = _OPERATORS.get(number, f"operator {number}")
    if kind == "CUSTOM":
        return f"CUSTOM {(code.customCode or b'').decode(errors='replace')!r}"
    return kind


def _indices(array: Any) -> list[int]:
    return [] if array is None else array.tolist()


class Subgraph:
    def __init__(self, file: File, entry: Any) -> None:
        self.file = file
        self.tensors = [Slot(file, *each) for each in enumerate(entry.tensors)]
        self.inputs, self.outputs = (
            [self.tensor(index) for index in _indices(each)]
            for each in (entry.inputs, entry.outputs)
        )
        self.given, self.returned = set(self.inputs), set(self.outputs)
        self.operators = [Operator(self, each) for each in entry.operators]
        self.writers: dict[Slot, Operator] = {}
        self.readers: dict[Slot | None, list[Operator]] = defaultdict(list)
        for op in self.operators:
            for output in op.outputs:
                if self.writers.setdefault(output, op) is not op:
                    raise ValueError(f"{output.name!r} must come from one operator, got several")
            for input in dict.fromkeys(op.inputs):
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
        if (dims := max(len(self.shape), len(_indices(entry.shapeSignature)))) > _MAX_DIMS:
            raise ValueError(f"{self.name!r} must have at most {_MAX_DIMS} dims, got {dims:,}")
        self.type = _TYPES.get(entry.type, f"type {entry.type}")
        parameters = entry.quantization or schema.QuantizationParametersT()
        self.scales = numpy.zeros(0, "f4") if parameters.scale is None else parameters.scale
        self._zeros = numpy.array(_indices(parameters.zeroPoint) or [0])
        self._dim, self._is_settled = parameters.quantizedDimension, False
        # A scale of 0 stands for none.
        self.is_quantised = "INT" in self.type and bool(self.scales.any())

    @property
    def is_constant(self) -> bool:
        data = self._file.model.buffers[self.entry.buffer].data
        return data is not None and len(data) > 0

    @property
    def dtype(self) -> torch.dtype:
        return torch.from_numpy(numpy.empty(0, self._numpy_type())).dtype

    @cached_property
    def grid(self) -> Grid | None:
        if not self.is_quantised:
            return None
        scales, zeros, rank = self.scales, self._zeros, len(self.shape)
        if not (numpy.isfinite(scales).all() and (scales >= 0).all()):
            raise ValueError(f"the scales of {self.name!r} must be finite and not negative")
        if scales.size == 1:
            return Grid(max(scales.item(), _TINY), int(zeros[0]), self.dtype)
        dim = 0 if rank == 1 else self._dim  # Some converters give a bias its filter's dim.
        if not 0 <= dim < rank or {scales.size, zeros.size} - {1, self.shape[dim]}:
            raise ValueError(f"{self.name!r} has shape {self.shape}, but {scales.size} scales")
        along = [-1, *[1] * (rank - 1 - dim)]
        scale = torch.tensor(scales).clamp(min=_TINY).reshape(along)
        return Grid(scale, torch.tensor(zeros).float().reshape(along), self.dtype)

    def whole_grid(self) -> Grid:
        if self.grid is None or self.scales.size > 1:
            got = self.scales.size * self.is_quantised
            raise ValueError(f"{self.name!r} must have one quantisation scale, got {got}")
        return self.grid

    def read_as_codes(self) -> None:
        """Even with a scale of 0."""
        self.is_quantised = "INT" in self.type and self.scales.size > 0

    def read_as_symmetric_int8(self) -> None:
        self.read_as_codes()
        self.type, self._zeros = "INT8", numpy.zeros(1, int)

    def read_with_scales(self, scales: Any) -> None:
        self._file.allowance.spend(scales.size, "a bias's scales")
        if self._is_settled and not numpy.allclose(scales, self.scales, rtol=1e-3, atol=0):
            raise ValueError(f"the bias {self.name!r} must join sums of one scale, got several")
        self.scales, self._zeros = scales, numpy.zeros(1, int)
        self.is_quantised = self._is_settled = True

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
        is_real = self.is_quantised or dtype.kind == "f"
        tensor = torch.from_numpy(values.astype("float32" if is_real else dtype))
        return tensor.sub_(self.grid.zero).mul_(self.grid.scale) if self.grid else tensor

    def _numpy_type(self, label: str = "") -> str:
        if self.type not in _DTYPES:
            raise ValueError(
                f"{label or repr(self.name)} must be one of {', '.join(_DTYPES)}; got {self.type}"
            )
        return _DTYPES[self.type]


class Operator:
    def __init__(self, graph: Subgraph, entry: Any) -> None:
        self.graph, self.entry = graph, entry
        self.kind = graph.file.kinds[entry.opcodeIndex]
        self.options = options_of(self.kind, entry.builtinOptions)
        self.inputs = [None if i == -1 else graph.tensor(i) for i in _indices(entry.inputs)]
        self.outputs = [graph.tensor(index) for index in _indices(entry.outputs)]
        self.intermediates = [graph.tensor(index) for index in _indices(entry.intermediates)]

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
