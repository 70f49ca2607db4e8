"""Quantised tensors as real numbers, and rounding that gradients pass straight through."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Grid(NamedTuple):
    """The real numbers that a quantised tensor can hold."""

    scale: Any  # a float, or a tensor with one for each channel
    zero: Any
    dtype: torch.dtype

    def dequantise(self, codes: Tensor) -> Tensor:
        scale, zero = self._beside(codes)
        return (codes.float() - zero) * scale

    def steps(self, x: Tensor) -> Tensor:
        """The nearest codes less the zero point, as floats without a gradient."""
        (scale, zero), limits = self._beside(x), torch.iinfo(self.dtype)
        x = x.detach().to(torch.promote_types(x.dtype, torch.float32))
        return nearest(x / scale).clamp(limits.min - zero, limits.max - zero)

    def round(self, x: Tensor) -> Tensor:
        """Gradients pass the limits too, or a saturated model could never learn."""
        scale, _ = self._beside(x)
        return straight_through(self.steps(x) * scale, self._rectified(x))

    def saturate(self, x: Tensor) -> Tensor:
        limits = torch.iinfo(self.dtype)
        low, high = ((code - self.zero) * self.scale for code in (limits.min, limits.max))
        return straight_through(x.detach().clamp(low, high), self._rectified(x))

    def _rectified(self, x: Tensor) -> Tensor:
        """A lower limit of zero is how a quantised file applies ReLU."""
        is_relu = isinstance(self.zero, int) and self.zero == torch.iinfo(self.dtype).min
        return x.clamp(min=0) if is_relu else x

    def _beside(self, x: Tensor) -> tuple[Any, Any]:
        if isinstance(self.scale, Tensor):
            return self.scale.to(x.device), self.zero.to(x.device)
        return self.scale, self.zero


Type = Grid | torch.dtype


def nearest(x: Tensor) -> Tensor:
    """Halves go away from zero, as in LiteRT."""
    return (x.abs() + 0.5).floor().copysign(x)


def straight_through(value: Tensor, x: Tensor) -> Tensor:
    """`value`, with the gradient of x."""
    largest = torch.finfo(x.dtype).max
    finite = x.clamp(-largest, largest)
    return value.detach().to(x.dtype) + (finite - finite.detach())


def round_rows(x: Tensor, asymmetric: bool) -> Tensor:
    """A hybrid operator, of float data and 8-bit weights, gives each row a grid of its own."""
    if x.numel() == 0:
        return x
    rows = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    low, high = rows.amin(-1, True).clamp(max=0), rows.amax(-1, True).clamp(min=0)
    scale = (high - low) / 255 if asymmetric else torch.maximum(-low, high) / 127
    scale = torch.where(scale > 0, scale, 1)
    zero = nearest(-128 - low / scale) if asymmetric else 0
    return straight_through((nearest(rows / scale + zero).clamp(-128, 127) - zero) * scale, x)
