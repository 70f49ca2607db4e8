"""The weights that an ONNX file stores, as real numbers, and the way back to their tensors."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
from torch import Tensor

from torch_ext.interop._layers import caller_level
from torch_ext.interop.onnx._constants import Constants
from torch_ext.interop.onnx._conventions import QUANTISED_LSTM
from torch_ext.interop.onnx._file import File, number_of
from torch_ext.interop.onnx._protos import MOVERS, attributes_of, kind, to_torch


class Quantisation(NamedTuple):
    scale: str
    zero: str  # may be ""
    shape: list[int]  # in which those two broadcast to the codes


class Stored:
    """Goes by the names of `File.tensors`."""

    def __init__(self, file: File) -> None:
        self.constants, self.file = Constants(file), file
        self.quantised = {
            codes: each
            for node in self.file.nodes
            for codes, each in self._quantised_inputs(node)
            if all(name in self.file.tensors for name in (each.scale, each.zero or codes))
            and self.constants.array(codes).dtype.kind in "iu"
        }

    def read(self, name: str) -> Tensor:
        values = self.constants.array(name)
        if name in self.quantised:
            scale, zero = self.grid(name)
            values = ((values.astype("float64") - zero) * scale).astype(scale.dtype)
        return to_torch(numpy.asarray(values))

    def grid(self, name: str) -> tuple[Any, Any]:
        scale, zero, shape = self.quantised[name]
        zeros = self.constants.array(zero).reshape(shape) if zero else numpy.zeros((), "int8")
        return self.constants.array(scale).reshape(shape), zeros

    def encode(self, name: str, values: Tensor) -> dict[int, Any]:
        """The new content of each tensor that must change, by its number in the file."""
        old, new = self.constants.array(name), values.detach().cpu().double().numpy()
        if name not in self.quantised:
            with numpy.errstate(over="ignore", invalid="ignore"):
                new = new.astype(old.dtype)
        if (numpy.isfinite(old) & ~numpy.isfinite(new)).any():
            raise ValueError(f"{name!r} must stay finite as {old.dtype}, got NaN or infinity")
        arrays = self._requantised(name, new) if name in self.quantised else {name: new}
        return {
            number_of(self.file.tensors[each]): array
            for each, array in arrays.items()
            if array.tobytes() != self.constants.array(each).tobytes()
        }

    def _requantised(self, name: str, values: Any) -> dict[str, Any]:
        old, (scale, zero) = self.constants.array(name), self.grid(name)
        scale_name, limits = self.quantised[name].scale, numpy.iinfo(old.dtype)
        low, high = (limit - zero.astype("float64") for limit in (limits.min, limits.max))
        steps = values / numpy.where(scale == 0, numpy.inf, scale)
        if (outside := (steps.round() < low) | (steps.round() > high)).any():
            if self._may_widen(scale_name):
                room = numpy.where(values < 0, low, high)
                need = numpy.where(outside & (room != 0), values / numpy.where(room, room, 1), 0)
                dims = tuple(dim for dim, size in enumerate(scale.shape) if size == 1)
                scale = numpy.maximum(scale, need.max(dims, keepdims=True)).astype(scale.dtype)
                steps = values / numpy.where(scale == 0, numpy.inf, scale)
            if (lost := (steps < low - 1) | (steps > high + 1)).any():
                warnings.warn(
                    f"{lost.sum()} weights of {name!r} have left their quantised range, and are "
                    "clipped to it",
                    stacklevel=caller_level(),
                )
        codes = (steps.round().clip(low, high) + zero).astype(old.dtype)
        return {name: codes, scale_name: scale.reshape(self.constants.array(scale_name).shape)}

    def _may_widen(self, scale: str) -> bool:
        """In a statically quantised graph, a bias's scale is tied to that of its weights."""
        is_static = any(kind(node) == "QuantizeLinear" for node in self.file.nodes)
        users = sum(each.scale == scale for each in self.quantised.values())
        readers = {(kind(node), position) for node, position in self.file.readers[scale]}
        return not is_static and users == 1 and len(readers) == 1

    def _quantised_inputs(self, node: Any) -> Iterator[tuple[str, Quantisation]]:
        """What ONNX Runtime's quantiser leaves: each tensor of codes, with its scale."""
        inputs, tensors = [*node.input, *[""] * 12], self.file.tensors
        if kind(node) == QUANTISED_LSTM:
            for codes, scale, zero in ((inputs[1], *inputs[8:10]), (inputs[2], *inputs[10:12])):
                if codes in tensors:
                    yield codes, Quantisation(scale, zero, [tensors[codes].dims[0], 1, -1])
        elif kind(node) == "DequantizeLinear" and not attributes_of(node).get("block_size"):
            codes = self._before_moves(inputs[0]) if self._is_single(inputs[1]) else inputs[0]
            if codes in tensors:
                shape = self._along(codes, attributes_of(node).get("axis", 1))
                yield codes, Quantisation(inputs[1], inputs[2], shape)
        elif kind(node) in ("MatMulInteger", "ConvInteger") and inputs[1] in tensors:
            shape = self._along(inputs[1], -1 if kind(node) == "MatMulInteger" else 0)
            if scale := self._scale_after(node.output[0]):
                yield inputs[1], Quantisation(scale, inputs[3], shape)

    def _before_moves(self, codes: str) -> str:
        """An embedding's codes are gathered, and perhaps transposed, before they are decoded."""
        seen = set()
        while codes not in seen and (node := self.file.writers.get(codes)) is not None:
            seen.add(codes)
            if kind(node) in MOVERS and kind(node) != "Concat":
                codes = node.input[0]
        return codes

    def _along(self, name: str, axis: int) -> list[int]:
        rank = len(self.file.tensors[name].dims)
        return [-1 if dim == axis % rank else 1 for dim in range(rank)]

    def _is_single(self, name: str) -> bool:
        return name in self.file.tensors and set(self.file.tensors[name].dims) <= {1}

    def _scale_after(self, sums: str) -> str | None:
        """The constant in Mul(Cast(sums), Mul(the input's scale, the weight's scale))."""
        for cast, _ in self.file.readers[sums]:
            for product, position in self.file.readers[cast.output[0]]:
                if (kind(cast), kind(product)) == ("Cast", "Mul"):
                    scales = self.file.writers.get(product.input[1 - position])
                    if scales is not None and kind(scales) == "Mul":
                        return scales.input[1]
        return None
