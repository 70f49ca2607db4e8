"""Catches a step that compares its batch size with a number.

Two recordings at two sizes show most other uses of it, but both could pass a test like `B < 16`.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any

from torch_ext.program import refusals
from torch_ext.program.refusals import DEPENDS_ON_BATCH, Refusal


class BatchSizes:
    def __init__(self, batch: int) -> None:
        self.batch, self._is_certain = batch, False
        self._refusal: Refusal | None = None

    def watched(self, size: int) -> int:
        if size == 0 or size % self.batch:
            return size
        watched = _Size(size)
        watched.owner = self
        return watched

    def confirm(self) -> None:
        """Once it is known that no size of the cell's own is a multiple of the batch's."""
        self._is_certain = True
        if self._refusal is not None:
            raise self._refusal

    def compare(self, size: int, other: Any, test: Callable[[Any, Any], bool]) -> bool:
        is_size = isinstance(other, int) and other % self.batch == 0
        if isinstance(other, (int, float)) and not is_size and refusals.is_users(sys._getframe(2)):
            least = size // self.batch
            if test in (operator.eq, operator.ne):
                varies = other >= least
            else:
                varies = test(least, other) != test(sys.maxsize, other)
            if varies and self._is_certain:
                raise Refusal(*DEPENDS_ON_BATCH)
            if varies:
                self._refusal = self._refusal or Refusal(*DEPENDS_ON_BATCH)
        return test(size, other)


class _Size(int):
    __hash__ = int.__hash__
    owner: BatchSizes


for _test in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
    setattr(_Size, f"__{_test.__name__}__", lambda a, b, t=_test: a.owner.compare(int(a), b, t))
