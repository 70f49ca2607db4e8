"""The functions that LiteRT interpolates from tables for int16, and misses by several steps.

Each takes the operator's options, the grids of its input and output, and the input. It returns
the output's codes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_ext.interop.litert import _fixed_point
from torch_ext.interop.litert._fixed_point import ONE, Multiplier, divided, int16
from torch_ext.interop.litert._grid import Grid, nearest

_INTERVALS, _WIDTH = 512, 128  # which together cover int16
_PER_UNIT = 24  # entries of the sigmoid's table
Function = Callable[[Tensor], Tensor]


def _table(function: Function, low: float, width: float, scale: float) -> Tensor:
    """Each entry is moved by half of what interpolation would miss at the next midpoint."""
    step = torch.tensor(width / _INTERVALS)
    points = low + step * torch.arange(_INTERVALS + 1)
    ends, middles = (function(x) / scale for x in (points, points[:-1] + step / 2))
    starts = nearest(ends[:-1])
    missed = nearest((ends[1:] + starts) / 2) - nearest(middles)
    table = torch.cat([starts - nearest(missed / 2), nearest(ends[-1:])])
    return int16(table.nan_to_num(nan=ONE)).long()


def _looked_up(table: Tensor, codes: Tensor) -> Tensor:
    table, index = table.to(codes.device), (codes + ONE) // _WIDTH
    slope = (table[index + 1] - table[index]).to(torch.int16).long()
    return table[index] + (slope * (codes % _WIDTH) + _WIDTH // 2) // _WIDTH


def _interpolated(function: Function, source: Grid, target: Grid, x: Tensor) -> Tensor:
    low, width = (-ONE - source.zero) * source.scale, (2 * ONE - 1) * source.scale
    table = _table(function, low, width, target.scale * (2 * ONE - 1) / (2 * ONE))
    return _looked_up(table, source.steps(x).long() + source.zero)


def _exp(_: Any, source: Grid, target: Grid, x: Tensor) -> Tensor:
    return _interpolated(torch.exp, source, target, x)


def _log(_: Any, source: Grid, target: Grid, x: Tensor) -> Tensor:
    lowest = (-ONE - target.zero) * target.scale
    return _interpolated(lambda x: torch.where(x > 0, x.log(), lowest), source, target, x)


def _rsqrt(_: Any, source: Grid, target: Grid, x: Tensor) -> Tensor:
    highest = (ONE - 1 - target.zero) * target.scale
    return _interpolated(lambda x: torch.where(x > 0, x.rsqrt(), highest), source, target, x)


def _gelu(options: Any, source: Grid, target: Grid, x: Tensor) -> Tensor:
    gelu = partial(torch.nn.functional.gelu, approximate="tanh" if options.approximate else "none")
    return _interpolated(gelu, source, target, x)


def _softmax(options: Any, source: Grid, target: Grid, x: Tensor) -> Tensor:
    """One table has exp on [-10, 0], and another 1 / (1 + x) on [0, 1]."""
    codes, reach = source.steps(x).long(), 10
    rescale = Multiplier.of(source.scale * options.beta * (2 * ONE - 1) / reach)
    below_top = int16(rescale(codes - codes.amax(-1, True)) + ONE - 1)
    powers = _looked_up(_table(torch.exp, -reach, reach, 1 / ONE), below_top)
    total = powers.sum(-1, True)
    leading = 1 << (torch.frexp(total.double())[1].long() - 1)  # its highest bit
    fraction = int16(divided(total * 2 * ONE, leading) - 3 * ONE)
    inverse = _looked_up(_table(lambda x: 1 / (1 + x), 0, 1, 1 / ONE), fraction)
    return divided(powers * inverse, leading).clamp(0, ONE - 1)


def _sigmoid_above_half(source: Grid, x: Tensor, factor: int) -> Tensor:
    """Of factor * |x|, with 25 bits. The input's scale is first cut to 15 bits."""
    fraction, exponent = math.frexp(source.scale * 3 * 4096)
    shift = min(max(15 - exponent, 0), 31)
    multiplier = int(math.ldexp(fraction, exponent + shift))
    position = ((source.steps(x).long() * multiplier + (1 << shift >> 1)) >> shift).abs() * factor
    points = torch.arange(256, dtype=torch.float64, device=x.device) / _PER_UNIT
    # Each entry is raised by half of what its chords miss the curve by.
    value = points.sigmoid()
    table = ((value + value * (1 - value) * (2 * value - 1) / 16 / _PER_UNIT**2) * 2**16).round()
    table, index = table.long(), (position // 512).clamp(max=254)
    y = table[index] * 512 + (table[index + 1] - table[index]) * (position % 512)
    return torch.where(position < 255 * 512, y, (2**16 - 2 // factor) * 512)


def _is_power_of_two(grid: Grid, exponent: int) -> bool:
    """For some such scales, LiteRT takes its LSTM's functions."""
    return abs(math.log2(grid.scale) - exponent) < 1e-3


def _logistic(_: Any, source: Grid, target: Grid, x: Tensor) -> Tensor:
    if _is_power_of_two(source, -12):
        return _fixed_point.sigmoid(source.steps(x).long())
    upper = _sigmoid_above_half(source, x, 1)
    return (torch.where(x >= 0, upper, 2**25 - 1 - upper) + 512) // 1024


def _tanh(_: Any, source: Grid, target: Grid, x: Tensor) -> Tensor:
    if _is_power_of_two(source, -12) or _is_power_of_two(source, -11):
        return _fixed_point.tanh(int16(source.steps(x).long() * round(source.scale * 2**12)))
    return divided(_sigmoid_above_half(source, x, 2) - 2**24, 512) * x.detach().sign()


KERNELS: dict[str, Callable[..., Tensor]] = {
    "EXP": _exp,
    "GELU": _gelu,
    "LOG": _log,
    "LOGISTIC": _logistic,
    "RSQRT": _rsqrt,
    "SOFTMAX": _softmax,
    "TANH": _tanh,
}
