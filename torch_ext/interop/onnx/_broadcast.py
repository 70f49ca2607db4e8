"""Writes `broadcast_to` as an ONNX Expand, which is two-way too but does not know -1."""

import torch
from torch import Tensor

from torch_ext._compat import assume
from torch_ext.functional.broadcast import Shape, broadcast_shape


def broadcast_to(input: Tensor, shape: Shape, align: str) -> Tensor:
    if not isinstance(shape, Tensor):
        return input.expand(broadcast_shape(input.shape, shape, align=align))

    # The values are only known when the model runs; ones in their place check everything else.
    count = int(shape.numel())
    outline = broadcast_shape(input.shape, [1] * count, align=align)
    target = shape.flatten().to(torch.int64)
    shift = 0 if align == "left" else count - input.dim()
    # A -1 with no input dim stays negative, so that the runtime refuses it.
    kept = [input.shape[i - shift] if 0 <= i - shift < input.dim() else -2 for i in range(count)]
    target = torch.where(target == -1, _as_tensor(kept), target)

    have = _as_tensor(list(outline))
    want = torch.cat([target.new_ones(len(outline) - count), target])
    sizes = torch.where(have == 1, want, have).tolist()
    for index, size in enumerate(outline):
        if isinstance(size, int) and size != 1:
            sizes[index] = size
        assume(sizes[index] >= 0)
    return torch.onnx.ops.symbolic("Expand", [input, target], dtype=input.dtype, shape=sizes)


def _as_tensor(sizes: list[int]) -> Tensor:
    """Unlike torch.tensor, this keeps symbolic sizes symbolic."""
    parts = [torch.full((1,), size, dtype=torch.int64) for size in sizes]
    return torch.cat(parts) if parts else torch.zeros(0, dtype=torch.int64)
