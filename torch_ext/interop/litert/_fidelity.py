"""Refuses an int8 file that is far from the float one on the calibration."""

from collections import defaultdict
from collections.abc import Sequence

from torch_ext.interop.litert._calibration import Batch, Ranges, run
from torch_ext.interop.litert._conventions import LSTMS, UNIDIRECTIONAL
from torch_ext.interop.litert._file import File, Operator, Slot

# At the end of a stack, these turn any near tie into a large error. So their input is held to the
# tolerance, and this share of their own values may exceed it.
_DECIDING, _NEAR_TIES = ("SOFTMAX", "LOGISTIC"), 0.01


def check(
    exact: File, rounded: File, batches: Sequence[Batch], ranges: Ranges, tolerance: float
) -> None:
    (graph,) = exact.graphs
    twins = dict(zip(rounded.graphs[0].tensors, graph.tensors, strict=False))
    largest: dict[Slot, float] = defaultdict(float)
    far: dict[Slot, int] = defaultdict(int)
    for expected, actual in zip(run(exact, batches), run(rounded, batches), strict=True):
        for twin, value in actual.items():
            slot = twins[twin]
            errors, (low, high) = (value - expected[slot]).abs(), ranges[slot]
            largest[slot] = max(largest[slot], errors.max().item())
            # No grid can do better than its own step.
            far[slot] += int(
                (errors > max(tolerance * (high - low), twin.whole_grid().scale)).sum()
            )

    last = graph.operators[-1]
    judged = last.output
    values = sum(int(batch.lengths.sum()) for batch in batches) * judged.shape[-1]
    if last.kind in _DECIDING and far[judged] <= _NEAR_TIES * values:
        judged = last.input(0)
    if far[judged]:
        first, (low, high) = next(op for op in graph.operators if far[op.output]), ranges[judged]
        raise ValueError(
            f"in int8, {judged.name!r} would be off by {largest[judged]:.3g} on the calibration, "
            f"where it spans [{low:.3g}, {high:.3g}] and tolerance allows {tolerance} of that. The "
            f"first tensor that far off is {first.output.name!r}. {_cause(first, rounded, ranges)}"
        )


def _cause(op: Operator, rounded: File, ranges: Ranges) -> str:
    if op.kind == "LOG_SOFTMAX" and ranges[op.output][0] < -16:
        return "An int8 LogSoftmax saturates at -16"
    if op.kind not in LSTMS:
        return "It depends on finer steps than 8 bits give it or its inputs"
    at = UNIDIRECTIONAL[0].states[1]
    cell = rounded.graphs[0].operators[op.graph.operators.index(op)].input(at)
    peak, limit = max(map(abs, ranges[op.input(at)])), cell.whole_grid().scale * 2**15
    if peak > limit:
        return f"Its cell state {cell.name!r} reaches {peak:.0f}, but saturates at {limit:.0f}"
    return (
        "An int8 LSTM feeds its rounding back, and saturates a gate's sum at 8, both before and "
        "after it adds the recurrent part"
    )
