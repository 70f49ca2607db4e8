"""Operators that rearrange values."""

from collections.abc import Callable
from typing import Any

import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from torch_ext.interop._indexing import gathered, padded, sliced


def _reshape(options: Any, x: Tensor, shape: Tensor | None = None) -> Tensor:
    sizes = shape if shape is not None and shape.dim() == 1 else options.newShape
    return x.reshape([] if sizes is None else sizes.tolist())


def _squeeze(options: Any, x: Tensor) -> Tensor:
    dims = [] if options.squeezeDims is None else options.squeezeDims.tolist()
    return x.squeeze(dims) if dims else x.squeeze()


def _split(options: Any, axis: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.tensor_split(options.numSplits, int(axis)))


def _split_v(_: Any, x: Tensor, sizes: Tensor, axis: Tensor) -> tuple[Tensor, ...]:
    rest = x.shape[int(axis)] - int(sizes.sum()) - 1
    return tuple(x.split([rest if size == -1 else size for size in sizes.tolist()], int(axis)))


def _slice(_: Any, x: Tensor, begin: Tensor, sizes: Tensor) -> Tensor:
    for dim, (first, size) in enumerate(zip(begin.tolist(), sizes.tolist(), strict=True)):
        x = x.narrow(dim, first, x.shape[dim] - first if size == -1 else size)
    return x


def _strided_slice(options: Any, x: Tensor, *bounds: Tensor) -> Tensor:
    entries = list(zip(*(each.tolist() for each in bounds), strict=True))
    dim = 0
    for index, (begin, end, step) in enumerate(entries):
        bit = 1 << index
        if options.ellipsisMask & bit:
            later = range(index + 1, len(entries))
            dim = x.dim() - sum(not options.newAxisMask & (1 << each) for each in later)
        elif options.newAxisMask & bit:
            x, dim = x.unsqueeze(dim), dim + 1
        elif options.shrinkAxisMask & bit:
            x = x.select(dim, 0 if options.beginMask & bit else begin)
        else:
            if options.offset:
                end += begin + x.shape[dim] if begin < 0 else begin
            first = None if options.beginMask & bit else begin
            last = None if options.endMask & bit else end
            x, dim = sliced(x, dim, slice(first, last, step)), dim + 1
    return x


def _gather(x: Tensor, indices: Tensor, dim: int) -> Tensor:
    """A negative index is an error, as in LiteRT."""
    return gathered(x, torch.where(indices < 0, indices - x.shape[dim], indices), dim)


def _update_slice(_: Any, x: Tensor, update: Tensor, begin: Tensor) -> Tensor:
    widths = []
    for first, size, part in zip(begin.tolist(), x.shape, update.shape, strict=True):
        before = min(max(first, 0), size - part)
        widths.append((before, size - part - before))
    inside = padded(torch.ones_like(update, dtype=torch.bool), widths)
    return torch.where(inside, padded(update, widths), x)


def _mirror_pad(options: Any, x: Tensor, widths: Tensor) -> Tensor:
    mode = "reflect" if options.mode == schema.MirrorPadMode.REFLECT else "symmetric"
    return padded(x, widths.tolist(), mode)


def _space_to_batch(_: Any, x: Tensor, blocks: Tensor, widths: Tensor) -> Tensor:
    x = padded(x, [(0, 0), *widths.tolist(), *[(0, 0)] * (x.dim() - 1 - len(blocks))])
    for dim, block in reversed(list(enumerate(blocks.tolist(), 1))):
        x = x.unflatten(dim, (-1, block)).movedim(dim + 1, 0).flatten(0, 1)
    return x


def _batch_to_space(_: Any, x: Tensor, blocks: Tensor, crops: Tensor) -> Tensor:
    for dim, block in enumerate(blocks.tolist(), 1):
        x = x.unflatten(0, (block, -1)).movedim(0, dim + 1).flatten(dim, dim + 1)
    return padded(x, [(0, 0), *(-crops).tolist(), *[(0, 0)] * (x.dim() - 1 - len(blocks))])


KERNELS: dict[str, Callable[..., Any]] = {
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "BROADCAST_TO": lambda _, x, shape: x.expand(shape.tolist()),
    "CAST": lambda _, x: x,  # Each result is given its tensor's type.
    "CONCATENATION": lambda options, *parts: torch.cat(parts, options.axis),
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    "EMBEDDING_LOOKUP": lambda _, indices, table: _gather(table, indices, 0),
    "EXPAND_DIMS": lambda _, x, axis: x.unsqueeze(int(axis)),
    "FILL": lambda _, shape, value: value.expand(shape.tolist()),
    "GATHER": lambda options, x, indices: _gather(x, indices, options.axis),
    "MIRROR_PAD": _mirror_pad,
    "PACK": lambda options, *parts: torch.stack(parts, options.axis),
    "PAD": lambda _, x, widths: padded(x, widths.tolist()),
    "PADV2": lambda _, x, widths, value: padded(x, widths.tolist(), value=value),
    "RESHAPE": _reshape,
    "REVERSE_V2": lambda _, x, axes: x.flip(axes.flatten().tolist()),
    "SHAPE": lambda _, x: torch.tensor(x.shape, device=x.device),
    "SLICE": _slice,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPLIT": _split,
    "SPLIT_V": _split_v,
    "SQUEEZE": _squeeze,
    "STRIDED_SLICE": _strided_slice,
    "TILE": lambda _, x, counts: x.repeat(counts.tolist()),
    "TRANSPOSE": lambda _, x, order: x.permute(order.tolist()),
    "UNPACK": lambda options, x: tuple(x.unbind(options.axis)),
    "ZEROS_LIKE": lambda _, x: torch.zeros_like(x),
}
