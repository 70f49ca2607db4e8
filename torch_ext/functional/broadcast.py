"""NNACL's BroadcastTo."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._checks import check_tensor
from torch_ext._in_step import in_step
from torch_ext._ops import movement
from torch_ext._ops.common import ONNX_WRITERS

MAX_DIMS = 8
Shape = Sequence[int] | Tensor


def broadcast_shape(input_shape: Sequence[int], shape: Shape, *, align: str = "left") -> torch.Size:
    """The shape that `broadcast_to` gives for an input of `input_shape`."""
    sizes = _sizes(input_shape, "input_shape")
    if any(size < 0 for size in sizes):
        raise ValueError(f"input_shape must have no negative size, got {sizes}")
    return torch.Size(_infer(sizes, shape, align))


def broadcast_to(input: Tensor, shape: Shape, *, align: str = "left") -> Tensor:
    """Broadcasts `input` and `shape` against each other, into a fresh contiguous tensor.

    Args:
        shape: up to 8 sizes, as ints or as an integer or float tensor. A 1 keeps the input's
            size, and so does -1.
        align: which of the input's dims a -1 stands for. "left" counts from the first dim, as
            NNACL does; "right" from the last, as `Tensor.expand` does.
    """
    check_tensor(input, "input")
    if input.is_nested:
        raise TypeError("input must be a dense tensor, got a nested one")
    if not torch.compiler.is_compiling():
        if _is_plain(shape):
            return movement.broadcast_to(input, _infer_cached(input.shape, tuple(shape), align))
    elif torch.onnx.is_in_onnx_export() and not in_step():
        return ONNX_WRITERS["broadcast_to"](input, shape, align)
    elif isinstance(shape, Tensor):
        carrier = _infer_at_run_time(input.shape, shape.detach(), align)
        return movement.broadcast_to(input, carrier.shape[:-1])
    return movement.broadcast_to(input, _infer(input.shape, shape, align))


def _is_plain(shape: Any) -> bool:
    return isinstance(shape, (tuple, list)) and set(map(type, shape)) <= {int}


def _sizes(shape: Any, name: str) -> list[int]:
    if isinstance(shape, Tensor):
        if shape.dtype == torch.bool or shape.is_complex():
            raise TypeError(f"{name} must be an integer or float tensor, got {shape.dtype}")
        shape = shape.flatten()
    elif isinstance(shape, str) or not hasattr(shape, "__len__"):
        raise TypeError(
            f"{name} must be a sequence of ints or a tensor, got {type(shape).__name__}"
        )
    if len(shape) > MAX_DIMS:
        raise ValueError(f"{name} may have at most {MAX_DIMS} dims, got {len(shape)}")
    return [_size(size, name) for size in (shape.tolist() if isinstance(shape, Tensor) else shape)]


def _size(size: Any, name: str) -> Any:
    if isinstance(size, (int, torch.SymInt)) and not isinstance(size, bool):
        return size
    if (
        isinstance(size, (bool, str))
        or not hasattr(size, "__int__")
        or not float(size).is_integer()
    ):
        raise ValueError(f"{name} must hold whole numbers, got {size!r}")
    return int(size)


def _infer(input_shape: Sequence[int], shape: Shape, align: str) -> list[int]:
    if align not in ("left", "right"):
        raise ValueError(f"align must be 'left' or 'right', got {align!r}")
    source, target = _sizes(input_shape, "input"), _sizes(shape, "shape")
    shift = 0 if align == "left" else len(target) - len(source)
    resolved = []
    for index, size in enumerate(target):
        if size == -1 and 0 <= index - shift < len(source):
            size = source[index - shift]
        elif size < 0:
            raise ValueError(
                f"shape[{index}] must be a size, or -1 where the input has a dim (counting from "
                f"the {align}); got shape {target} for an input of shape {source}"
            )
        resolved.append(size)

    rank = max(len(source), len(resolved))
    padded = [[1] * (rank - len(sizes)) + sizes for sizes in (source, resolved)]
    result = []
    for have, want in zip(*padded, strict=True):
        if have != 1 and want != 1 and have != want:
            raise ValueError(
                f"shape {target} does not broadcast against an input of shape {source}: "
                f"{want} meets {have}, and neither is 1"
            )
        result.append(want if have == 1 else have)
    if not torch.compiler.is_compiling() and math.prod(max(n, 1) for n in result) >= 2**63:
        raise ValueError(f"shape must give fewer than 2**63 elements, got {result}")
    return result


# Inferring a shape in Python takes as long as copying half a megabyte.
_infer_cached = functools.lru_cache(maxsize=256)(_infer)


@torch.library.custom_op("torch_ext::_broadcast_shape", mutates_args=())
def _infer_at_run_time(input_shape: Sequence[int], shape: Tensor, align: str) -> Tensor:
    """Hides a shape tensor's values from the compiler. Gives an empty tensor [*result, 0]."""
    return shape.new_empty((*_infer(input_shape, shape, align), 0))


@_infer_at_run_time.register_fake
def _fake_infer(input_shape: Sequence[int], shape: Tensor, align: str) -> Tensor:
    rank = max(len(input_shape), int(shape.numel()))
    return shape.new_empty((*(torch.library.get_ctx().new_dynamic_size() for _ in range(rank)), 0))
