"""The shapes of the sequence ops' results, for fake and meta tensors.

The batch size and the rows may be symbolic. The weights' sizes are made concrete: their products
with a jagged tensor's batch size would lead to guards that the compiler cannot evaluate.
"""

from typing import Any, NamedTuple

from torch_ext.reference.sequences import BIDIRECTIONAL


class Shapes(NamedTuple):
    output_width: int
    states: list[tuple[int, ...]]
    saved: tuple[int, ...]


def gru(batch: int, rows: int, weights: Any, direction: int, final_only: bool, *_: Any) -> Shapes:
    count, size = 2 if direction == BIDIRECTIONAL else 1, int(weights[1].shape[1])
    return Shapes(
        0 if final_only else count * size, [(count, batch, size)], (count, rows, 5 * size)
    )


def lstm(batch: int, rows: int, weights: Any, direction: int, coupled: bool, *_: Any) -> Shapes:
    count = 2 if direction == BIDIRECTIONAL else 1
    sums, outputs = map(int, weights[1].shape)
    cells = sums // (3 if coupled else 4)
    # The record of csrc/cells/lstm.h.
    record = sums + 2 * cells + outputs
    if len(weights) == 8 * count:
        record += 0 if weights[5] is None else outputs + cells
        record += 0 if weights[7] is None else 16
    states: list[tuple[int, ...]] = [(count, batch, outputs), (count, batch, cells)]
    return Shapes(count * outputs, states, (count, rows, record))


def svdf(batch: int, rows: int, weights: Any, rank: int, *_: Any) -> Shapes:
    filters, memory = map(int, weights[1].shape)
    units = filters // rank
    saved = (rows + batch * (memory - 1)) * filters + rows * units
    return Shapes(units, [(batch, filters * memory)], (saved,))
