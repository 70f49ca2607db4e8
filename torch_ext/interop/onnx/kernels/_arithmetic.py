"""Operators that compute without weights. Each says what is wrong with onnx2pytorch's."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_ext.interop.onnx.kernels._movement import setting

Attributes = Mapping[str, Any]
SCATTER_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _aligned(a: Attributes, left: Tensor, right: Tensor) -> Tensor:
    """Before opset 7, `axis` said where the right operand's dims begin."""
    rest = left.dim() - right.dim() - a["axis"] if "axis" in a else 0
    return right[(..., *[None] * rest)] if rest else right


def _div(a: Attributes, left: Tensor, right: Tensor) -> Tensor:
    """Theirs divides integers as float32."""
    is_real = left.is_floating_point() or right.is_floating_point()
    return left.div(_aligned(a, left, right), rounding_mode=None if is_real else "trunc")


def _pow(a: Attributes, base: Tensor, exponent: Tensor) -> Tensor:
    """Theirs raises integers to a float power as float32."""
    if exponent.is_floating_point() and not base.is_floating_point():
        base = base.double()
    return base.pow(_aligned(a, base, exponent))


def _extreme(largest: bool, a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    """Theirs fails on an empty dim."""
    dims, keep = setting(a, "axes", axes), bool(a.get("keepdims", 1))
    if not dims and a.get("noop_with_empty_axes"):
        return x
    dims = dims or list(range(x.dim()))
    if x.numel():
        return x.amax(dims, keep) if largest else x.amin(dims, keep)
    bounds: tuple[float, float] = (False, True) if x.dtype == torch.bool else (-math.inf, math.inf)
    if not x.is_floating_point() and x.dtype != torch.bool:
        bounds = (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return x.new_full(x.sum(dims, keep).shape, bounds[not largest])


def _scatter_nd(a: Attributes, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Theirs has no gradient for a maximum or minimum."""
    depth = indices.shape[-1]
    numbers = torch.arange(x.shape[:depth].numel(), device=x.device).reshape(x.shape[:depth])
    rows = x.reshape(numbers.numel(), x.shape[depth:].numel())
    at = numbers[indices.long().unbind(-1)].reshape(-1, 1).expand(-1, rows.shape[1])
    if reduction := SCATTER_REDUCTIONS.get(a.get("reduction", "none")):
        return rows.scatter_reduce(0, at, updates.reshape(at.shape), reduction).reshape(x.shape)
    return rows.scatter(0, at, updates.reshape(at.shape)).reshape(x.shape)


def _suppress(a: Attributes, boxes: Tensor, scores: Tensor, *given: Tensor | None) -> Tensor:
    """Theirs writes to its input, and fails without a threshold."""
    from torchvision.ops import nms  # which onnx2pytorch brings

    pairs = zip((*given, None, None, None), (0, 0.0, -math.inf), strict=False)
    limit, overlap, least = (default if x is None else x.item() for x, default in pairs)
    first, second = boxes.detach().chunk(2, -1)
    if a.get("center_point_box"):
        first, second = first - second / 2, first + second / 2
    corners, chosen = torch.cat([first.minimum(second), first.maximum(second)], -1), []
    for item, classes in enumerate(scores.detach()):
        for label, own in enumerate(classes):
            kept = nms(corners[item], own, overlap)[:limit]
            chosen += [(item, label, box) for box in kept[own[kept] > least].tolist()]
    return torch.tensor(chosen, dtype=torch.int64, device=boxes.device).reshape(-1, 3)


KERNELS: dict[str, Callable[..., Any]] = {
    "Div": _div,
    "NonMaxSuppression": _suppress,
    "Pow": _pow,
    "ReduceMax": partial(_extreme, True),
    "ReduceMin": partial(_extreme, False),
    "ScatterND": _scatter_nd,
}
