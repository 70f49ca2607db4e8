"""Layer norm, as a piece that any cell can use."""

from math import inf
from numbers import Integral
from typing import Any

import numpy
from torch import Tensor
from torch.nn.functional import linear

from torch_ext._checks import KindError, is_number
from torch_ext.cells.bounds import stays_positive
from torch_ext.cells.operator import Call, Weight, Weights

BA_EPS, NNAPI_EPS = 1e-5, 1e-8


def is_ba(layer: Any) -> bool:
    return layer.layer_norm == "ba"


BA_WEIGHTS = (
    Weight("weight_ln_ih", ("sums",), is_ba, fill=1.0),
    Weight("weight_ln_hh", ("sums",), is_ba, fill=1.0),
)


def checked_form(value: Any, forms: list[bool | str]) -> bool | str:
    """A module's `layer_norm`: False, or one of the forms that its cell has."""
    if not isinstance(value, (str, Integral, numpy.bool_)) or value not in (False, *forms):
        raise KindError(f"layer_norm must be one of {[False, *forms]}, got {value!r}")
    return value if isinstance(value, str) else bool(value)


def checked_eps(layer: Any) -> float:
    eps = layer.layer_norm_eps
    if not (is_number(eps) and 0 < eps < inf):
        raise ValueError(f"layer_norm_eps must be a positive number or None, got {eps!r}")
    if not layer.layer_norm:
        raise ValueError("layer_norm_eps needs a layer_norm, got False")
    return float(eps)


def normalise(x: Tensor, eps: float) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + stays_positive(eps, x)).sqrt()


def product(call: Call, w: Weights, side: str, x: Tensor) -> Tensor:
    """The product of side "ih" or "hh", without its bias, and with Ba's norm if there is a gain."""
    sums, gain = linear(x, w[f"weight_{side}"]), w[f"weight_ln_{side}"]
    return sums if gain is None else gain * normalise(sums, call.layer_norm_eps or BA_EPS)
