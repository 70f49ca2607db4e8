"""Activations, and their backward operations, which decide the slopes at ties."""

import math
from typing import Any

import torch
from torch import Tensor, where

from torch_ext.program.rules.table import rule, rules

_GELU_RATE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_SIXTH = 0.1666666716337204  # torch takes it in float32 for every dtype


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


def _softplus_backward(grad: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    power = (x * beta).exp()
    return where(x * beta > threshold, grad, grad * power / (power + 1))


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, rate: float = 1) -> Tensor:
    return where(x > 0, x * scale, (x * rate).expm1() * (alpha * scale))


def _mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = x.exp().log1p().tanh()
    return grad * (gate + x * x.sigmoid() * (1 - gate * gate))


def _shrink_backward(grad: Tensor, x: Tensor, lambd: float) -> Tensor:
    return where(x.abs() <= lambd, 0, grad)


rules(
    threshold=lambda x, threshold, value: where(x <= threshold, value, x),
    threshold_backward=lambda grad, x, threshold: where(x <= threshold, 0, grad),
    leaky_relu=lambda x, slope=0.01: where(x > 0, x, x * slope),
    leaky_relu_backward=lambda grad, x, slope, _: where(x > 0, grad, grad * slope),
    _prelu_kernel=lambda x, slope: where(x > 0, x, x * slope),
    _prelu_kernel_backward=lambda grad, x, slope: (
        where(x > 0, grad, grad * slope),
        where(x > 0, 0, x * grad),
    ),
    hardtanh=lambda x, low=-1, high=1: x.clamp(low, high),
    hardtanh_backward=lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad),
    hardsigmoid=lambda x: (x + 3).clamp(0, 6) / 6,
    hardsigmoid_backward=lambda grad, x: where(x.abs() < 3, grad * _SIXTH, 0),
    hardswish=lambda x: x * (x + 3).clamp(0, 6) / 6,
    hardswish_backward=lambda grad, x: where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad)),
    hardshrink=lambda x, lambd=0.5: where(x.abs() <= lambd, 0, x),
    hardshrink_backward=_shrink_backward,
    softshrink=lambda x, lambd=0.5: x - x.clamp(-lambd, lambd),
    softshrink_backward=_shrink_backward,
    softplus=_softplus,
    softplus_backward=_softplus_backward,
    elu=_elu,
    celu=lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    silu=lambda x: x * x.sigmoid(),
    silu_backward=lambda grad, x: grad * x.sigmoid() * (1 + x * (1 - x.sigmoid())),
    mish=lambda x: x * x.exp().log1p().tanh(),
    mish_backward=_mish_backward,
    log_sigmoid_forward=lambda x: (x.clamp_max(0) - (-x.abs()).exp().log1p(), x.new_empty(0)),
    log_sigmoid_backward=lambda grad, x, _: grad * (-x).sigmoid(),
)


@rule("elu_backward")
def _elu_backward(
    grad: Tensor, alpha: float, scale: float, rate: float, is_result: bool, x: Tensor
) -> Tensor:
    below = x + alpha * scale if is_result else (x * rate).exp() * (alpha * scale)
    return grad * where(x <= 0, below * rate, scale)


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    """Twice the share of x that passes, less one."""
    if approximate == "tanh":
        return ((x + x * x * x * _GELU_CUBIC) * _GELU_RATE).tanh()
    return (x * math.sqrt(0.5)).erf()


@rule("gelu")
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return x * 0.5 * (_gelu_gate(x, approximate) + 1)


@rule("gelu_backward")
def _gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = (1 - gate * gate) * (x * x * (3 * _GELU_CUBIC) + 1)
    else:
        slope = (x * x * -0.5).exp()
    return grad * 0.5 * (gate + 1 + x * slope * _GELU_RATE)


@rule("glu")
def _glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


@rule("glu_backward")
def _glu_backward(grad: Tensor, x: Tensor, dim: int) -> Any:
    value, gate = x.chunk(2, dim)
    d_gate = torch.ops.aten.sigmoid_backward(grad * value, gate.sigmoid())
    return torch.cat([grad * gate.sigmoid(), d_gate], dim)
