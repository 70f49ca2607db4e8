"""Indexing by tensors, padding and ranges."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, where

from torch_ext.program.operations import WRITES_ONCE
from torch_ext.program.refusals import DEPENDS_ON_BATCH, MIXES, NOT_FUSED, READS_VALUE, Refusal
from torch_ext.program.rules.table import real, require, rule, tensor


@rule("arange", with_tape=True)
def _arange(tape: Any, *bounds: Any, **options: Any) -> Tensor:
    with tape.paused():
        values = torch.arange(*bounds, **options)
        numbers = values.tolist()
    if numbers != list(range(tape.batch)):
        return tape.add("literal", (tuple(numbers),), values)
    vars(values)["_numbers_rows"] = True  # for x[torch.arange(B), index]
    return tape.add("row_numbers", (), values)


@rule("slice", with_tape=True)
def _slice(tape: Any, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, *_: Any) -> Any:
    """A bound beyond the recording's batch would lie within a larger one."""
    size = x.shape[dim]
    is_beyond = any(size < abs(bound or 0) < sys.maxsize for bound in (start, end))
    if is_beyond and size and size % tape.batch == 0:
        raise Refusal(*DEPENDS_ON_BATCH)
    return NotImplemented


@rule("constant_pad_nd")
def _pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Any:
    if value == 0:
        return NotImplemented
    return where(
        torch.constant_pad_nd(torch.ones_like(x), pad) != 0, torch.constant_pad_nd(x, pad), value
    )


@rule("unfold_backward")
def _unfold_backward(grad: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Any:
    end = (grad.shape[dim % len(shape)] - 1) * step + 1
    spread = torch.ops.aten.slice_backward
    return sum(spread(grad[..., i], shape, dim, i, i + end, step) for i in range(size))


@rule("embedding_dense_backward", with_tape=True)
def _embedding_backward(
    tape: Any, grad: Tensor, index: Tensor, count: int, padding: int, by_frequency: bool
) -> Tensor:
    if by_frequency:
        raise Refusal(*MIXES)
    grad = grad if padding < 0 else where(index[..., None] == padding, 0, grad)
    with tape.paused():
        result = grad.new_empty(count, grad.shape[-1])
    return tape.add("embedding_total", (grad, index), result)


@rule("scatter", with_tape=True)
def _scatter(
    tape: Any, x: Tensor, dim: int, index: Tensor, values: Any, reduce: Any = None
) -> Tensor:
    if reduce is not None:
        raise Refusal("uses scatter with `reduce`, which is not fused", "Use scatter_add")
    zeros = torch.zeros_like(x, dtype=torch.float32)
    writes = zeros.scatter_add(dim, index, zeros.new_ones(index.shape))
    if not isinstance(values, Tensor):
        return where(writes != 0, tensor(values, x).to(x.dtype), x)
    if index.shape[dim] > 1:
        require(tape, writes <= 1, WRITES_ONCE)
    return where(writes != 0, torch.zeros_like(x).scatter_add(dim, index, values), x)


def _along(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """index_select's index as gather takes it."""
    shape = [*x.shape[:dim], index.numel(), *x.shape[dim + 1 :]]
    return index.long().view([-1] + [1] * (x.dim() - 1 - dim)).expand(shape)


@rule("index_select", with_tape=True)
def _index_select(tape: Any, x: Tensor, dim: int, index: Tensor) -> Tensor:
    dim %= x.dim()
    if not tape.has_batch_dim(index):
        return x.gather(dim, _along(x, dim, index))
    table = x.movedim(dim, 0)
    rows = torch.embedding(table.reshape(len(table), -1), index)
    return rows.view(len(index), *table.shape[1:]).movedim(0, dim)


@rule("index_add", with_tape=True)
def _index_add(
    tape: Any, x: Tensor, dim: int, index: Tensor, values: Tensor, alpha: Any = 1
) -> Tensor:
    dim, values = dim % x.dim(), values * alpha
    if not tape.has_batch_dim(index):
        return x.scatter_add(dim, _along(x, dim, index), values)
    rows, table = values.movedim(dim, 0).reshape(len(index), -1), x.movedim(dim, 0)
    total = _embedding_backward(tape, rows, index, len(table), -1, False)
    return x + total.view(table.shape).movedim(0, dim)


def _one_index(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[int, Tensor, bool]:
    """The dim that is indexed, the index, and whether each sequence has its own."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for _, index in given):
        raise Refusal(*READS_VALUE)
    by_row = len(given) == 2 == len(indices) and "_numbers_rows" in vars(given[0][1])
    if len(given) > 1 and not (by_row and given[1][1].dim() == 1):
        raise Refusal("indexes with several tensors at once, which is not fused", "Use gather")
    dim, index = given[-1]
    return dim, where(index < 0, index + x.shape[dim], index).long(), by_row


def _by_row(x: Tensor, index: Tensor) -> Tensor:
    return index.view([-1] + [1] * (x.dim() - 1)).expand(len(x), 1, *x.shape[2:])


@rule("index")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    dim, index, by_row = _one_index(x, indices)
    if by_row:
        return x.gather(1, _by_row(x, index))[:, 0]
    chosen = x.index_select(dim, index.reshape(-1))
    return chosen.reshape(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])


@rule("index_put", "_index_put_impl", with_tape=True)
def _index_put(
    tape: Any, x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, _: bool = False
) -> Tensor:
    mask = indices[-1]
    if mask.dtype == torch.bool and values.numel() == 1 and all(i is None for i in indices[:-1]):
        mask = mask.view(*mask.shape, *[1] * (x.dim() - len(indices) + 1 - mask.dim()))
        return where(mask, values.view(()) + x if accumulate else values.view(()), x)
    dim, index, by_row = _one_index(x, indices)
    if by_row:
        index = _by_row(x, index)
        values = values.expand(len(x), *x.shape[2:])[:, None]
        return x.scatter_add(1, index, values) if accumulate else x.scatter(1, index, values)
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    values = values.expand(*before, *index.shape, *after).reshape(*before, index.numel(), *after)
    if accumulate:
        return x.index_add(dim, index.reshape(-1), values)
    if tape.has_batch_dim(index):
        raise Refusal(*MIXES)
    return x.scatter(dim, _along(x, dim, index), values)


@rule("topk")
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, _: bool = True) -> Any:
    if not 0 < k <= 32:
        raise Refusal(f"uses topk with k = {k}, where 1 to 32 are fused", NOT_FUSED)
    # Finite, so that an element that is taken always lies below those that are left.
    left, chosen = real(x if largest else -x), []
    left = left.clamp_min(-torch.finfo(left.dtype).max)
    for _turn in range(k):
        chosen.append(left.argmax(dim, keepdim=True))
        left = left.scatter(dim, chosen[-1], -math.inf)
    index = torch.cat(chosen, dim)
    return x.gather(dim, index), index
