"""Rounds trained weights to integer codes, on a grid that follows them where it may."""

from typing import Any, NamedTuple

import numpy

_COARSE = 16  # A channel gets a finer scale if it would use less than one in this many codes.


class Grid(NamedTuple):
    """Arrays that broadcast to the codes. Each scale serves one channel."""

    scale: Any
    zero: Any

    def decode(self, codes: Any) -> Any:
        values = codes.astype("float64" if codes.itemsize > 2 else "float32")
        values -= self.zero
        values *= self.scale
        return values.astype(self.scale.dtype, copy=False)

    def by_channel(self, reduce: Any, x: Any) -> Any:
        dims = tuple(dim for dim, size in enumerate(self.scale.shape) if size == 1)
        return reduce(x, dims, keepdims=True, initial=0).astype("float64")

    def steps(self, values: Any) -> Any:
        steps = numpy.asarray(values / numpy.where(self.scale == 0, numpy.inf, self.scale))
        return numpy.rint(steps, out=steps)


def refitted(grid: Grid, values: Any, old_codes: Any, may_move_zero: bool) -> Grid:
    """New scales for the changed channels that no longer fit theirs, or have hardly any codes."""
    limits, zero = numpy.iinfo(old_codes.dtype), grid.zero.astype("float64")
    least, most = grid.by_channel(numpy.min, values), grid.by_channel(numpy.max, values)
    lowest, highest = grid.steps(least), grid.steps(most)
    is_outside = (lowest + zero < limits.min) | (highest + zero > limits.max)
    is_coarse = numpy.maximum(-lowest, highest) * _COARSE < (limits.max - limits.min) / 2
    is_coarse &= (most > least) & (limits.bits < 32)
    is_coarse &= grid.by_channel(numpy.max, grid.decode(old_codes) != values) > 0
    wanted = is_outside | is_coarse
    if may_move_zero and (zero != (limits.min + limits.max + 1) // 2).any():  # not symmetric
        scale = (most - least) / (limits.max - limits.min - 1)  # A step is kept for the rounding.
        moved = limits.min + numpy.ceil(-least / numpy.where(scale == 0, 1, scale))
        zero = numpy.where(wanted, moved, zero)
    else:
        # A symmetric grid leaves its lowest code out, as ONNX Runtime's quantiser does.
        room_below, room_above = zero - limits.min, limits.max - zero
        room_below = numpy.where(room_below == room_above + 1, room_above, room_below)
        scale = numpy.maximum(-least / room_below.clip(1), most / room_above.clip(1))
    # Rounding a half type's scale down could push a weight out.
    stored = scale.astype(grid.scale.dtype)
    stored = numpy.where(stored < scale, numpy.nextafter(stored, 2 * stored + 1), stored)
    return Grid(numpy.where(wanted, stored, grid.scale), zero.astype(grid.zero.dtype))


def rounded(grid: Grid, values: Any, old_codes: Any, name: str) -> Any:
    """Refuses to lose more of a weight than rounding does."""
    limits = numpy.iinfo(old_codes.dtype)
    steps = grid.steps(values.astype("float64" if limits.bits > 16 else values.dtype, copy=False))
    # Quantisers give a channel of zeros a scale of 0 or 1, which says nothing of its range.
    is_unused = grid.by_channel(numpy.max, old_codes != grid.zero) == 0
    is_lost = (grid.scale == 0) | (is_unused & (grid.scale == 1))
    if is_lost.any():
        is_lost = is_lost & (abs(steps * grid.scale - values) > abs(values) / _COARSE)
    steps += grid.zero
    if count := (is_lost | (steps < limits.min) | (steps > limits.max)).sum():
        raise ValueError(
            f"{count} weights of {name!r} do not fit their quantised range, and its scale or zero "
            "point cannot change, as other nodes depend on it: clamp the weights while training, "
            "or train the float model and quantise it again"
        )
    return steps.astype(old_codes.dtype)
