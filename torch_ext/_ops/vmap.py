"""Batching rules for ops that return a list of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext.cells.operator import Operator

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


def any_legacy_batched(tensors: Sequence[Tensor | None]) -> bool:
    return True in [t is not None and _compat.is_legacy_batched(t) for t in tensors]


def legacy_map(function: Callable[..., Sequence[Tensor]], tensors: Sequence[Any]) -> list[Tensor]:
    """One call per slice under the older vmap, which `is_grads_batched` uses and has no rules."""
    dims = [0 if t is not None and _compat.is_legacy_batched(t) else None for t in tensors]
    plain = [
        tensor if dim is None else _compat.remove_legacy_batch_dim(tensor, 1, 1, dim)
        for tensor, dim in zip(tensors, dims, strict=True)
    ]
    calls = [function(*_slice(plain, dims, index)) for index in range(len(plain[dims.index(0)]))]
    stacked = map(torch.stack, zip(*calls, strict=True))
    return [_compat.add_legacy_batch_dim(result, 0, 1) for result in stacked]


def as_larger_batch(op: Callable[..., list[Tensor]], operator: Operator) -> Rule:
    """A single call for a dense sequence op whose weights are not mapped."""

    def rule(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[list[Tensor], list[int]]:
        call, count = operator.Call(*args), info.batch_size
        mapped = dict(zip(call._fields, dims, strict=False))
        maps_weights = any(dim is not None for dim in mapped["weights"] or ())
        is_dense = call.input.dim() - (mapped["input"] is not None) == 3
        if maps_weights or not is_dense or count == 0:
            return one_by_one(op)(info, dims, *args)

        def fold(value: Any, source: Any, dim: int) -> Any:
            if isinstance(value, (list, tuple)):
                pairs = zip(value, source or [None] * len(value), strict=True)
                return [fold(item, own, dim) for item, own in pairs]
            if value is None:
                return None
            if source is None:
                value, source = value.expand(count, *value.shape), 0
            return value.movedim(source, dim).flatten(dim, dim + 1)

        step_dim, state_dim = 0 if call.batch_first else 1, operator.per_sequence["states"]
        batch_dims = {**dict.fromkeys(operator.per_step, step_dim), **operator.per_sequence}
        folded = {n: fold(getattr(call, n), mapped.get(n), dim) for n, dim in batch_dims.items()}
        results = op(*call._replace(**folded)[: len(args)])
        out_dims = [state_dim if operator.is_state(i) else step_dim for i in range(len(results))]
        return [
            result.unflatten(dim, (count, result.shape[dim] // count))
            for result, dim in zip(results, out_dims, strict=True)
        ], out_dims

    return rule
