"""TFLite's ordinary operators in PyTorch, on real numbers.

Each kernel takes the operator's options, then its inputs, with None for an absent one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ext.interop.litert._conventions import ACTIVATION_OPERATORS, ACTIVATIONS
from torch_ext.interop.litert._grid import straight_through
from torch_ext.interop.litert.kernels import _arithmetic, _movement, _windows

KERNELS: dict[str, Callable[..., Any]] = _arithmetic.KERNELS | _movement.KERNELS | _windows.KERNELS


def run(kind: str, options: Any, *inputs: Any) -> Any:
    result = KERNELS[kind](options, *inputs)
    if code := getattr(options, "fusedActivationFunction", 0):
        return KERNELS[ACTIVATION_OPERATORS[ACTIVATIONS[code]]](None, result)
    return result


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As a tensor of the file. A model that was converted to another float type stays in it."""
    if not dtype.is_floating_point:
        return x.long().to(dtype) if x.is_floating_point() and dtype != torch.bool else x.to(dtype)
    x = x if x.is_floating_point() else x.float()
    return straight_through(x.half(), x) if dtype == torch.float16 else x
