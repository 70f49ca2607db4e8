"""Reductions over features, and the norms that are made of them."""

import math
from typing import Any

import torch
from torch import Tensor, where

from torch_ext.program.rules.table import rule, rules


def _dims(x: Tensor, dim: Any) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return [each % x.dim() for each in dims] if x.dim() else []


def _count(x: Tensor, dim: Any) -> int:
    return math.prod(x.shape[each] for each in _dims(x, dim))


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return x.sum(_dims(x, dim), keepdim, dtype=dtype) / _count(x, dim)


def _var(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    centred, correction = x - _mean(x, dim, True), 1 if correction is None else correction
    return (centred * centred).sum(_dims(x, dim), keepdim) / max(_count(x, dim) - correction, 0)


def _var_mean(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    return _var(x, dim, correction, keepdim), _mean(x, dim, keepdim)


def _std_mean(*args: Any, **kwargs: Any) -> Any:
    variance, mean = _var_mean(*args, **kwargs)
    return variance.sqrt(), mean


def _amin(x: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    if x.is_signed():
        return -(-x).amax(dim, keepdim)
    return _amin(x.long(), dim, keepdim).to(x.dtype)


def _argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The first of equals, as in torch, where NaN is the greatest."""
    x, dim = (x.flatten(), 0) if dim is None else (x, dim % x.dim())
    count = x.shape[dim]
    places = torch.arange(count, device="cpu").view([count] + [1] * (x.dim() - 1 - dim))
    return where((x == x.amax(dim, True)) | (x != x), places, count).amin(dim, keepdim)


def _max(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return x.amax() if dim is None else (x.amax(dim, keepdim), _argmax(x, dim, keepdim))


def _min(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return x.amin() if dim is None else (x.amin(dim, keepdim), x.argmin(dim, keepdim))


def _softmax(x: Tensor, dim: int, _: Any = None) -> Tensor:
    powers = (x - x.amax(dim, True)).exp()
    return powers * powers.sum(dim, True).reciprocal()


def _log_softmax(x: Tensor, dim: int, _: Any) -> Tensor:
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


rules(
    mean=_mean,
    var=_var,
    var_mean=_var_mean,
    std=lambda *args, **kwargs: _var(*args, **kwargs).sqrt(),
    std_mean=_std_mean,
    amin=_amin,
    max=lambda x, *rest: torch.maximum(x, *rest) if _is_pair(rest) else _max(x, *rest),
    min=lambda x, *rest: torch.minimum(x, *rest) if _is_pair(rest) else _min(x, *rest),
    argmax=_argmax,
    argmin=lambda x, *rest: _argmax(-x if x.is_signed() else -x.long(), *rest),
    any=lambda x, dim=None, keepdim=False: x.bool().amax(_dims(x, dim), keepdim),
    all=lambda x, dim=None, keepdim=False: ~(x == 0).amax(_dims(x, dim), keepdim),
    count_nonzero=lambda x, dim=None: (x != 0).sum(_dims(x, dim)),
    _softmax=_softmax,
    _safe_softmax=lambda x, dim: where(x.amax(dim, True) == -math.inf, 0, _softmax(x, dim)),
    _softmax_backward_data=lambda grad, y, dim, _: y * (grad - (grad * y).sum(dim, True)),
    _log_softmax=_log_softmax,
    _log_softmax_backward_data=lambda grad, y, dim, _: grad - y.exp() * grad.sum(dim, True),
)


def _is_pair(rest: Any) -> bool:
    return bool(rest) and isinstance(rest[0], Tensor)


@rule("logsumexp")
def _logsumexp(x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    dims = _dims(x, dim)
    shift = x.amax(dims, True)
    shift = where(shift.isinf(), 0, shift)
    result = (x - shift).exp().sum(dims, True).log() + shift
    return result if keepdim else result.squeeze(dims)


@rule("linalg_vector_norm", "norm")
def _norm(
    x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    x, dims, ord = x.to(dtype or x.dtype), _dims(x, dim), 2 if ord is None else ord
    if math.isinf(ord):
        return x.abs().amax(dims, keepdim) if ord > 0 else x.abs().amin(dims, keepdim)
    if ord == 0:
        return (x != 0).to(x.dtype).sum(dims, keepdim)
    return (x if ord == 2 else x.abs()).pow(ord).sum(dims, keepdim).pow(1 / ord)


@rule("native_layer_norm")
def _layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    dims = range(-len(shape), 0)
    variance, mean = _var_mean(x, dims, 0, True)
    scale = (variance + eps).rsqrt()
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype), mean, scale


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Any,
    mean: Tensor,
    scale: Tensor,
    weight: Any,
    _: Any,
    wanted: Any,
) -> Any:
    dims, leading = range(-len(shape), 0), list(range(x.dim() - len(shape)))
    normal, d_normal = (x - mean) * scale, grad if weight is None else grad * weight
    along = _mean(d_normal * normal, dims, True)
    d_x = (normal * -along + d_normal - _mean(d_normal, dims, True)) * scale
    d_weight = (grad * normal).sum(leading) if wanted[1] else None
    return d_x if wanted[0] else None, d_weight, grad.sum(leading) if wanted[2] else None
