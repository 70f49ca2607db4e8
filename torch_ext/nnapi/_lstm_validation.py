"""The rules of BIDIRECTIONAL_SEQUENCE_LSTM's operands."""

from collections.abc import Sequence
from typing import Any

from torch_ext.nnapi import _lstm_operands as at
from torch_ext.nnapi._operands import Operands


def validate_bidirectional_sequence_lstm(operands: Sequence[Any], num_outputs: int) -> int:
    """Returns the feature level that the call needs, 3 or 4, or raises a ValueError."""
    checked_operands(operands, num_outputs)
    return 3 if num_outputs <= 2 else 4


def checked_operands(values: Sequence[Any], num_outputs: int) -> Operands:
    operands = Operands(values, at.NAMES, input_rank=3)
    if type(num_outputs) is not int or num_outputs not in (1, 2, 5, 6):
        raise ValueError(f"num_outputs must be 1, 2, 5 or 6, got {num_outputs!r}")
    operands.activation(at.ACTIVATION)
    operands.limit(at.CELL_CLIP)
    operands.limit(at.PROJ_CLIP)
    merged = operands.flag(at.MERGE_OUTPUTS)
    if merged != (num_outputs in (1, 5)):
        operands.refuse(
            at.MERGE_OUTPUTS, f"must be {not merged} for {num_outputs} output(s), got {merged}"
        )

    *leading, features = operands.input.shape
    batch = leading[1 if operands.flag(at.TIME_MAJOR) else 0]
    aux = operands.optional(at.AUX_INPUT, *leading, None)
    aux_weights = [index for side in at.SIDES for index in side.aux if operands.given(index)]
    if aux_weights and aux is None:
        operands.refuse(
            at.AUX_INPUT, f"is required with {operands.label(aux_weights[0])}, got None"
        )
    aux_features = None if aux is None else aux.shape[2]
    forward, backward = at.SIDES
    if aux_features is not None and not aux_weights:
        _check_side(operands, forward, batch, features, None)
        _check_side(operands, backward, batch, aux_features, None)
    else:
        for side in at.SIDES:
            _check_side(operands, side, batch, features, aux_features)
    return operands


def _check_side(
    operands: Operands, side: at.Side, batch: int, features: int, aux_features: int | None
) -> None:
    cells = operands.tensor(side.input[3], None, features).shape[0]
    if cells == 0:
        operands.refuse(side.input[3], "must have at least one row, got 0")
    projects = operands.given(side.projection)
    outputs = operands.tensor(side.recurrent[3], cells, None if projects else cells).shape[1]
    coupled = not operands.given(side.input[0])

    def check_gates(indices: range, *shape: int, required: bool = True) -> None:
        if coupled and operands.given(indices[0]):
            operands.refuse(
                indices[0], f"must be omitted when {operands.label(side.input[0])} is, got a value"
            )
        _check_group(operands, indices[coupled:], shape, required)

    check_gates(side.input, cells, features)
    check_gates(side.recurrent, cells, outputs)
    check_gates(side.bias, cells)
    check_gates(side.layer_norm, cells, required=False)
    if aux_features is not None:
        check_gates(side.aux, cells, aux_features)
    # With coupled gates the input peephole may be there, and is ignored.
    skipped = coupled and not operands.given(side.peephole[0])
    _check_group(operands, side.peephole[skipped:], (cells,), required=False)

    operands.optional(side.projection, outputs, cells)
    if operands.optional(side.projection_bias, outputs) is not None and not projects:
        operands.refuse(
            side.projection, f"is required with {operands.label(side.projection_bias)}, got None"
        )
    operands.tensor(side.h, batch, outputs)
    operands.tensor(side.c, batch, cells)


def _check_group(
    operands: Operands, indices: range, shape: tuple[int, ...], required: bool
) -> None:
    """All of the operands or, unless they are required, none."""
    present = [index for index in indices if operands.given(index)]
    for index in indices if required or present else ():
        if present and not operands.given(index):
            operands.refuse(index, f"is required with {operands.label(present[0])}, got None")
        operands.tensor(index, *shape)
