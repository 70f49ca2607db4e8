"""Operators that rearrange values. Each says what is wrong with onnx2pytorch's."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_ext.interop._indexing import gathered, padded, sliced

Attributes = Mapping[str, Any]

# Where Resize reads, from the output's positions, the scale, and the input's and output's sizes.
COORDINATES: dict[str, Callable[[Tensor, float, int, int], Tensor]] = {
    "half_pixel": lambda at, scale, old, new: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, old, new: ((at + 0.5) / scale - 0.5) * (new > 1),
    "align_corners": lambda at, scale, old, new: at * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda at, scale, old, new: at / scale,
}
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda at: (at - 0.5).ceil(),
    "round_prefer_ceil": lambda at: (at + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


def _setting(a: Attributes, name: str, input: Tensor | None, default: Any = None) -> Any:
    """What early opsets have as an attribute, later ones take as an input."""
    return a.get(name, default) if input is None else input.flatten().tolist()


def _gather(a: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    """Theirs takes a negative axis for 0."""
    return gathered(x, indices, a.get("axis", 0))


def _slice(a: Attributes, x: Tensor, *given: Tensor | None) -> Tensor:
    """Theirs indexes with a list, which PyTorch has deprecated."""
    starts, ends, axes, steps = (*given, None, None, None, None)[:4]
    firsts, lasts = _setting(a, "starts", starts), _setting(a, "ends", ends)
    dims = _setting(a, "axes", axes, range(len(firsts)))
    strides = _setting(a, "steps", steps, [1] * len(firsts))
    for dim, first, last, stride in zip(dims, firsts, lasts, strides, strict=True):
        x = sliced(x, dim, slice(max(first, -x.shape[dim]), last, stride))
    return x


def _split(a: Attributes, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    """Theirs keeps the sizes of its first call."""
    axis, count = a.get("axis", 0), a["outputs"]
    part = math.ceil(x.shape[axis] / count)
    even = [max(min(part, x.shape[axis] - index * part), 0) for index in range(count)]
    return tuple(x.split(_setting(a, "split", sizes, even), axis))


def _pad(a: Attributes, x: Tensor, *given: Tensor | None) -> Tensor:
    """Theirs reflects only some dims."""
    pads, value, axes = (*given, None, None, None)[:3]
    flat, dims = _setting(a, "pads", pads), _setting(a, "axes", axes, range(x.dim()))
    widths = [(0, 0)] * x.dim()
    for dim, before, after in zip(dims, flat[: len(dims)], flat[len(dims) :], strict=True):
        widths[dim] = (before, after)
    value = torch.tensor(a["value"]) if "value" in a else value
    return padded(x, widths, a.get("mode", "constant"), value)


def _resize(a: Attributes, x: Tensor, *given: Tensor | None) -> Tensor:
    """Theirs ignores how positions are found and rounded."""
    if a["opset"] < 11:
        a = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor", **a}
        given = (None, *given)
    scales, sizes = (_setting({}, "", each, []) for each in (*given, None, None)[1:3])
    locate = COORDINATES[a.get("coordinate_transformation_mode", "half_pixel")]
    for dim, each in zip(a.get("axes", range(x.dim())), sizes or scales, strict=True):
        old = x.shape[dim]
        new, scale = (each, each / old) if sizes else (int(old * each), each)
        at = locate(torch.arange(new, device=x.device), scale, old, new).clamp(0, old - 1)
        if a.get("mode", "nearest") == "nearest":
            x = gathered(x, _ROUNDINGS[a.get("nearest_mode", "round_prefer_floor")](at), dim)
        elif scale != 1:
            share = at.frac().reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim())).to(x.dtype)
            x = gathered(x, at.floor(), dim).lerp(gathered(x, at.ceil(), dim), share)
    return x


def _range(_: Attributes, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """Theirs is always on the CPU."""
    bounds = (start.item(), limit.item(), delta.item())
    count = max(math.ceil((bounds[1] - bounds[0]) / bounds[2]), 0)
    return start + delta * torch.arange(count, dtype=start.dtype, device=start.device)


KERNELS: dict[str, Callable[..., Any]] = {
    "Gather": _gather,
    "Pad": _pad,
    "Range": _range,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
}
