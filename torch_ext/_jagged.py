"""Builds jagged tensors."""

from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat


def make_jagged(
    values: Tensor,
    offsets: Tensor,
    lengths: Tensor | None,
    shortest: int | None,
    longest: int | None,
) -> Tensor:
    """`torch.nested.nested_tensor_from_jagged`, for values that nobody else holds."""
    if torch.compiler.is_compiling() or _compat.in_forward_mode() or _compat.transforms_active():
        return _compat.jagged_view(values, offsets, lengths, 1, shortest, longest)
    # Nothing has to see a view here, and dispatching one costs as much as packing a megabyte.
    make = _Jagged.apply if values.requires_grad else _compat.new_jagged
    return make(values, offsets, lengths, shortest, longest)


def jagged_like(values: Tensor, model: Any) -> Tensor:
    """A jagged tensor that shares the model's offsets, so that the two can be added."""
    return make_jagged(values, model.offsets(), model.lengths(), *_compat.cached_extremes(model))


class _Jagged(torch.autograd.Function):
    """Unlike that of torch's own view, its backward pass can be differentiated."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, *rest: Any) -> Tensor:
        return _compat.new_jagged(values.detach(), *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.values(), None, None, None, None
