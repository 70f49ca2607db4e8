"""A weight matrix in the layout of csrc/core/packed.h, which serves every instruction set."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_ext._library import constant

# Each dtype's code in the ops.
DTYPES = {getattr(torch, n): constant(f"packed {n}") for n in ("float32", "bfloat16", "int8")}
MAX_INT8_DEPTH, _ROWS = constant("max int8 depth"), constant("rows in a pack")
_WORD_BYTES, _INT8_LIMIT = 4, 127
# In powers of two: how far a column's size must be from the usual one to get a scale, and the most
# that a scale makes up for.
_LEAST_IMBALANCE, _MOST_IMBALANCE = 2, 40


def column_scales(matrix: Tensor) -> Tensor:
    """A loud feature has small weights. Its column's size, moved to the feature, evens out both.

    The scales are powers of two, so they round nothing, and all 1 for an even matrix, which then
    costs no time.
    """
    sizes = torch.linalg.vector_norm(matrix, dim=0, dtype=torch.float64).log2()
    exponents = (sizes - sizes[sizes.isfinite()].nanmedian()).nan_to_num(0, posinf=0)
    exponents = exponents.where(exponents.abs() >= _LEAST_IMBALANCE, 0)
    return exponents.clamp(-_MOST_IMBALANCE, _MOST_IMBALANCE).round().exp2().float()


def narrow(matrix: Tensor, dtype: torch.dtype, columns: Tensor | None = None) -> tuple[Tensor, ...]:
    """The values in that dtype, and for int8 the rows' scales and the columns'."""
    if dtype != torch.int8:
        return (matrix.to(dtype),)
    columns = column_scales(matrix) if columns is None else columns
    matrix = matrix.float() / columns
    scales = matrix.abs().amax(1) / _INT8_LIMIT
    # A row of zeros gets zeros. One that is not finite passes that on through its scale.
    values = (matrix / scales[:, None]).nan_to_num(0).round().clamp(-_INT8_LIMIT, _INT8_LIMIT)
    return values.to(dtype), scales, columns


@dataclass(eq=False)
class PackedMatrix:
    """With `interleave`, the rows are regrouped from [outer][interleave] to [interleave][outer]."""

    rows: int
    depth: int
    dtype: torch.dtype
    interleave: int
    words: Tensor

    @classmethod
    def of(cls, matrix: Tensor, dtype: torch.dtype, interleave: int = 1) -> "PackedMatrix":
        rows, depth = matrix.shape
        return cls(rows, depth, dtype, interleave, _pack(interleave, *narrow(matrix, dtype)))

    def store(self, *narrowed: Tensor) -> None:
        """In place, so that streams follow."""
        self.words.copy_(_pack(self.interleave, *narrowed))

    def stored(self) -> tuple[Tensor, ...]:
        """Copies of what `narrow` gave."""
        scaled = self.dtype == torch.int8
        words = self.words[int(scaled) :].transpose(1, 2).flatten(0, 1)[: self.rows]
        words = _regroup(words, self.rows // self.interleave)
        values = words.view(self.dtype)[:, : self.depth].contiguous()
        if not scaled:
            return (values,)
        columns = self.words[0].flatten()[: self.depth].view(torch.float32)
        return values, words.view(torch.float32)[:, -2].contiguous(), columns.where(columns != 0, 1)

    def widened(self) -> Tensor:
        values, *scales = self.stored()
        return values * scales[0][:, None] * scales[1] if scales else values.float()

    def make_room_for_column_scales(self) -> None:
        """For a matrix that 0.2.0 pickled."""
        if self.dtype == torch.int8:
            self.words = pad(self.words, (0, 0, 0, 0, 1, 0))


def _pack(interleave: int, values: Tensor, *scales: Tensor) -> Tensor:
    rows, depth = values.shape
    spare = -depth % (_WORD_BYTES // values.dtype.itemsize)
    words = pad(values, (0, spare)).contiguous().flatten().view(torch.int32).view(rows, -1)
    if scales:
        extra = [scales[0].view(torch.int32), values.sum(1, dtype=torch.int32)]
        words = torch.cat([words, torch.stack(extra, 1)], 1)
    words = pad(_regroup(words, interleave), (0, 0, _ROWS if scales else 0, -rows % _ROWS))
    words = words.unflatten(0, (-1, _ROWS)).transpose(1, 2).contiguous()
    if scales and (scales[1] != 1).any():
        words.view(torch.float32).view(-1)[:depth] = scales[1]
    return words


def _regroup(words: Tensor, inner: int) -> Tensor:
    """Always a contiguous copy."""
    order = torch.arange(len(words), device=words.device).view(-1, inner).T.flatten()
    return words.index_select(0, order)
