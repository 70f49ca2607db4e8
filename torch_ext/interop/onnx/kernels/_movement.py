"""Operators that rearrange values. Each says what is wrong with onnx2pytorch's."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy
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
_TIE = 1e-6  # ONNX Runtime takes a position this near to a half for one.
ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda at: (at.double() - 0.5 - _TIE).ceil(),
    "round_prefer_ceil": lambda at: (at.double() + 0.5 + _TIE).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


def setting(a: Attributes, name: str, input: Tensor | None, default: Any = None) -> Any:
    """What early opsets have as an attribute, later ones take as an input."""
    return a.get(name, default) if input is None else input.flatten().tolist()


def _gather(a: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    """Theirs takes a negative axis for 0."""
    return gathered(x, indices, a.get("axis", 0))


def _slice(a: Attributes, x: Tensor, *given: Tensor | None) -> Tensor:
    """Theirs indexes with a list, which PyTorch has deprecated."""
    starts, ends, axes, steps = (*given, None, None, None, None)[:4]
    firsts, lasts = setting(a, "starts", starts), setting(a, "ends", ends)
    dims = setting(a, "axes", axes, range(len(firsts)))
    strides = setting(a, "steps", steps, [1] * len(firsts))
    for dim, first, last, stride in zip(dims, firsts, lasts, strides, strict=True):
        x = sliced(x, dim, slice(max(first, -x.shape[dim]), last, stride))
    return x


def _split(a: Attributes, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    """Theirs keeps the sizes of its first call."""
    axis, count = a.get("axis", 0), a["outputs"]
    part = math.ceil(x.shape[axis] / count)
    even = [max(min(part, x.shape[axis] - index * part), 0) for index in range(count)]
    return tuple(x.split(setting(a, "split", sizes, even), axis))


def _pad(a: Attributes, x: Tensor, *given: Tensor | None) -> Tensor:
    """Theirs reflects only some dims."""
    pads, value, axes = (*given, None, None, None)[:3]
    flat, dims = setting(a, "pads", pads), setting(a, "axes", axes, range(x.dim()))
    widths = [(0, 0)] * x.dim()
    for dim, before, after in zip(dims, flat[: len(dims)], flat[len(dims) :], strict=True):
        widths[dim] = (before, after)
    value = torch.tensor(a["value"]) if "value" in a else value
    return padded(x, widths, a.get("mode", "constant"), value)


def _resize(a: Attributes, x: Tensor, *given: Tensor | None) -> Tensor:
    """Theirs ignores how positions are found and rounded."""
    is_old, is_linear = a["opset"] < 11, a.get("mode") == "linear"
    _, factors, shape = (*[None] * is_old, *given, None, None, None)[:3]
    scales, sizes = setting(a, "scales", factors, []), setting(a, "sizes", shape, [])
    if is_linear and not x.is_floating_point():
        raise TypeError(f"linear resizing needs a float input, got {x.dtype}")
    dims = a.get("axes", range(x.dim()))
    olds = [x.shape[dim] for dim in dims]
    scales = [new / old for new, old in zip(sizes, olds, strict=True)] if sizes else scales
    # The product is rounded to float32, in which 100 * 1.3 is 130.
    sizes = sizes or [int(numpy.float32(old * by)) for old, by in zip(olds, scales, strict=True)]
    if sizes == olds:  # ONNX Runtime copies the input then, whatever the scales.
        return x
    mode = a.get("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    for dim, old, new, scale in zip(dims, olds, sizes, scales, strict=True):
        if scale == 1:
            continue
        at = COORDINATES[mode](torch.arange(new, device=x.device), scale, old, new)
        at = at.clamp(0, old - 1)
        if is_linear:
            share = at.frac().reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim())).to(x.dtype)
            x = gathered(x, at.floor(), dim).lerp(gathered(x, at.ceil(), dim), share)
        else:
            usual = ("ceil" if scale < 1 else "floor") if is_old else "round_prefer_floor"
            x = gathered(x, ROUNDINGS[a.get("nearest_mode", usual)](at), dim)
    return x


def _unsqueeze(a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    """Theirs takes no scalar for one axis."""
    dims = setting(a, "axes", axes)
    all_dims = range(x.dim() + len(dims))
    for dim in sorted(all_dims[dim] for dim in dims):
        x = x.unsqueeze(dim)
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
    "Unsqueeze": _unsqueeze,
    "Upsample": _resize,
}
