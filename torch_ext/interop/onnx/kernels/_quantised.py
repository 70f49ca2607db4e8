"""Quantised operators on codes that are held as floats, so that gradients pass through them.

With the attribute `integers`, the result has the integer type that ONNX gives it.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from torch_ext.interop.onnx.kernels._layers import conv

Attributes = Mapping[str, Any]
CODE_TYPES = {
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.INT16: torch.int16,
}


def codes_of(weight: Tensor, scale: Tensor, zero: Tensor | None, shape: list[int]) -> Tensor:
    """Not rounded, so that small steps of training count."""
    scale = scale.reshape(shape)
    steps = weight / torch.where(scale == 0, 1, scale)
    return steps if zero is None else steps + zero.reshape(shape).float()


def _along(values: Tensor | None, x: Tensor, axis: int) -> Tensor:
    if values is None:
        return x.new_zeros(())
    if values.numel() == 1:
        return values.reshape(()).float()
    return values.float().reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))


def _quantize(a: Attributes, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = CODE_TYPES.get(a.get("output_dtype"), torch.uint8) if zero is None else zero.dtype
    limits = torch.iinfo(dtype)
    steps = x / _along(scale, x, a.get("axis", 1))
    rounded = steps.detach().round() + (steps - steps.detach())
    codes = (rounded + _along(zero, x, a.get("axis", 1))).clamp(limits.min, limits.max)
    return codes.to(dtype) if a.get("integers") else codes


def _dequantize(a: Attributes, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    axis = a.get("axis", 1)
    return ((x.float() - _along(zero, x, axis)) * _along(scale, x, axis)).to(scale.dtype)


def _dynamic_quantize(a: Attributes, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = torch.where(high > low, (high - low) / 255, 1)
    zero = (-low / scale).round().to(torch.uint8)
    return _quantize(a, x, scale, zero), scale, zero


def _sums(
    product: Callable[[Attributes, Tensor, Tensor], Tensor],
    axes: tuple[int, int],
    a: Attributes,
    left: Tensor,
    right: Tensor,
    *zeros: Tensor | None,
) -> Tensor:
    """They are exact integers where no gradient could pass."""
    is_exact = a.get("integers") or not (left.is_floating_point() or right.is_floating_point())
    operands = (
        (x.double() if is_exact else x.float()) - _along(zero, x, axis)
        for x, zero, axis in zip((left, right), (*zeros, None, None), axes, strict=False)
    )
    sums = product(a, *operands)
    return sums.round().int() if is_exact else sums


KERNELS: dict[str, Callable[..., Any]] = {
    "ConvInteger": partial(_sums, conv, (0, 0)),
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": partial(_sums, lambda _, left, right: left @ right, (-2, -1)),
    "QuantizeLinear": _quantize,
}
