"""Checks of arguments, and the words for what came instead."""

import operator
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy
import torch
from torch import Tensor

from torch_ext._compat import is_zero_tensor, transforms_active


class CallError(RuntimeError, ValueError):
    """For a mistake that the ops and torch.nn's layers and cells do not give the same type."""


class KindError(TypeError, ValueError, RuntimeError):
    """For an argument of the wrong kind, for which torch.nn raises one of the other two."""


def check_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def check_storage(tensor: Tensor, name: str) -> None:
    """For a tensor that torch's kernels read before ours do. Theirs crash on freed storage."""
    if torch.compiler.is_compiling() or transforms_active():
        return
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if (
        plain
        and not tensor.untyped_storage().nbytes()
        and tensor.numel()
        and not is_zero_tensor(tensor)
    ):
        raise RuntimeError(f"{name} has {tensor.numel()} elements, but its storage was freed")


def is_number(value: object) -> bool:
    return isinstance(value, (float, int, Real)) and not isinstance(value, bool)


def checked_size(value: int, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < least:
        raise CallError(f"{name} must be at least {least}, got {value}")
    return operator.index(value)


def checked_probability(value: Any, name: str) -> float:
    if not (is_number(value) and 0 <= value < 1):
        raise ValueError(f"{name} must be a probability in [0, 1), got {value!r}")
    return float(value)


def checked_flag(value: object, name: str) -> bool:
    if value is True or value is False:
        return value
    if not isinstance(value, (Integral, numpy.bool_)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_features(given: int, input_size: int) -> None:
    if given != input_size:
        raise RuntimeError(f"input must have {input_size} features (input_size), got {given}")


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
        raise CallError(f"{name} must have shape [{sizes}] ({meaning}), got {got}")


def describe_state(state: object) -> str:
    if isinstance(state, (tuple, list)):
        return f"({', '.join(describe_state(part) for part in state)})"
    return f"shape {list(state.shape)}" if isinstance(state, Tensor) else type(state).__name__
