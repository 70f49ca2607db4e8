"""Operators with weights, of which onnx2pytorch would make its own, altered copies."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_ext.interop._indexing import padded

Attributes = Mapping[str, Any]


class Window:
    def __init__(self, a: Attributes, kernel: Sequence[int]) -> None:
        self.rank, self.mode = len(kernel), a.get("auto_pad", "NOTSET")
        ones = [1] * self.rank
        self.strides, self.dilations = a.get("strides", ones), a.get("dilations", ones)
        self.spans = [(k - 1) * d + 1 for k, d in zip(kernel, self.dilations, strict=True)]
        pads = a.get("pads") if self.mode == "NOTSET" else None
        pads = pads or [0] * 2 * self.rank
        self.widths = list(zip(pads[: self.rank], pads[self.rank :], strict=True))

    def share(self, total: int) -> tuple[int, int]:
        half = max(total, 0) // 2
        before = half if self.mode == "SAME_UPPER" else max(total, 0) - half
        return before, total - before

    def fit(self, x: Tensor) -> None:
        """Works out the widths that `auto_pad` leaves to the input's shape."""
        if self.mode.startswith("SAME"):
            self.widths = [
                self.share(max((math.ceil(size / stride) - 1) * stride + span - size, 0))
                for size, stride, span in zip(x.shape[2:], self.strides, self.spans, strict=True)
            ]


def conv(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    window = Window(a, weight.shape[2:])
    window.fit(x)
    function = (functional.conv1d, functional.conv2d, functional.conv3d)[window.rank - 1]
    x = padded(x, window.widths)
    return function(x, weight, bias, window.strides, 0, window.dilations, a.get("group", 1))


def _conv_transpose(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    window = Window(a, weight.shape[2:])
    functions = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
    extra = a.get("output_padding", 0)
    y = functions[window.rank - 1](
        x, weight, None, window.strides, 0, extra, a.get("group", 1), window.dilations
    )
    sizes = a.get("output_shape")
    if sizes is None and window.mode.startswith("SAME"):
        sizes = [size * stride for size, stride in zip(x.shape[2:], window.strides, strict=True)]
    if sizes is not None:
        pairs = zip(y.shape[2:], sizes[-window.rank :], strict=True)
        window.widths = [window.share(full - size) for full, size in pairs]
    y = padded(y, [(-before, -after) for before, after in window.widths])
    return y if bias is None else y + _by_channel(bias, y)


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 2))


def _gemm(a: Attributes, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (left.mT if a.get("transA") else left) @ (right.mT if a.get("transB") else right)
    product = product if a.get("alpha", 1) == 1 else a["alpha"] * product
    if bias is None or a.get("beta") == 0:
        return product
    return product + (bias if a.get("beta", 1) == 1 else a["beta"] * bias)


def _lp_normalise(a: Attributes, x: Tensor) -> Tensor:
    """It has no weights, but theirs turns zeros into NaN."""
    return functional.normalize(x, a.get("p", 2), a.get("axis", -1), torch.finfo(x.dtype).tiny)


def _normalise(a: Attributes, x: Tensor, *by_channel: Tensor) -> Tensor:
    """With no statistics given, those of each channel of each item."""
    scale, bias, *statistics = (_by_channel(each, x) for each in by_channel)
    dims = list(range(2, x.dim()))
    mean, variance = statistics or torch.var_mean(x, dims, correction=0, keepdim=True)[::-1]
    return ((x - mean) * (scale * (variance + a.get("epsilon", 1e-5)).rsqrt()) + bias).to(x.dtype)


KERNELS: dict[str, Callable[..., Any]] = {
    "BatchNormalization": _normalise,
    "Conv": conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "InstanceNormalization": _normalise,
    "LpNormalization": _lp_normalise,
}
