"""TFLite's ordinary operators in PyTorch, on real numbers.

Each kernel takes the operator's options, then its inputs, with None for an absent one.
"""

from collections.abc import Callable
from typing import Any

from torch_ext.interop.litert._conventions import ACTIVATION_OPERATORS, ACTIVATIONS
from torch_ext.interop.litert.kernels import _arithmetic, _movement, _windows

KERNELS: dict[str, Callable[..., Any]] = _arithmetic.KERNELS | _movement.KERNELS | _windows.KERNELS


def run(kind: str, options: Any, *inputs: Any) -> Any:
    result = KERNELS[kind](options, *inputs)
    if code := getattr(options, "fusedActivationFunction", 0):
        return KERNELS[ACTIVATION_OPERATORS[ACTIVATIONS[code]]](None, result)
    return result
