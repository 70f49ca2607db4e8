"""Indexing that both formats have and PyTorch lacks."""

from collections.abc import Sequence

import numpy
import torch
from torch import Tensor
from torch.nn import functional


def sliced(x: Tensor, dim: int, part: slice) -> Tensor:
    """The step may be negative."""
    positions = range(x.shape[dim])[part]
    if not positions:
        return x.narrow(dim, 0, 0)
    if positions.step < 0:
        return sliced(x, dim, slice(positions[-1], positions[0] + 1, -positions.step)).flip(dim)
    step = min(positions.step, x.shape[dim])
    return x[(slice(None),) * (dim % x.dim()) + (slice(positions.start, positions.stop, step),)]


def gathered(x: Tensor, indices: Tensor, dim: int) -> Tensor:
    return x[(slice(None),) * (dim % x.dim()) + (indices.long(),)]


def padded(
    x: Tensor, widths: Sequence[Sequence[int]], mode: str = "constant", value: Tensor | None = None
) -> Tensor:
    """Takes a pair of widths for each dim, and one of numpy.pad's modes. A negative width crops."""
    if not any(map(any, widths)):
        return x
    if mode == "constant":
        flat = [width for pair in reversed(widths) for width in pair]
        number = 0 if value is None else value.item()
        wider = [max(width, 0) for width in flat]
        y = functional.pad(x, wider, value=number)
        if x.dtype == torch.int64 and number:  # pad() takes its value as a double.
            y[~functional.pad(torch.ones_like(x, dtype=torch.bool), wider)] = number
        # A crop may reach into the padding of the other side.
        return y if wider == flat else functional.pad(y, [min(width, 0) for width in flat])
    for dim, (before, after) in enumerate(widths):
        if before or after:
            kept = numpy.arange(max(-before, 0), x.shape[dim] + min(after, 0))
            positions = numpy.pad(kept, (max(before, 0), max(after, 0)), mode)
            x = x.index_select(dim, torch.from_numpy(positions).to(x.device))
    return x
