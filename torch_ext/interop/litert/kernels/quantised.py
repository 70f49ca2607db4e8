"""Runs a kernel as LiteRT does on quantised tensors, whose values stay real numbers here."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext.interop.litert import kernels
from torch_ext.interop.litert._fixed_point import Multiplier
from torch_ext.interop.litert._grid import Grid, Type, round_rows, straight_through
from torch_ext.interop.litert._operands import PRODUCTS
from torch_ext.interop.litert.kernels import _movement, _tables

# These work on the codes, and look at no scale or zero point.
_BLIND = {"CAST", "FLOOR_DIV", "FLOOR_MOD", "NEG", "ZEROS_LIKE"}
_ORDERS = {"GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"}  # are blind in int16 alone
_COMPARISONS = {*_ORDERS, "EQUAL", "NOT_EQUAL"}
# These copy codes, which shows only where their tensors differ in grid.
_COPYING = {"MAXIMUM", "MINIMUM", "SELECT", "SELECT_V2", *_movement.KERNELS} - _BLIND - {"SHAPE"}
# These also take 8-bit and 16-bit integers that are not quantised.
WITHOUT_SCALES = {
    *(*_BLIND, *_COMPARISONS, *_COPYING, "SHAPE", "ABS", "ADD", "SUB"),
    *("ARG_MAX", "REDUCE_MAX", "REDUCE_MIN"),
}
_AT_ZERO = {"LOG": -math.inf, "RSQRT": math.inf, "SQRT": 0.0}  # where the slope is infinite
_LARGEST_EXPONENT = 80  # Any grid saturates before float32 overflows.


def integer(
    kind: str,
    options: Any,
    sources: Sequence[Grid | None],
    stored: Sequence[int],
    targets: Sequence[Type],
    *inputs: Any,
) -> Any:
    """`stored` has the positions of the weights, which training moves off their grids."""
    values = list(inputs)
    for position in stored:
        values[position] = sources[position].round(values[position])  # type: ignore[union-attr]
    if _is_on_codes(kind, sources, targets):
        # What a copying operator pads with is the output's zero.
        zero = getattr(targets[0], "zero", 0) if kind in _COPYING else 0
        values = [_codes(x, g) - zero if g else x for x, g in zip(values, sources, strict=True)]
        moved = [y + zero if zero else y for y in _tuple(kernels.run(kind, options, *values))]
        return tuple(_from_codes(*each) for each in zip(moved, targets, strict=True))
    if kind in _COMPARISONS:
        values = [_coarse(x, g) if g else x for x, g in zip(values, sources, strict=True)]
    results = _tuple(_on_reals(kind, options, values))
    if kind in _tables.KERNELS and sources[0] and sources[0].dtype == torch.int16:
        codes = _tables.KERNELS[kind](options, sources[0], targets[0], values[0])
        results = (straight_through(targets[0].dequantise(codes), results[0]),)  # type: ignore[union-attr]
    return tuple(
        target.round(y) if isinstance(target, Grid) else kernels.converted(y, target)
        for y, target in zip(results, targets, strict=True)
    )


def hybrid(kind: str, options: Any, asymmetric: bool, *inputs: Any) -> Tensor:
    """Rounds each row of a product's data, or each image of a convolution's."""
    values, at = list(inputs), PRODUCTS[kind][0]
    x = values[at]
    if kind == "BATCH_MATMUL":
        rounded = round_rows(x.mT, asymmetric).mT if options.adjX else round_rows(x, asymmetric)
    else:
        rows = x.reshape(-1, values[1].shape[1]) if kind == "FULLY_CONNECTED" else x.flatten(1)
        rounded = round_rows(rows, asymmetric).reshape(x.shape)
    values[at] = rounded
    return kernels.run(kind, options, *values)


def _tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def _is_on_codes(kind: str, sources: Sequence[Grid | None], targets: Sequence[Type]) -> bool:
    grids = [grid for grid in sources if grid]
    dtypes = {grid.dtype for grid in grids}
    if kind == "CONCATENATION" and dtypes == {torch.uint8}:  # which alone is rescaled
        return False
    if kind in _COPYING and not any(isinstance(grid.scale, Tensor) for grid in grids):
        return len({*grids, *targets}) > 1
    return kind in _BLIND or (kind in _ORDERS and dtypes == {torch.int16})


def _on_reals(kind: str, options: Any, values: list[Any]) -> Any:
    if kind in _AT_ZERO:
        defined = values[0] > 0
        y = kernels.run(kind, options, torch.where(defined, values[0], 1))
        return torch.where(defined, y, _AT_ZERO[kind])
    if kind == "EXP":
        return kernels.run(kind, options, values[0].clamp(max=_LARGEST_EXPONENT))
    return kernels.run(kind, options, *values)


def _coarse(x: Tensor, grid: Grid) -> Tensor:
    """LiteRT compares quantised values in steps of 1/256."""
    return Multiplier.of(grid.scale)(grid.steps(x).long() * 256)


def _codes(x: Tensor, grid: Grid) -> Tensor:
    return straight_through(grid.steps(x) + grid.zero, x / grid.scale)


def _from_codes(codes: Tensor, target: Type) -> Tensor:
    if not isinstance(target, Grid):
        return kernels.converted(codes, target)
    real = target.dequantise(kernels.converted(codes.detach(), target.dtype))
    return straight_through(real, codes * target.scale) if codes.is_floating_point() else real
