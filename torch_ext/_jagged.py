"""Builds jagged tensors. PyTorch's private helpers for that are used here alone."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nested._internal.nested_tensor import (
    NestedTensor,
    nested_view_from_values_offsets_lengths,
)


def make_jagged(
    values: Tensor,
    offsets: Tensor,
    lengths: Tensor | None,
    shortest: int | None,
    longest: int | None,
) -> Tensor:
    """`torch.nested.nested_tensor_from_jagged`, for values that nobody else holds."""
    if (
        torch.compiler.is_compiling()
        or values.requires_grad
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    ):
        return nested_view_from_values_offsets_lengths(
            values, offsets, lengths, 1, shortest, longest
        )
    # Nothing has to see a view here, and dispatching one costs as much as packing a megabyte.
    known = (("min_seqlen", shortest), ("max_seqlen", longest))
    cache = {name: torch.empty(length, 0) for name, length in known if length is not None}
    return NestedTensor(values, offsets, lengths=lengths, _metadata_cache=cache)


def cached_extremes(nt: Any) -> list[int | None]:
    """The shortest and the longest length, where known. Dynamo cannot trace `_maybe_max_seqlen`."""
    stored = (nt._min_seqlen_tensor, nt._max_seqlen_tensor)
    return [None if tensor is None else tensor.shape[0] for tensor in stored]


def jagged_like(values: Tensor, model: Any) -> Tensor:
    """A jagged tensor that shares the model's offsets, so that the two can be added."""
    return make_jagged(values, model.offsets(), model.lengths(), *cached_extremes(model))
