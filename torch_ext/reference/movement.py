"""The ops that only move data: masking and broadcasting."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _jagged_rows(mask: Tensor, offsets: Tensor) -> Tensor:
    """The jagged row of each selected entry, in row-major order."""
    return (offsets[:-1, None] + mask.cumsum(1) - 1)[mask]


def mask_pack(
    input: Tensor, mask: Tensor, offsets: Tensor, lengths: Tensor | None, rows: int
) -> Tensor:
    """The entries that a [B, T] mask selects, as the `rows` rows of a jagged tensor's values."""
    values = input.new_zeros((rows, *input.shape[2:]))
    return values.index_put((_jagged_rows(mask, offsets),), input[mask])


def mask_unpack(
    values: Tensor, mask: Tensor, offsets: Tensor, lengths: Tensor | None, padding: Tensor | None
) -> Tensor:
    """The inverse of `mask_pack`. Other entries are `padding`, or zero."""
    fill = values.new_zeros(()) if padding is None else padding
    padded = fill.expand(*mask.shape, *values.shape[1:])
    return torch.index_put(padded, (mask,), values[_jagged_rows(mask, offsets)])


def broadcast_to(input: Tensor, shape: Sequence[int]) -> Tensor:
    """A contiguous copy, expanded to `shape`."""
    return input.expand(shape).clone(memory_format=torch.contiguous_format)


def sum_to(input: Tensor, shape: Sequence[int]) -> Tensor:
    """Sums over the dims that `broadcast_to` would expand, which gives its gradient."""
    return input.sum_to_size(shape)
