"""Catches a step that branches on its batch size.

Two recordings at two sizes show most other uses of it, but both could pass a test like `B < 16`.
So a size notices what it is compared with. `len` and arithmetic give plain numbers, which cannot,
so the script is also replayed with the sizes of a few unlike batches, and of each that comes.
"""

import operator
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from torch_ext.program import refusals
from torch_ext.program.refusals import DEPENDS_ON_BATCH, Refusal
from torch_ext.program.script import Replay, Script, apart_from_hooks

SIZES = (Tensor.size, Tensor.shape.__get__, Tensor.__len__, Tensor.numel, torch.numel)  # type: ignore[attr-defined]
UNLIKE_BATCHES = (1, 2, 1 << 16)


class BatchSizes:
    def __init__(self, batch: int) -> None:
        self.batch, self._is_certain = batch, False
        self._refusal: Refusal | None = None
        self.is_read, self.tried = False, {0, batch}

    def watched(self, size: Any) -> Any:
        if isinstance(size, torch.Size):
            return torch.Size(map(self.watched, size))
        if size == 0 or size % self.batch:
            return size
        self.is_read = True
        watched = _Size(size)
        watched.owner = self
        return watched

    def confirm(self) -> None:
        """Once it is known that no size of the cell's own is a multiple of the batch's."""
        self._is_certain = True
        if self._refusal is not None:
            raise self._refusal

    def try_others(self, script: Script, cell: torch.nn.Module, batches: Iterable[int]) -> None:
        with apart_from_hooks():
            for batch in batches if self.is_read else ():
                replay = _OtherBatch(script, self.batch, batch)
                with suppress(Exception):  # the cell itself refuses that size
                    if script.replay(cell, replay) is None:
                        raise Refusal(*DEPENDS_ON_BATCH, replay.source)
                self.tried.add(batch)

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


class _OtherBatch(Replay):
    """Tells the cell the sizes of another batch, and lets its calls' integers follow them."""

    def __init__(self, script: Script, recorded: int, batch: int) -> None:
        super().__init__(script)
        self._recorded, self._batch = recorded, batch
        self.source: refusals.Source | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.source = refusals.running_source()
        result = super().__torch_function__(func, types, args, kwargs)
        is_row = func in SIZES and id(args[0]) in self._script.token_ids
        return self._scaled(result) if is_row else result

    def _scaled(self, size: Any) -> Any:
        if isinstance(size, torch.Size):
            return torch.Size(map(self._scaled, size))
        return int(size) if size % self._recorded else size // self._recorded * self._batch

    def _same_other(self, value: Any, expected: Any) -> bool:
        if isinstance(value, int) and isinstance(expected, int):
            return value in (int(expected), self._scaled(expected))
        return super()._same_other(value, expected)


class _Size(int):
    __hash__ = int.__hash__
    owner: BatchSizes


for _test in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
    setattr(_Size, f"__{_test.__name__}__", lambda a, b, t=_test: a.owner.compare(int(a), b, t))
