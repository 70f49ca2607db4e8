"""Our ops in terms of torch's, for exported programs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat, _ops, reference
from torch_ext._ops import movement
from torch_ext.cells.cell import Cell
from torch_ext.cells.operator import Operator
from torch_ext.frozen import _native
from torch_ext.program import op as program_op
from torch_ext.program import reference as program
from torch_ext.program.call import Call
from torch_ext.reference.recurrence import Named, Prepare, python_loop, recur
from torch_ext.reference.scan import scan_loop


def decompositions() -> dict[Any, Callable[..., Any]]:
    """A table for `ExportedProgram.run_decompositions` that replaces our ops with torch's own.

    The program then loads and runs without this package, at the speed of plain PyTorch. A fixed
    number of steps is unrolled; a dynamic one becomes torch's `scan` operator.
    """
    table: dict[Any, Callable[..., Any]] = {
        op.public: partial(_sequence, op.operator) for op in _ops.BY_NAME.values()
    }
    for name in _ops.BY_NAME if _native.AVAILABLE else ():
        table[getattr(torch.ops.torch_ext, f"_{name}_frozen").default] = _refuse_frozen
    return table | {
        program_op.PUBLIC: _recurrent,
        movement.broadcast_to.public: reference.broadcast_to,
        movement.sum_to.public: _sum_to,
        movement.mask_offsets: _mask_offsets,
        movement.mask_pack.public: _mask_pack,
        movement.mask_unpack.public: _mask_unpack,
    }


def _check_lengths(input: Tensor, call: Any) -> None:
    if call.lengths is not None:
        dense = call.offsets is None
        room = input.shape[int(call.batch_first)] if dense else call.offsets.diff()
        fits = (call.lengths >= 0) & (call.lengths <= room)
        _compat.assert_async(fits.all(), "lengths must lie between 0 and the number of steps")


def _recurrent(*args: Any, **named: Any) -> list[Tensor]:
    call = Call(*args, **named)
    _check_lengths(call.inputs[0], call)
    return [result.contiguous() for result in program.run(call, _loop)]


def _sequence(operator: Operator, *args: Any, **named: Any) -> list[Tensor]:
    call = operator.Call(*args, **named)
    _check_lengths(call.input, call)
    if isinstance(operator, Cell):
        results = recur(operator, call, _loop)
    else:
        results = getattr(reference, operator.name)(*call)
    return [result.contiguous() for result in results]  # later views count on the op's strides


def _refuse_frozen(*args: Any) -> None:
    raise RuntimeError("a frozen layer has no decomposition: export the model before freezing")


def _loop(
    prepare: Prepare, fixed: Named, per_step: Named, states: list[Tensor], kept: int
) -> tuple[list[Tensor], list[Tensor]]:
    if isinstance(per_step["live"].shape[0], int):
        return python_loop(prepare, fixed, per_step, states, kept)
    # In torch 2.10, scan loses the gradient through a state that starts out needing none. A sum of
    # no elements ties the states to every operand.
    operands = (*per_step.values(), *fixed.values(), *states)
    zero = sum(tensor[:0].sum() for tensor in operands if tensor.is_floating_point())
    return scan_loop(prepare, fixed, per_step, [state + zero for state in states], kept)


def _sum_to(input: Tensor, shape: Any) -> Tensor:
    return reference.sum_to(input, shape).clone(memory_format=torch.contiguous_format)


def _mask_offsets(mask: Tensor) -> list[Tensor]:
    lengths = mask.sum(1)
    counts: list[Any] = [each.item() for each in (lengths.sum(), lengths.min(), lengths.max())]
    for count in counts:
        _compat.assume(count >= 0)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return [offsets, mask.new_empty((*counts, 0))]


def _rows(mask: Tensor, offsets: Tensor, lengths: Tensor | None, spare: int) -> Tensor:
    """Each entry's jagged row, or `spare`. The reference's shapes depend on the mask's values."""
    fits = mask.sum(1) == (offsets.diff() if lengths is None else lengths)
    _compat.assert_async(fits.all(), "each row of the mask must select its component's length")
    return torch.where(mask, offsets[:-1, None] + mask.cumsum(1) - 1, spare)


def _mask_pack(
    input: Tensor, mask: Tensor, offsets: Tensor, lengths: Tensor | None, rows: int
) -> Tensor:
    values = input.new_zeros((rows + 1, *input.shape[2:]))
    return values.index_put((_rows(mask, offsets, lengths, rows),), input).narrow(0, 0, rows)


def _mask_unpack(
    values: Tensor, mask: Tensor, offsets: Tensor, lengths: Tensor | None, padding: Tensor | None
) -> Tensor:
    fill = values.new_zeros(()) if padding is None else padding.reshape(())
    extended = torch.cat([values, fill.expand(1, *values.shape[1:])])
    return extended[_rows(mask, offsets, lengths, values.shape[0])]
