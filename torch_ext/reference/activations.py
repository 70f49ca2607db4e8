from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_ext._activations import unpack
from torch_ext.cells.bounds import clamp, stays_positive
from torch_ext.cells.cell import Function


def _elu(x: Tensor, scale: float, rate: float = 1.0) -> Tensor:
    return torch.where(x > 0, x, scale * torch.expm1(rate * torch.where(x > 0, 0, x)))


def _softplus(x: Tensor) -> Tensor:
    return F.softplus(x, threshold=40)


_FORMULAS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "identity": lambda x, a, b: x,
    "linear": lambda x, a, b: a * x + b,
    "relu": lambda x, a, b: x.relu(),
    "leaky_relu": lambda x, a, b: torch.where(x <= 0, a * x, x),
    "thresholded_relu": lambda x, a, b: torch.where(x <= a, 0, x),
    "sigmoid": lambda x, a, b: x.sigmoid(),
    "hard_sigmoid": lambda x, a, b: clamp(a * x + b, 0, 1),
    "tanh": lambda x, a, b: x.tanh(),
    "scaled_tanh": lambda x, a, b: a * (b * x).tanh(),
    "elu": lambda x, a, b: _elu(x, a),
    "scaled_elu": lambda x, a, b: b * _elu(x, a),
    "celu": lambda x, a, b: _elu(x, a, 1 / a),
    "softsign": lambda x, a, b: x / (1 + x.abs()),
    "softplus": lambda x, a, b: _softplus(a * x) / a,
    "parametric_softplus": lambda x, a, b: a * _softplus(b * x),
    "shrink": lambda x, a, b: torch.where(x.abs() <= b, 0, torch.where(x < -b, x + a, x - a)),
    "gelu": lambda x, a, b: F.gelu(x),
    "relu1": lambda x, a, b: clamp(x, -1, 1),
    "relu6": lambda x, a, b: clamp(x, 0, 6),
}


def _apply(name: str, alpha: float, beta: float, x: Tensor) -> Tensor:
    return _FORMULAS[name](x, stays_positive(alpha, x), beta)


def decode(triples: Sequence[float] | None, direction: int, *usual: str) -> list[Function]:
    """One direction's functions from an op's (kind, alpha, beta) triples, or the usual ones."""
    if triples is None:
        return [partial(_apply, name, 0.0, 0.0) for name in usual]
    own = unpack(triples)[len(usual) * direction :][: len(usual)]
    return [partial(_apply, *triple) for triple in own]
