"""Tells which sequence each element of a batch's labels belongs to, and that none are mixed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy

from torch_ext.program.labels import Labels
from torch_ext.program.refusals import MIXES, Refusal

# A label's highest bits count its sequence from 1. Zero there is a value that all sequences share.
OWNER_SHIFT = 52
LABEL = (1 << OWNER_SHIFT) - 1


class Layout(NamedTuple):
    """Where a tensor has its sequences: along `dim`, which may be merged with others."""

    batch: int
    dim: int | None  # counted from the end; None if the tensor is shared
    inner: int = 1  # the adjacent places along it that one sequence has

    def _split(self, shape: Sequence[int], batch: int) -> tuple[tuple[int, ...], int]:
        assert self.dim is not None
        axis = len(shape) + self.dim
        return (*shape[:axis], -1, batch, self.inner, *shape[axis + 1 :]), axis + 1

    def _owners(self, dims: int, axis: int) -> Labels:
        return numpy.arange(self.batch).reshape([-1] + [1] * (dims - 1 - axis)) << OWNER_SHIFT

    def of_one(self, labels: Labels) -> Labels:
        """One sequence's labels, with the same dims, once all are seen to be alike."""
        if self.dim is None or labels.ndim < -self.dim or labels.shape[self.dim] == 1:
            if labels.max() > LABEL:
                raise Refusal(*MIXES)
            return labels
        shape, axis = self._split(labels.shape, self.batch)
        apart = labels.reshape(shape)
        first = apart.take([0], axis)
        owned = first >> OWNER_SHIFT
        if owned.max() > 1 or (apart != first + owned * self._owners(apart.ndim, axis)).any():
            raise Refusal(*MIXES)
        return (first & LABEL).reshape(*shape[: axis - 1], -1, *shape[axis + 2 :])

    def of_all(self, labels: Labels) -> Labels:
        if self.dim is None:
            return labels
        shape, axis = self._split(labels.shape, 1)
        apart = labels.reshape(shape) + (self._owners(len(shape), axis) + (1 << OWNER_SHIFT))
        return apart.reshape(*shape[: axis - 1], -1, *shape[axis + 2 :])


def layout_of(batch: int, *operands: Labels) -> Layout:
    """Of arrays that broadcast."""
    shape = numpy.broadcast_shapes(*(each.shape for each in operands))
    dims = [dim - len(shape) for dim, size in enumerate(shape) if size % batch == 0]
    if not dims:
        return Layout(batch, None)
    dim = dims[0]
    if len(dims) > 1 or shape[dim] % batch**2 == 0:
        raise Refusal(*MIXES)
    places = shape[dim] // batch
    for labels in operands if places > 1 else ():
        if labels.ndim >= -dim and labels.shape[dim] > 1 and labels.max() > LABEL:
            owners = numpy.moveaxis(labels, dim, 0).reshape(shape[dim], -1).max(1) >> OWNER_SHIFT
            for inner in (each for each in range(1, places + 1) if places % each == 0):
                expected = numpy.arange(shape[dim]) // inner % batch + 1
                if ((owners == expected) | (owners == 0)).all():
                    return Layout(batch, dim, inner)
            raise Refusal(*MIXES)
    return Layout(batch, dim, places)
