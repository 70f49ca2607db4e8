"""Batching rules for ops that return a list of tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Rule = Callable[..., tuple[list[Tensor], list[int]]]


def _slice(value: Any, dim: Any, index: int) -> Any:
    if isinstance(dim, (list, tuple)):
        return [_slice(item, own, index) for item, own in zip(value, dim, strict=True)]
    return value if dim is None else value.select(dim, index)


def one_by_one(op: Callable[..., list[Tensor]]) -> Rule:
    """One native call per slice, which suits any mapped argument."""

    def rule(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[list[Tensor], list[int]]:
        if info.batch_size == 0:
            raise ValueError("vmap over a torch_ext op needs a mapped dim of size 1 or more, got 0")
        calls = [op(*_slice(args, dims, index)) for index in range(info.batch_size)]
        return [torch.stack(parts) for parts in zip(*calls, strict=True)], [0] * len(calls[0])

    return rule


def as_larger_batch(op: Callable[..., list[Tensor]], state_batch_dim: int) -> Rule:
    """A single call for a dense sequence op whose weights are not mapped."""

    def rule(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[list[Tensor], list[int]]:
        input, weights, states, lengths, offsets, batch_sizes, reset, batch_first = args[:8]
        maps_weights = any(dim is not None for dim in dims[1] or ())
        if maps_weights or offsets is not None or batch_sizes is not None or info.batch_size == 0:
            return one_by_one(op)(info, dims, *args)

        def fold(tensor: Tensor | None, mapped: int | None, dim: int) -> Tensor | None:
            if tensor is None:
                return None
            if mapped is None:
                tensor, mapped = tensor.expand(info.batch_size, *tensor.shape), 0
            return tensor.movedim(mapped, dim).flatten(dim, dim + 1)

        batch_dim = 0 if batch_first else 1
        state_dims = dims[2] or [None] * len(states)
        results = op(
            fold(input, dims[0], batch_dim),
            weights,
            [fold(s, dim, state_batch_dim) for s, dim in zip(states, state_dims, strict=True)],
            fold(lengths, dims[3], 0),
            None,
            None,
            fold(reset, dims[6], batch_dim),
            *args[7:],
        )
        out_dims = [batch_dim] + [state_batch_dim] * len(states)
        return [
            result.unflatten(dim, (info.batch_size, result.shape[dim] // info.batch_size))
            for result, dim in zip(results, out_dims, strict=True)
        ], out_dims

    return rule
