"""Draws the masks of recurrent dropout and zoneout from torch's generator."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ext._compat import transforms_active
from torch_ext._in_step import in_step

_LEVELS = 2**15


def dropout_mask(rate: float, shape: Sequence[int], device: torch.device) -> Tensor:
    """True keeps a unit."""
    return torch.rand(shape, dtype=torch.float32, device=device) >= rate


def zoneout_mask(rates: Sequence[float], shape: Sequence[int], device: torch.device) -> Tensor:
    """A byte for each unit and step, whose bit k says that state k keeps its old value."""
    mask = torch.zeros(shape, dtype=torch.uint8, device=device)
    for bit, rate in enumerate(rates):
        if rate > 0:
            mask = mask.add(_coins(rate, shape, device), alpha=1 << bit)
    return mask


def _coins(rate: float, shape: Sequence[int], device: torch.device) -> Tensor:
    """Four from each random number, since the CPU's generator is slow beside a step."""
    # Neither a step program nor ONNX has such a view.
    if in_step() or (torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export()):
        return ~dropout_mask(rate, shape, device)
    *leading, width = shape
    words = torch.randint(2**63 - 1, (*leading, (width + 3) // 4), device=device)
    if transforms_active():  # the vmap of torch 2.10 cannot view as another type
        quarters = (words[..., None] >> torch.arange(0, 64, 16, device=device)).flatten(-2)
    else:
        quarters = words.view(torch.int16)
    levels = quarters[..., :width] & (_LEVELS - 1)
    return levels <= int(rate * _LEVELS + 0.5) - 1
