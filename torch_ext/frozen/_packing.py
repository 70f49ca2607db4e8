"""A weight matrix in the layout of csrc/core/packed.h, which serves every instruction set."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# A dtype's place is its code in the ops.
DTYPES = (torch.float32, torch.bfloat16, torch.int8)
MAX_INT8_DEPTH = 1 << 16
_ROWS, _WORD_BYTES, _INT8_LIMIT = 16, 4, 127


def narrow(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The values in that dtype, and for int8 each row's scale."""
    if dtype != torch.int8:
        return matrix.to(dtype), None
    matrix = matrix.float()
    scales = matrix.abs().amax(1) / _INT8_LIMIT
    # A row of zeros gets zeros. One that is not finite passes that on through its scale.
    values = (matrix / scales[:, None]).nan_to_num(0).round().clamp(-_INT8_LIMIT, _INT8_LIMIT)
    return values.to(dtype), scales


class PackedMatrix:
    """With `interleave`, the rows are regrouped from [outer][interleave] to [interleave][outer]."""

    def __init__(self, matrix: Tensor, dtype: torch.dtype, interleave: int = 1) -> None:
        self.rows, self.depth = matrix.shape
        self.dtype, self.interleave = dtype, interleave
        self.words = self._pack(*narrow(matrix, dtype))

    def store(self, values: Tensor, scales: Tensor | None) -> None:
        """In place, so that streams follow."""
        self.words.copy_(self._pack(values, scales))

    def stored(self) -> tuple[Tensor, Tensor | None]:
        """Copies of what `narrow` gave."""
        words = self.words.transpose(1, 2).flatten(0, 1)[: self.rows]
        words = _regroup(words, self.rows // self.interleave)
        values = words.view(self.dtype)[:, : self.depth].contiguous()
        if self.dtype != torch.int8:
            return values, None
        return values, words.view(torch.float32)[:, -2].contiguous()

    def widened(self) -> Tensor:
        values, scales = self.stored()
        return values.float() if scales is None else values * scales[:, None]

    def _pack(self, values: Tensor, scales: Tensor | None) -> Tensor:
        spare = -self.depth % (_WORD_BYTES // self.dtype.itemsize)
        words = pad(values, (0, spare)).contiguous().flatten().view(torch.int32).view(self.rows, -1)
        if scales is not None:
            extra = [scales.view(torch.int32), values.sum(1, dtype=torch.int32)]
            words = torch.cat([words, torch.stack(extra, 1)], 1)
        words = pad(_regroup(words, self.interleave), (0, 0, 0, -self.rows % _ROWS))
        return words.unflatten(0, (-1, _ROWS)).transpose(1, 2).contiguous()


def _regroup(words: Tensor, inner: int) -> Tensor:
    """Always a contiguous copy."""
    order = torch.arange(len(words), device=words.device).view(-1, inner).T.flatten()
    return words.index_select(0, order)
