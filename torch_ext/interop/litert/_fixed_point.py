"""LiteRT's fixed-point arithmetic, on int64 tensors.

A recurrent layer feeds each rounding back, so only the very same bits stay within a step of it.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy
import torch
from numpy import ndarray
from torch import Tensor

ONE = 2**15  # in the format of the gates' values


class Multiplier(NamedTuple):
    """A real factor as a mantissa of 31 bits and two shifts."""

    mantissa: Tensor
    left: Tensor
    right: Tensor

    @classmethod
    def of(cls, factor: Tensor | float) -> "Multiplier":
        fraction, exponent = torch.frexp(torch.as_tensor(factor).double())
        exponent = exponent.long()
        mantissa = (fraction * 2**31).round().long()
        return cls(mantissa, exponent.clamp(0, 31), (-exponent).clamp(0, 62))

    def __call__(self, x: Tensor) -> Tensor:
        """It rounds twice: the product's upper half, and then the shift."""
        mantissa, left, right = (each.to(x.device) for each in self)
        x = (x * (1 << left)).clamp(-(2**31), 2**31 - 1)
        return divided((x * mantissa + 2**30) // 2**31, 1 << right)


def divided(x: Tensor, divisor: Tensor | int) -> Tensor:
    """Halves go away from zero."""
    return (x.abs() + divisor // 2) // divisor * x.sign()


def int16(x: Tensor) -> Tensor:
    return x.clamp(-ONE, ONE - 1)


def sigmoid(x: Tensor) -> Tensor:
    """Of int16 numbers with 3 integer bits."""
    return torch.from_numpy(_sigmoid_table()).to(x.device)[x + ONE]


def tanh(x: Tensor, integer_bits: int = 3) -> Tensor:
    return torch.from_numpy(_tanh_table(integer_bits)).to(x.device)[x + ONE]


# The tables are arrays, which no tracing or autograd mode can leave its mark on.
_CODES = numpy.arange(-ONE, ONE)


@cache
def _sigmoid_table() -> ndarray:
    upper = _saturated(2 * _reciprocal(_exp(-abs(_CODES), 3)))
    return numpy.select([_CODES > 0, _CODES < 0], [upper, ONE - 1 - upper], ONE // 2)


@cache
def _tanh_table(integer_bits: int) -> ndarray:
    """tanh(x) = 2 / (1 + exp(-2 x)) - 1"""
    upper = _saturated(4 * (_reciprocal(_exp(-abs(_CODES), integer_bits + 1)) - ONE // 4))
    return upper * numpy.sign(_CODES)


def _exp(x: ndarray, integer_bits: int) -> ndarray:
    """Of x <= 0: a series about -1/8 for the last quarter, and a factor for each other bit."""
    fraction_bits = 15 - integer_bits
    quarter = 1 << (fraction_bits - 2)
    last = x % quarter - quarter
    t = _saturated(last << integer_bits) + ONE // 8
    square = _product(t, t)
    cubic = _product(_shifted(_product(square, square), 2) + _product(square, t), _code(1 / 3))
    centre = _code(math.exp(-1 / 8))
    y = _saturated(centre + _product(centre, t + _shifted(cubic + square, 1)))
    for power in range(-2, min(integer_bits, 5)):
        has_bit = (last - x) & (1 << (fraction_bits + power))
        y = numpy.where(has_bit, _product(y, _code(math.exp(-(2.0**power)))), y)
    if integer_bits > 5:
        y = numpy.where(x < -(32 << fraction_bits), 0, y)
    return numpy.where(x == 0, ONE - 1, y)


def _reciprocal(x: ndarray) -> ndarray:
    """2 / (1 + x) with 2 integer bits, by three of Newton's steps."""
    half = (x + ONE) // 2
    y = _code(48 / 17 / 4) + _product(half, _code(-32 / 17 / 4))
    for _ in range(3):
        y = y + _saturated(4 * _product(y, ONE // 4 - _product(half, y)))
    return y


def _code(real: float) -> int:
    return round(real * ONE)


def _product(a: ndarray | int, b: ndarray | int) -> ndarray:
    return (numpy.multiply(a, b) + ONE // 2) >> 15


def _shifted(x: ndarray, bits: int) -> ndarray:
    return numpy.sign(x) * ((abs(x) + (1 << bits - 1)) >> bits)


def _saturated(x: ndarray) -> ndarray:
    return x.clip(-ONE, ONE - 1)
