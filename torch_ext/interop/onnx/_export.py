"""What the ops turn into under torch.onnx.export. Each takes the arguments of its namesake."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_ext import reference
from torch_ext._ops import SequenceOp
from torch_ext.interop.onnx._broadcast import broadcast_to
from torch_ext.interop.onnx._call import Call
from torch_ext.interop.onnx._nodes import decode, fits_node, gru_node, lstm_node
from torch_ext.interop.onnx._scan import scan_nodes
from torch_ext.reference.gru import gru_steps
from torch_ext.reference.lstm import lstm_steps

__all__ = ["broadcast_to", "write"]


def gru(
    input: Tensor,
    weights: Sequence[Tensor | None],
    states: Sequence[Tensor | None],
    lengths: Tensor | None,
    offsets: Tensor | None,
    batch_sizes: Tensor | None,
    reset: Tensor | None,
    batch_first: bool,
    direction: int,
    final_only: bool,
    linear_before_reset: bool,
    reset_gate_first: bool,
    activations: Sequence[float] | None,
    clip: float,
) -> list[Tensor]:
    call = Call(input, weights, states, lengths, reset, batch_first, direction)
    functions = decode(activations)
    if fits_node(call, functions):
        output, h = gru_node(call, linear_before_reset, reset_gate_first, functions, clip)
    else:
        steps = gru_steps(linear_before_reset, reset_gate_first, activations, clip)
        output, h = scan_nodes(call, steps)
    return [(output[..., :0] if final_only else output).to(input.dtype), h.to(input.dtype)]


def lstm(
    input: Tensor,
    weights: Sequence[Tensor | None],
    states: Sequence[Tensor | None],
    lengths: Tensor | None,
    offsets: Tensor | None,
    batch_sizes: Tensor | None,
    reset: Tensor | None,
    batch_first: bool,
    direction: int,
    coupled: bool,
    activations: Sequence[float] | None,
    clip: float,
    cell_clip: float,
    proj_clip: float,
) -> list[Tensor]:
    call = Call(input, weights, states, lengths, reset, batch_first, direction)
    functions = decode(activations)
    projects_or_normalises = any(w is not None for own in call.weights for w in own[5:])
    if fits_node(call, functions, coupled) and not (projects_or_normalises or cell_clip):
        results = lstm_node(call, coupled, functions, clip)
    else:
        results = scan_nodes(call, lstm_steps(coupled, activations, clip, cell_clip, proj_clip))
    return [result.to(input.dtype) for result in results]


def svdf(
    input: Tensor,
    weights: Sequence[Tensor | None],
    states: Sequence[Tensor | None],
    lengths: Tensor | None,
    offsets: Tensor | None,
    batch_sizes: Tensor | None,
    reset: None,
    batch_first: bool,
    rank: int,
    activation: Sequence[float] | None,
) -> list[Tensor]:
    layout = (lengths, None, None, reset, batch_first)
    return reference.svdf(input, weights, states, *layout, rank, activation)


def write(op: SequenceOp, *args: Any) -> list[Tensor]:
    try:
        _check_dense(*args[4:6])
        op.checked_shapes(*args)
    except RuntimeError as error:
        # The exporter drops the error, tries another tracer and reports only that one's failure.
        warnings.warn(str(error), stacklevel=2)
        raise
    writers: dict[str, Callable[..., list[Tensor]]] = {"gru": gru, "lstm": lstm, "svdf": svdf}
    return writers[op.name](*args)


def _check_dense(offsets: Tensor | None, batch_sizes: Tensor | None) -> None:
    if offsets is not None or batch_sizes is not None:
        got = "a PackedSequence" if offsets is None else "a nested tensor"
        raise RuntimeError(f"for ONNX, input must be dense; got {got}")
