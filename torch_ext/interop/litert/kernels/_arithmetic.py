"""Products, reductions and elementwise functions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_WITHOUT_OPTIONS: dict[str, Callable[..., Tensor]] = {
    "ABS": torch.abs,
    "ADD": torch.add,
    "ADD_N": lambda *terms: torch.stack(terms).sum(0),
    "COS": torch.cos,
    "DEQUANTIZE": lambda x: x,
    "DIV": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "ELU": functional.elu,
    "EQUAL": torch.eq,
    "EXP": torch.exp,
    "FLOOR": torch.floor,
    "FLOOR_DIV": torch.floor_divide,
    "FLOOR_MOD": torch.remainder,
    "GREATER": torch.gt,
    "GREATER_EQUAL": torch.ge,
    "HARD_SWISH": functional.hardswish,
    "L2_NORMALIZATION": partial(functional.normalize, dim=-1, eps=1e-6),
    "LESS": torch.lt,
    "LESS_EQUAL": torch.le,
    "LOG": torch.log,
    "LOG_SOFTMAX": partial(torch.log_softmax, dim=-1),
    "LOGICAL_AND": torch.logical_and,
    "LOGICAL_NOT": torch.logical_not,
    "LOGICAL_OR": torch.logical_or,
    "LOGISTIC": torch.sigmoid,
    "MAXIMUM": torch.maximum,
    "MINIMUM": torch.minimum,
    "MUL": torch.mul,
    "NEG": torch.neg,
    "NOT_EQUAL": torch.ne,
    "POW": torch.pow,
    "PRELU": lambda x, slope: torch.where(x >= 0, x, slope * x),
    "QUANTIZE": lambda x: x,
    "RELU": torch.relu,
    "RELU6": functional.relu6,
    "RELU_0_TO_1": lambda x: x.clamp(0, 1),
    "RELU_N1_TO_1": functional.hardtanh,
    "RSQRT": torch.rsqrt,
    # A condition of one dim picks whole rows.
    "SELECT": lambda c, a, b: torch.where(c.reshape(c.shape + (1,) * (a.dim() - c.dim())), a, b),
    "SELECT_V2": torch.where,
    "SIN": torch.sin,
    "SQRT": torch.sqrt,
    "SQUARE": torch.square,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b).square(),
    "SUB": torch.sub,
    "TANH": torch.tanh,
}


def _mean(x: Tensor, dims: list[int], keep: bool) -> Tensor:
    if x.is_floating_point():
        return x.mean(dims, keep)
    return x.sum(dims, keep).div(math.prod(x.shape[dim] for dim in dims), rounding_mode="trunc")


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "MEAN": _mean,
    "REDUCE_MAX": torch.amax,
    "REDUCE_MIN": torch.amin,
    "SUM": torch.sum,
}


def _ignoring_options(function: Callable[..., Tensor], options: Any, *inputs: Tensor) -> Tensor:
    return function(*inputs)


def _reduce(function: Callable[..., Tensor], options: Any, x: Tensor, axes: Tensor) -> Tensor:
    dims = sorted({axis % x.dim() for axis in axes.flatten().tolist()}) if x.dim() else []
    return function(x, dims, options.keepDims) if dims else x


def _fully_connected(options: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x if options.keepNumDims else x.reshape(-1, weight.shape[1])
    return functional.linear(rows, weight, bias)


def _batch_matmul(options: Any, a: Tensor, b: Tensor) -> Tensor:
    return (a.mT if options.adjX else a) @ (b.mT if options.adjY else b)


KERNELS: dict[str, Callable[..., Any]] = {
    **{kind: partial(_ignoring_options, each) for kind, each in _WITHOUT_OPTIONS.items()},
    **{kind: partial(_reduce, each) for kind, each in _REDUCTIONS.items()},
    "ARG_MAX": lambda _, x, axis: (x.byte() if x.dtype == torch.bool else x).argmax(int(axis)),
    "BATCH_MATMUL": _batch_matmul,
    "FULLY_CONNECTED": _fully_connected,
    "GELU": lambda o, x: functional.gelu(x, approximate="tanh" if o.approximate else "none"),
    "LEAKY_RELU": lambda options, x: functional.leaky_relu(x, options.alpha),
    "SOFTMAX": lambda options, x: (options.beta * x).softmax(-1),
}
