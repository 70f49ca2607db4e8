"""Finds a file's quantised weights, and which of their scales may change with them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from onnx import TensorProto

from torch_ext.interop.onnx._conventions import QUANTISED_LSTM
from torch_ext.interop.onnx._file import File
from torch_ext.interop.onnx._protos import MOVERS, attributes_of, kind

_CODE_TYPES = [getattr(TensorProto, f"{u}INT{bits}") for u in ("", "U") for bits in (8, 16, 32)]
Reading = tuple[tuple[str, ...], int]  # a node, by its outputs, and the position of an input


class Quantisation(NamedTuple):
    scale: str
    zero: str  # may be ""
    shape: list[int]  # in which those two broadcast to the codes


class _Use(NamedTuple):
    """One place where codes are decoded."""

    codes: str
    quantisation: Quantisation
    node: Any
    readings: list[Reading]  # of the codes, the scale and the zero point, for this alone


class Quantised(dict[str, Quantisation]):
    """What ONNX Runtime's quantiser leaves: each tensor of codes, with its scale."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._uses: dict[str, list[_Use]] = defaultdict(list)
        for use in (use for node in file.nodes for use in self._uses_in(node)):
            names = (use.codes, use.quantisation.scale, use.quantisation.zero or use.codes)
            is_stored = all(name in file.tensors for name in names)
            if is_stored and file.tensors[use.codes].data_type in _CODE_TYPES:
                self[use.codes] = use.quantisation
                self._uses[use.codes].append(use)

    def owns(self, codes: str, name: str) -> bool:
        """Whether its scale or zero point can change with it, unseen by any other node."""
        file, uses = self._file, self._uses[codes]
        if not name or any(use.quantisation != self[codes] for use in uses):
            return False
        if any(len(file.copies[file.originals[each]]) > 1 for each in (codes, name)):
            return False
        allowed = {reading for use in uses for reading in use.readings}
        pending = [codes, name]
        while pending:
            if (value := pending.pop()) in file.outputs:
                return False
            for node, position in file.readers[value]:
                if (reading := _reading(node, position)) in allowed or kind(node) == "Shape":
                    continue
                if value == name or kind(node) not in MOVERS or position:
                    return False
                allowed.add(reading)
                pending += node.output
        return True

    def is_in_lstm(self, codes: str) -> bool:
        return any(kind(use.node) == QUANTISED_LSTM for use in self._uses[codes])

    def biases(self, codes: str) -> set[str]:
        """Integer kernels take a bias's scale to be that of the input times that of the weight."""
        file, found = self._file, set()
        decoded = (use.node.output[0] for use in self._uses[codes])
        for node, position in (reader for value in decoded for reader in file.readers[value]):
            if position == 1 and kind(node) in ("Conv", "ConvTranspose", "Gemm"):
                found.update(node.input[2:])
            elif position == 1 and kind(node) == "MatMul":
                sums = file.readers[node.output[0]]
                found.update(add.input[1 - at] for add, at in sums if kind(add) == "Add")
        decoders = (file.writers.get(value) for value in found)
        names = {node.input[0] for node in decoders if node and kind(node) == "DequantizeLinear"}
        return {x for x in names if x in self and file.tensors[x].data_type == TensorProto.INT32}

    def _uses_in(self, node: Any) -> Iterator[_Use]:
        inputs, tensors = [*node.input, *[""] * 12], self._file.tensors

        def readings(*positions: int) -> list[Reading]:
            return [_reading(node, position) for position in positions]

        if kind(node) == QUANTISED_LSTM:
            for positions in ((1, 8, 9), (2, 10, 11)):
                codes, scale, zero = (inputs[position] for position in positions)
                if codes in tensors:
                    shape = [tensors[codes].dims[0], 1, -1]
                    yield _Use(codes, Quantisation(scale, zero, shape), node, readings(*positions))
        elif kind(node) == "DequantizeLinear" and not attributes_of(node).get("block_size"):
            codes = self._before_moves(inputs[0]) if self._is_single(inputs[1]) else inputs[0]
            if codes in tensors:
                shape = self._along(codes, attributes_of(node).get("axis", 1))
                own = Quantisation(inputs[1], inputs[2], shape)
                yield _Use(codes, own, node, readings(0, 1, 2))
        elif kind(node) in ("MatMulInteger", "ConvInteger") and inputs[1] in tensors:
            shape = self._along(inputs[1], -1 if kind(node) == "MatMulInteger" else 0)
            for scales, is_alone in self._scales_after(node.output[0]):
                allowed = [*readings(1, 3), _reading(scales, 1)] if is_alone else []
                yield _Use(
                    inputs[1], Quantisation(scales.input[1], inputs[3], shape), node, allowed
                )

    def _before_moves(self, codes: str) -> str:
        """An embedding's codes are gathered, and perhaps transposed, before they are decoded."""
        seen = set()
        while codes not in seen and (node := self._file.writers.get(codes)) is not None:
            seen.add(codes)
            if kind(node) in MOVERS and kind(node) != "Concat":
                codes = node.input[0]
        return codes

    def _along(self, name: str, axis: int) -> list[int]:
        rank = len(self._file.tensors[name].dims)
        return [-1 if dim == axis % rank else 1 for dim in range(rank)]

    def _is_single(self, name: str) -> bool:
        return name in self._file.tensors and set(self._file.tensors[name].dims) <= {1}

    def _scales_after(self, sums: str) -> Iterator[tuple[Any, bool]]:
        """The inner node of Mul(Cast(sums), Mul(the input's scale, the weight's scale)).

        With it comes whether nothing else reads the values in that expression.
        """
        file = self._file
        for cast, _ in file.readers[sums]:
            for product, position in file.readers[cast.output[0]]:
                if (kind(cast), kind(product)) == ("Cast", "Mul"):
                    scales = file.writers.get(product.input[1 - position])
                    if scales is not None and kind(scales) == "Mul":
                        values = (sums, *product.input)
                        yield (
                            scales,
                            all(
                                len(file.readers[x]) == 1 and x not in file.outputs for x in values
                            ),
                        )


def _reading(node: Any, position: int) -> Reading:
    return tuple(node.output), position
