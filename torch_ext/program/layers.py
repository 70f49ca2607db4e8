"""Recurrent layers and cells as parts of a step: ours and torch.nn's, in plain operations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat, _ops, reference
from torch_ext._ops import movement
from torch_ext.cells.cell import Cell
from torch_ext.cells.operator import Operator
from torch_ext.program.refusals import Refusal
from torch_ext.reference.recurrence import python_loop, recur
from torch_ext.reference.sequences import run_dense
from torch_ext.reference.svdf import padded_svdf

aten = torch.ops.aten


def _ours(operator: Operator, *args: Any, **named: Any) -> list[Tensor]:
    call = operator.Call(*args, **named)
    if not (call.lengths is call.offsets is call.batch_sizes is None):
        raise Refusal(
            "gives a recurrent layer sequences of several lengths",
            "Give the lengths to the Recurrent layer instead",
        )
    if isinstance(operator, Cell):
        return recur(operator, call, python_loop, run_dense)
    return run_dense(operator, call, padded_svdf)


def _lstm(input: Tensor, hx: Sequence[Tensor], weights: Sequence[Tensor], *options: Any) -> Any:
    """torch's own would go to oneDNN, unless it has a projection."""
    if hx[0].shape != hx[1].shape:
        return _compat.composite(aten.lstm.input, input, hx, weights, *options)
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    count, time = 4 if has_biases else 2, int(batch_first)
    finals: list[Any] = []
    for layer in range(layers):
        frames = (torch.dropout(input, dropout, training) if layer else input).unbind(time)
        directions = []
        for order in (1, -1)[: 1 + bidirectional]:
            place, outputs = len(finals), []
            state, own = [each[place] for each in hx], weights[place * count :][:count]
            for frame in frames[::order]:
                state = _compat.composite(aten.lstm_cell.default, frame, state, *own)
                outputs.append(state[0])
            directions.append(torch.stack(outputs[::order], time))
            finals.append(state)
        input = torch.cat(directions, 2)
    return input, *map(torch.stack, zip(*finals, strict=True))


def _torchs(name: str, overload: str) -> tuple[Any, Callable[..., Any]]:
    """Past the kernels that `enable()` registers."""
    return getattr(torch, name), partial(_compat.composite, getattr(getattr(aten, name), overload))


_KINDS = ("gru", "lstm", "rnn_tanh", "rnn_relu")
LAYERS: dict[Any, Callable[..., Any]] = {
    **dict(_torchs(kind, "input") for kind in _KINDS),
    **dict(_torchs(f"{kind}_cell", "default") for kind in _KINDS),
    torch.lstm: _lstm,
    **{op.public: partial(_ours, op.operator) for op in _ops.BY_NAME.values()},
    movement.broadcast_to.public: reference.broadcast_to,
}
