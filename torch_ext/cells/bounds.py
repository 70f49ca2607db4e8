"""Clips, and what the kernels make of a setting that their number type cannot hold."""

import torch
from torch import Tensor


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    """Has slope 1 at the bounds themselves, on which versions of torch.clamp disagree."""
    return torch.where(x < low, low, torch.where(x > high, high, x))


def clip(x: Tensor, limit: float) -> Tensor:
    """A limit of zero means none."""
    limit = stays_positive(limit, x)
    return clamp(x, -limit, limit) if 0 < limit <= torch.finfo(x.dtype).max else x


def stays_positive(value: float, like: Tensor) -> float:
    """Rounded to zero, it would be divided by."""
    return max(value, torch.finfo(like.dtype).tiny) if value > 0 else value
