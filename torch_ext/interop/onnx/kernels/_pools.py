"""Pooling. onnx2pytorch's takes no more padding than half a window, and unpools wrongly."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_ext.interop._indexing import padded
from torch_ext.interop.onnx.kernels._layers import Window

Attributes = Mapping[str, Any]


def _window(a: Attributes, x: Tensor) -> tuple[Window, list[tuple[int, int]]]:
    """Also the padding beyond the node's own that `ceil_mode` needs for a last window."""
    window, extra = Window(a, a["kernel_shape"]), []
    window.fit(x)
    for size, (before, after), span, stride in zip(
        x.shape[2:], window.widths, window.spans, window.strides, strict=True
    ):
        missing = -(size + before + after - span) % stride
        starts_in_padding = after + missing >= span
        extra.append((0, missing if a.get("ceil_mode") and not starts_in_padding else 0))
    return window, extra


def _max_pool(a: Attributes, x: Tensor) -> tuple[Tensor, ...]:
    window, extra = _window(a, x)

    def framed(values: Tensor, value: float) -> Tensor:
        border = torch.tensor(value)
        return padded(padded(values, window.widths, value=border), extra, value=border)

    pool = (functional.max_pool1d, functional.max_pool2d, functional.max_pool3d)[window.rank - 1]
    real = framed(x if x.is_floating_point() else x.float(), -math.inf)
    y, at = pool(real, a["kernel_shape"], window.strides, 0, window.dilations, return_indices=True)
    if a["outputs"] == 1:
        return (y,)
    positions = torch.arange(x.numel(), device=x.device)
    order = [0, 1, *range(2, x.dim())[:: -1 if a.get("storage_order") else 1]]
    positions = positions.reshape(x.permute(order).shape).permute(order)
    return y, framed(positions, -1).flatten(2).gather(2, at.flatten(2)).reshape(y.shape)


def _sums(window: Window, x: Tensor) -> Tensor:
    settings = zip(window.spans, window.strides, window.dilations, strict=True)
    for dim, (span, stride, dilation) in enumerate(settings, 2):
        x = x.unfold(dim, span, stride)[..., ::dilation].sum(-1)
    return x


def _average_pool(a: Attributes, x: Tensor) -> Tensor:
    window, extra = _window(a, x)
    share = torch.tensor(a.get("count_include_pad", 0))
    counted = padded(torch.ones_like(x[:1, :1]), window.widths, value=share)
    sums, counts = (_sums(window, padded(v, extra)) for v in (padded(x, window.widths), counted))
    return sums / counts


def _lp_pool(a: Attributes, x: Tensor) -> Tensor:
    (window, extra), p = _window(a, x), a.get("p", 2)
    sums = _sums(window, padded(padded(x.abs() ** p, window.widths), extra))
    return sums.masked_fill(sums == 0, 0) ** (1 / p)  # The mask stops the root's infinite slope.


def _max_unpool(a: Attributes, x: Tensor, indices: Tensor, shape: Tensor | None = None) -> Tensor:
    window = Window(a, a["kernel_shape"])
    settings = zip(x.shape[2:], window.strides, window.spans, window.widths, strict=True)
    sizes = [(size - 1) * stride + span - sum(widths) for size, stride, span, widths in settings]
    y = x.new_zeros([*x.shape[:2], *sizes] if shape is None else shape.tolist())
    return y.put(indices, x)


KERNELS: dict[str, Callable[..., Any]] = {
    "AveragePool": _average_pool,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
