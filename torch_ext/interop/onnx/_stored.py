"""The weights that an ONNX file stores, as real numbers, and the way back to their tensors."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy
from torch import Tensor

from torch_ext.interop.onnx._constants import Constants
from torch_ext.interop.onnx._file import File, number_of
from torch_ext.interop.onnx._protos import to_torch
from torch_ext.interop.onnx._quantisation import Quantised
from torch_ext.interop.onnx._rounding import Grid, refitted, rounded


class Stored:
    """Goes by the names of `File.tensors`."""

    def __init__(self, file: File) -> None:
        self.constants, self.file, self.quantised = Constants(file), file, Quantised(file)

    def read(self, name: str) -> Tensor:
        """It must not be written to."""
        values = self.constants.array(name)
        if name in self.quantised:
            values = self._grid(name, {}).decode(values)
        elif name in self._own_scales:  # No gradient would reach a channel with a scale of 0.
            values = numpy.where(values == 0, values.dtype.type(1), values)
        return to_torch(numpy.asarray(values))

    def take(self, name: str) -> Tensor:
        """With memory of its own."""
        return self.read(name) if name in self.quantised else self.read(name).clone()

    def encode(self, values: Mapping[str, Any]) -> dict[int, Any]:
        """The new content of each tensor that must change, by its number in the file."""
        arrays = {
            name: self.cast(name, x) for name, x in values.items() if name not in self.quantised
        }
        due = [
            name
            for name, (scale, zero, _) in self.quantised.items()
            if name in values or scale in values or zero in values
        ]
        biases = {bias for name in due for bias in self.quantised.biases(name)}
        for name in (*(each for each in due if each not in biases), *biases):
            if name in due or self.quantised[name].scale in arrays:
                real = values[name] if name in values else self.read(name).double().numpy()
                self._quantise(name, real, arrays, name not in biases)
        return {number_of(self.file.tensors[name]): array for name, array in arrays.items()}

    @cached_property
    def _own_scales(self) -> set[str]:
        scales = ((codes, each.scale) for codes, each in self.quantised.items())
        return {scale for codes, scale in scales if self.quantised.owns(codes, scale)}

    def _array(self, name: str, changed: Mapping[str, Any]) -> Any:
        return changed[name] if name in changed else self.constants.array(name)

    def _grid(self, name: str, changed: Mapping[str, Any]) -> Grid:
        scale, zero, shape = self.quantised[name]
        zeros = self._array(zero, changed).reshape(shape) if zero else numpy.zeros((), "int8")
        return Grid(self._array(scale, changed).reshape(shape), zeros)

    def cast(self, name: str, values: Any) -> Any:
        old = self.constants.array(name)
        with numpy.errstate(over="ignore", invalid="ignore"):
            new = values if name in self.quantised else values.astype(old.dtype, copy=False)
        if not numpy.isfinite(new).all() and (numpy.isfinite(old) & ~numpy.isfinite(new)).any():
            raise ValueError(f"{name!r} must stay finite as {old.dtype}, got NaN or infinity")
        if new.dtype.kind in "biu" and (new != values).any():
            raise ValueError(f"{name!r} must keep values that {old.dtype} holds, got others")
        return new

    def _quantise(self, name: str, values: Any, arrays: dict[str, Any], may_refit: bool) -> None:
        """Adds its codes to `arrays`, and the scales and zero points that change with them."""
        quantised, values = self.quantised, self.cast(name, values)
        (scale, zero, _), old_codes = quantised[name], self.constants.array(name)
        grid = old = self._grid(name, arrays)
        bias_scales = [quantised[bias].scale for bias in quantised.biases(name)]
        if may_refit and all(
            each in self._own_scales and self.constants.array(each).size == old.scale.size
            for each in (scale, *bias_scales)
        ):
            # ONNX Runtime's LSTM takes only one zero point for all the channels of a direction.
            is_fixed = quantised.is_in_lstm(name) and old.scale.shape[-1] > 1
            may_move = (
                not is_fixed and quantised.owns(name, zero) and old.zero.size == old.scale.size
            )
            grid = refitted(old, values, old_codes, may_move)
            for each in bias_scales:
                growth = numpy.divide(*(numpy.where(x.scale == 0, 1, x.scale) for x in (grid, old)))
                own = arrays[each] if each in arrays else self.read(each).numpy()
                arrays[each] = numpy.asarray(own * growth.reshape(own.shape), own.dtype)
            arrays[scale] = grid.scale
            if may_move:
                arrays[zero] = grid.zero
        arrays[name] = rounded(grid, values, old_codes, name)
