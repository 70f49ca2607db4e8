"""Convolutions and pooling. TFLite keeps the channels last."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor
from torch.nn import functional


def _padding(options: Any, sizes: Sequence[int], spans: Sequence[int]) -> list[int]:
    """In the order of `functional.pad`. The odd element goes to the end."""
    widths: list[int] = []
    for size, span, stride in zip(sizes, spans, _strides(options), strict=True):
        total = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
        total = total if options.padding == schema.Padding.SAME else 0
        widths = [total // 2, total - total // 2, *widths]
    return widths


def _strides(options: Any) -> list[int]:
    return [options.strideH, options.strideW]


def _convolve(options: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dilations = (options.dilationHFactor, options.dilationWFactor)
    spans = [(size - 1) * d + 1 for size, d in zip(weight.shape[2:], dilations, strict=True)]
    x = functional.pad(x.movedim(3, 1), _padding(options, x.shape[1:3], spans))
    groups = x.shape[1] // weight.shape[1]
    return functional.conv2d(x, weight, bias, _strides(options), 0, dilations, groups).movedim(1, 3)


def _transpose_conv(
    options: Any, shape: Tensor, weight: Tensor, x: Tensor, bias: Tensor | None = None
) -> Tensor:
    height, width = shape.tolist()[1:3]
    full = functional.conv_transpose2d(
        x.movedim(3, 1), weight.movedim(3, 0), None, _strides(options)
    )
    left, _, top, _ = _padding(options, (height, width), weight.shape[1:3])
    widths = [-left, width + left - full.shape[3], -top, height + top - full.shape[2]]
    y = functional.pad(full, widths).movedim(1, 3)
    return y if bias is None else y + bias


def _pool(function: Callable[..., Tensor], options: Any, x: Tensor, outside: float) -> Tensor:
    window = (options.filterHeight, options.filterWidth)
    x = functional.pad(x.movedim(3, 1), _padding(options, x.shape[1:3], window), value=outside)
    return function(x, window, _strides(options)).movedim(1, 3)


def _average_pool(options: Any, x: Tensor) -> Tensor:
    """The padding does not count."""
    inside = _pool(functional.avg_pool2d, options, torch.ones_like(x[:1, ..., :1]), 0)
    return _pool(functional.avg_pool2d, options, x, 0) / inside


KERNELS: dict[str, Callable[..., Any]] = {
    "AVERAGE_POOL_2D": _average_pool,
    "CONV_2D": lambda o, x, weight, bias=None: _convolve(o, x, weight.movedim(3, 1), bias),
    "DEPTHWISE_CONV_2D": lambda o, x, weight, bias=None: _convolve(
        o, x, weight.movedim(3, 0), bias
    ),
    "MAX_POOL_2D": lambda options, x: _pool(functional.max_pool2d, options, x, -math.inf),
    "TRANSPOSE_CONV": _transpose_conv,
}
