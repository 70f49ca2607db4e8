"""Arithmetic, comparisons, logic and rounding."""

import math
from typing import Any

import torch
from torch import Tensor, where

from torch_ext.program.refusals import NOT_FUSED, Refusal
from torch_ext.program.rules.table import real, rule, rules, tensor


def _mm(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[1] != b.shape[0]:  # or the error would be about a bmm that the user never wrote
        raise RuntimeError(
            f"mat1 and mat2 shapes cannot be multiplied: mat1 has {a.shape[1]} columns, and mat2 "
            f"has {b.shape[0]} rows"
        )
    return torch.bmm(a[None], b[None])[0]


rules(
    neg=lambda x: x * -1,
    sgn=torch.sign,
    rsub=lambda x, other, alpha=1: torch.sub(tensor(other, x), x, alpha=alpha),
    reciprocal=lambda x: torch.div(tensor(1, x), x),
    rsqrt=lambda x: x.sqrt().reciprocal(),
    ceil=lambda x: -(-x).floor(),
    frac=lambda x: x - x.trunc(),
    exp2=lambda x: torch.pow(2.0, x),
    log2=lambda x: x.log() / math.log(2),
    log10=lambda x: x.log() / math.log(10),
    tan=lambda x: x.sin() / x.cos(),
    atan=lambda x: torch.atan2(real(x), tensor(1, real(x))),
    sinh=lambda x: (x.expm1() - (-x).expm1()) * 0.5,
    cosh=lambda x: (x.exp() + (-x).exp()) * 0.5,
    atanh=lambda x: (x.log1p() - (-x).log1p()) * 0.5,
    hypot=lambda a, b: (a * a + b * b).sqrt(),
    xlogy=lambda a, b: where((tensor(a, b) == 0) & (tensor(b, a) == b), 0, a * tensor(b, a).log()),
    gt=lambda a, b: torch.lt(tensor(b, a), a),
    ge=lambda a, b: torch.le(tensor(b, a), a),
    isnan=lambda x: x != x,
    isinf=lambda x: x.abs() == math.inf,
    isposinf=lambda x: x == math.inf,
    isneginf=lambda x: x == -math.inf,
    heaviside=lambda x, at_zero: where(x == 0, at_zero, (x > 0).to(x.dtype)),
    fmax=lambda a, b: where((a >= b) | b.isnan(), a, b),
    fmin=lambda a, b: where((a <= b) | b.isnan(), a, b),
    logical_not=lambda x: x == 0,
    logical_and=lambda a, b: a.bool() * b.bool(),
    logical_or=lambda a, b: torch.maximum(a.bool(), b.bool()),
    logical_xor=lambda a, b: a.bool() != b.bool(),
    masked_fill=lambda x, mask, value: where(mask, tensor(value, x).to(x.dtype), x),
    fill=lambda x, value: torch.empty_like(x).copy_(tensor(value, x)),
    zero=torch.zeros_like,
    addcmul=lambda x, a, b, value=1: x + value * a * b,
    addcdiv=lambda x, a, b, value=1: x + value * a / b,
    floor_divide=lambda a, b: torch.div(a, b, rounding_mode="floor"),
    mm=_mm,
    mv=lambda a, b: torch.mm(a, b[:, None])[:, 0],
    dot=lambda a, b: (a * b).sum(),
    addmm=lambda x, a, b, beta=1, alpha=1: _scaled_sum(x, torch.mm(a, b), beta, alpha),
    addmv=lambda x, a, b, beta=1, alpha=1: _scaled_sum(x, torch.mv(a, b), beta, alpha),
    baddbmm=lambda x, a, b, beta=1, alpha=1: _scaled_sum(x, torch.bmm(a, b), beta, alpha),
)


def _scaled_sum(x: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    return product * alpha + x * beta if beta else product * alpha


@rule("add")
def _add(a: Any, b: Any, alpha: float = 1) -> Any:
    if torch.result_type(a, b) == torch.bool:
        return torch.maximum(a, tensor(b, a))
    return NotImplemented if alpha == 1 else torch.add(a, b * alpha)


@rule("sub")
def _sub(a: Any, b: Any, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else torch.sub(a, b * alpha)


@rule("div")
def _div(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return NotImplemented
    dtype, a, b = torch.result_type(a, b), real(tensor(a, b)), real(tensor(b, a))
    if rounding_mode == "trunc" and dtype.is_floating_point:
        return (a / b).trunc()
    # Through the remainder, since a quotient may round up to a whole number.
    rest = torch.fmod(a, b)
    quotient = ((a - rest) / b).round()
    if rounding_mode == "floor":
        quotient = where(_opposes(rest, b), quotient - 1, quotient)
    return where(b == 0, a / b, quotient).to(dtype)


def _opposes(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@rule("fmod")
def _fmod(a: Any, b: Any) -> Any:
    dtype = torch.result_type(a, b)
    return NotImplemented if dtype.is_floating_point else torch.fmod(real(a), b).to(dtype)


@rule("remainder")
def _remainder(a: Any, b: Any) -> Tensor:
    a, b = tensor(a, b), tensor(b, a)
    rest = torch.fmod(a, b)
    return where(_opposes(rest, b), rest + b, rest)


@rule("pow")
def _pow(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Tensor) or not isinstance(x, Tensor):
        return NotImplemented
    x = x.to(torch.result_type(x, exponent))
    if exponent == 0:
        return torch.ones_like(x)
    if exponent in (-0.5, -1, -2, -3) and x.is_floating_point():
        return x.pow(-exponent).reciprocal()
    if exponent in (1, 2, 3, 4):
        return x * 1 if exponent == 1 else x.pow(exponent - 1) * x
    return x.sqrt() if exponent == 0.5 else NotImplemented


@rule("round")
def _round(x: Tensor, decimals: int = 0) -> Any:
    scale = 10.0 ** abs(decimals)
    if decimals == 0:
        return NotImplemented
    return (x * scale).round() / scale if decimals > 0 else (x / scale).round() * scale


@rule("clamp")
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else x.clamp_min(min)
    return x if max is None else x.clamp_max(max)


@rule("lerp")
def _lerp(a: Tensor, b: Tensor, weight: Any) -> Tensor:
    # From the nearer end, so that a weight of 1 gives b exactly.
    weight, gap = tensor(weight, a), b - a
    return where(weight.abs() < 0.5, a + weight * gap, b + (weight - 1) * gap)


@rule("logaddexp")
def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return where(a.isinf() & (a == b), a, torch.maximum(a, b) + (-(a - b).abs()).exp().log1p())


@rule("logit")
def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = x if eps is None else x.clamp(eps, 1 - eps)
    return (x / (1 - x)).log()


@rule("logit_backward")
def _logit_backward(grad: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    low, outside = (0.0, math.nan) if eps is None else (eps, 0.0)
    return where((x < low) | (x > 1 - low), outside, grad / (x * (1 - x)))


@rule("nan_to_num")
def _nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    largest = torch.finfo(real(x).dtype).max
    x = where(x.isnan(), nan or 0, x)
    x = where(x == math.inf, largest if posinf is None else posinf, x)
    return where(x == -math.inf, -largest if neginf is None else neginf, x)


def _bitwise(name: str) -> None:
    @rule(f"bitwise_{name}")
    def on_bools(*args: Any) -> Tensor:
        if name == "and" and type(bit := args[1]) is int and bit > 0 and bit.bit_count() == 1:
            return args[0] // bit % 2 * bit
        if torch.result_type(args[0], args[-1]) != torch.bool:
            raise Refusal(f"uses bitwise_{name} on integers, which is not fused", NOT_FUSED)
        return getattr(torch, f"logical_{name}")(*(tensor(each, args[0]) for each in args))


for _name in ("and", "or", "xor", "not"):
    _bitwise(_name)


def _quantised(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    codes = (x * (1 / scale)).round() + zero
    return (where(codes >= low, codes.clamp_max(high), low) - zero) * scale, (codes >= low) & (
        codes <= high
    )


rule("fake_quantize_per_tensor_affine_cachemask")(_quantised)


@rule("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def _switchable(x: Tensor, scale: Tensor, zero: Tensor, on: Tensor, low: int, high: int) -> Any:
    values, passes = _quantised(x, scale.view(()), zero.view(()), low, high)
    return where(on.view(()) != 0, values, x), passes | (on.view(()) == 0)


@rule("fake_quantize_per_channel_affine_cachemask")
def _per_channel(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int) -> Any:
    shape = [-1] + [1] * (x.dim() - 1 - axis % x.dim())
    return _quantised(x, scale.view(shape), zero.view(shape), low, high)
