"""Quantised operators on codes that are held as floats, so that gradients pass through them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from torch_ext.interop.onnx.kernels._layers import conv

Attributes = Mapping[str, Any]
TYPES = {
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
    limits = torch.iinfo(
        TYPES.get(a.get("output_dtype"), torch.uint8) if zero is None else zero.dtype
    )
    steps = x / _along(scale, x, a.get("axis", 1))
    rounded = steps.detach().round() + (steps - steps.detach())
    return (rounded + _along(zero, x, a.get("axis", 1))).clamp(limits.min, limits.max)


def _dequantize(a: Attributes, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    axis = a.get("axis", 1)
    return ((x.float() - _along(zero, x, axis)) * _along(scale, x, axis)).to(scale.dtype)


def _dynamic_quantize(_: Attributes, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = torch.where(high > low, (high - low) / 255, 1)
    zero = (-low / scale).round().to(torch.uint8)
    return _quantize({}, x, scale, zero), scale, zero


def _matmul(_: Attributes, left: Tensor, right: Tensor, *zeros: Tensor | None) -> Tensor:
    left_zero, right_zero = (*zeros, None, None)[:2]
    return (left.float() - _along(left_zero, left, -2)) @ (
        right.float() - _along(right_zero, right, -1)
    )


def _conv(a: Attributes, x: Tensor, weight: Tensor, *zeros: Tensor | None) -> Tensor:
    x_zero, weight_zero = (*zeros, None, None)[:2]
    return conv(
        a, x.float() - _along(x_zero, x, 0), weight.float() - _along(weight_zero, weight, 0)
    )


KERNELS: dict[str, Callable[..., Any]] = {
    "ConvInteger": _conv,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": _matmul,
    "QuantizeLinear": _quantize,
}
