"""Unpacks a TFLite file's tables, with work in proportion to its size.

Any number of entries may point at one table, name or shape, which unpacking copies for each.
"""

import struct
from collections.abc import Callable
from typing import Any

import numpy
from ai_edge_litert import schema_py_generated as schema

from torch_ext.interop._files import check_node_count

_COST_OF_A_TABLE, _BUDGET_PER_BYTE = 16, 4


def unpack(data: bytes) -> Any:
    """The model's operators, tensors and buffers. Nothing reads its metadata or signatures."""
    if not schema.Model.ModelBufferHasIdentifier(data, 0):
        raise ValueError(f"not a TFLite model: the file starts with {data[:8]!r}")
    try:
        return _Unpacker(data).model(schema.Model.GetRootAs(data, 0))
    except (struct.error, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"the TFLite file is truncated or damaged ({error})") from error


class _Unpacker:
    def __init__(self, data: bytes) -> None:
        self._data, self._left, self._operators = data, _BUDGET_PER_BYTE * len(data), 0

    def model(self, packed: Any) -> Any:
        return schema.ModelT(
            version=packed.Version(),
            description=packed.Description(),
            operatorCodes=self._tables(
                schema.OperatorCodeT, packed.OperatorCodes, packed.OperatorCodesLength()
            ),
            subgraphs=[self._graph(packed.Subgraphs(i)) for i in range(packed.SubgraphsLength())],
            buffers=[self._buffer(packed.Buffers(i)) for i in range(packed.BuffersLength())],
        )

    def _graph(self, packed: Any) -> Any:
        self._operators += packed.OperatorsLength()
        check_node_count(self._operators)
        graph = schema.SubGraphT(
            name=packed.Name(),
            inputs=None if packed.InputsIsNone() else packed.InputsAsNumpy(),
            outputs=None if packed.OutputsIsNone() else packed.OutputsAsNumpy(),
        )
        self._spend(_cost(graph))
        graph.tensors = self._tables(schema.TensorT, packed.Tensors, packed.TensorsLength())
        graph.operators = self._tables(schema.OperatorT, packed.Operators, packed.OperatorsLength())
        return graph

    def _buffer(self, packed: Any) -> Any:
        """Its data is a view, and counts only when it is read."""
        self._spend(_COST_OF_A_TABLE)
        buffer = schema.BufferT.InitFromObj(packed)
        if buffer.offset > 1:  # Large models keep their weights after the flatbuffer.
            if buffer.offset + buffer.size > len(self._data):
                raise ValueError(f"a buffer ends past its {len(self._data)} bytes")
            buffer.data = numpy.frombuffer(self._data, "u1", buffer.size, buffer.offset)
        return buffer

    def _tables(self, kind: Any, packed: Callable[[int], Any], count: int) -> list[Any]:
        tables = []
        for index in range(count):
            tables.append(kind.InitFromObj(packed(index)))
            self._spend(_cost(tables[-1]))
        return tables

    def _spend(self, cost: int) -> None:
        self._left -= cost
        if self._left < 0:
            raise ValueError(
                f"it lists more tensors, operators and names than {len(self._data)} bytes hold"
            )


def _cost(value: Any) -> int:
    if isinstance(value, (bytes, numpy.ndarray)):
        return len(value)
    if isinstance(value, list):
        return sum(map(_cost, value))
    if value is None or isinstance(value, (int, float)):
        return 0
    return _COST_OF_A_TABLE + sum(map(_cost, vars(value).values()))
