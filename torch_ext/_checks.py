"""Checks of arguments, and the words for what came instead."""

import operator
from collections.abc import Sequence
from numbers import Real

from torch import Tensor


def check_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def is_number(value: object) -> bool:
    return isinstance(value, (float, int, Real)) and not isinstance(value, bool)


def checked_size(value: int, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return operator.index(value)


def has_shape(tensor: Tensor, shape: Sequence[int | str]) -> bool:
    """A string stands for any size."""
    if tensor.dim() != len(shape):
        return False
    for have, want in zip(tensor.shape, shape, strict=True):
        if not isinstance(want, str) and have != want:
            return False
    return True


def check_argument(value: object, name: str, shape: Sequence[int | str], meaning: str) -> None:
    if not (isinstance(value, Tensor) and has_shape(value, shape)):
        sizes, got = ", ".join(map(str, shape)), describe_state(value)
        raise RuntimeError(f"{name} must have shape [{sizes}] ({meaning}), got {got}")


def describe_state(state: object) -> str:
    if isinstance(state, (tuple, list)):
        return f"({', '.join(describe_state(part) for part in state)})"
    return f"shape {list(state.shape)}" if isinstance(state, Tensor) else type(state).__name__
