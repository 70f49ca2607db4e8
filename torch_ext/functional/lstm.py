"""NNAPI's bidirectional sequence LSTM, with named arguments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext import _ops
from torch_ext._activations import ActivationLike, encode, encode_limit
from torch_ext._batch import Batch, Lengths
from torch_ext._checks import check_storage, check_tensor, checked_flag, describe_state
from torch_ext.cells import LSTM
from torch_ext.cells.operator import BIDIRECTIONAL

State = tuple[Tensor, Tensor]


class LSTMWeights(NamedTuple):
    """One direction's weights, for C cells and O outputs.

    The G gate blocks are input, forget, cell, output. With `coupled`, the input gate is one minus
    the forget gate and has no block anywhere.
    """

    input: Tensor  # [G*C, I]
    recurrent: Tensor  # [G*C, O]
    bias: Tensor | None = None  # [G*C]
    peephole: Tensor | None = None  # [(G-1)*C]: input, forget, output
    projection: Tensor | None = None  # [O, C]
    projection_bias: Tensor | None = None  # [O]
    layer_norm: Tensor | None = None  # [G*C]
    aux: Tensor | None = None  # [G*C, A]
    coupled: bool = False


class LSTMOutput(NamedTuple):
    """What `lstm` returns: the output, and each direction's final (h, c)."""

    output: Any  # a tensor, or the pair (forward, backward) when not merged
    forward_state: State | None
    backward_state: State | None


class _Direction(NamedTuple):
    code: int
    input: Tensor
    weights: dict[str, Tensor | None]  # by the declaration's stems
    coupled: bool
    state: State | None


def lstm(
    input: Tensor,
    forward: LSTMWeights | None = None,
    backward: LSTMWeights | None = None,
    *,
    forward_state: State | None = None,
    backward_state: State | None = None,
    sequence_lengths: Lengths | None = None,
    aux_input: Tensor | None = None,
    activations: Sequence[ActivationLike] | None = None,
    clip: float | None = None,
    cell_clip: float | None = None,
    proj_clip: float | None = None,
    batch_first: bool = False,
    reset: Tensor | None = None,
    merge_outputs: bool = True,
) -> LSTMOutput:
    """Runs an LSTM in either direction or both. The two may differ in sizes and options.

    Args:
        input: [T, B, I], [B, T, I] with `batch_first`, or jagged [B, j, I].
        forward_state, backward_state: (h [B, O], c [B, C]); zeros by default.
        sequence_lengths: B lengths. Steps past a length are never read and give zeros.
        aux_input: like the input, with A features. With `aux` weights both directions read both
            inputs; without, the backward direction reads this one alone.
        activations: for the gates, the candidate and the cell's output, per direction;
            sigmoid, tanh and tanh by default.
        clip: bounds the arguments of the gates and the candidate, as in ONNX.
        cell_clip, proj_clip: bound the cell state and the projected output.
        reset: bool or 0/1, in the input's leading dims; True cuts the sequence before that step.
        merge_outputs: whether to concatenate the directions' features, or return them as a pair.

    Returns:
        The output in the input's form, and each direction's final (h, c). What belongs to an
        absent direction is None.
    """
    batch = Batch(input, sequence_lengths, reset, batch_first)
    merge_outputs = checked_flag(merge_outputs, "merge_outputs")
    sides = [("forward", forward, forward_state), ("backward", backward, backward_state)]
    for side in sides:
        _check_side(*side)
    inputs = _linked_inputs(batch, aux_input, forward, backward)
    directions = [
        _Direction(
            code,
            inputs[code],
            _op_weights(weights),
            checked_flag(weights.coupled, f"{name}.coupled"),
            state,
        )
        for code, (name, weights, state) in enumerate(sides)
        if weights is not None
    ]
    triples = encode(activations, len(LSTM.activations), len(directions))
    limits = {
        "clip": encode_limit(clip, "clip"),
        "cell_clip": encode_limit(cell_clip, "cell_clip"),
        "proj_clip": encode_limit(proj_clip, "proj_clip"),
    }

    if len(directions) == 2 and _alike(*directions):
        merged, states = _run(directions, batch, triples, limits)
        outputs = (
            [merged] if merge_outputs else [x.contiguous() for x in merged.tensor_split(2, -1)]
        )
    else:
        outputs, states = [], []
        for index, direction in enumerate(directions):
            share = len(triples or ()) // len(directions)
            own_triples = triples and triples[share * index : share * (index + 1)]
            output, own_states = _run([direction], batch, own_triples, limits)
            outputs.append(output)
            states += own_states

    def by_side(results: list[Any]) -> tuple[Any, Any]:
        return None if forward is None else results[0], None if backward is None else results[-1]

    if not merge_outputs:
        return LSTMOutput(by_side([batch.wrap(output) for output in outputs]), *by_side(states))
    merged = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
    return LSTMOutput(batch.wrap(merged), *by_side(states))


def _check_side(name: str, weights: LSTMWeights | None, state: State | None) -> None:
    if weights is None:
        if state is not None:
            raise ValueError(f"{name}_state needs {name} weights, got None")
        return
    if not isinstance(weights, LSTMWeights):
        raise TypeError(f"{name} must be an LSTMWeights or None, got {type(weights).__name__}")
    for index, field in enumerate(LSTMWeights._fields[:-1]):
        if index < 2 or weights[index] is not None:
            check_tensor(weights[index], f"{name}.{field}")
    if state is not None and not (
        isinstance(state, (tuple, list))
        and len(state) == 2
        and all(isinstance(part, Tensor) and part.dim() == 2 for part in state)
    ):
        raise ValueError(f"{name}_state must be (h [B, O], c [B, C]), got {describe_state(state)}")
    for part in state or ():
        check_storage(part, f"{name}_state")


def _linked_inputs(
    batch: Batch,
    aux_input: Tensor | None,
    forward: LSTMWeights | None,
    backward: LSTMWeights | None,
) -> tuple[Tensor, Tensor]:
    """What the forward and the backward direction read."""
    given = [side for side in (("forward", forward), ("backward", backward)) if side[1] is not None]
    if not given:
        raise ValueError("lstm needs forward or backward weights, got neither")
    cross_linked = [weights.aux is not None for _, weights in given if weights is not None]
    if any(cross_linked) and (aux_input is None or not all(cross_linked)):
        raise ValueError("aux weights need an aux_input, and must be given for every direction")
    values = batch.values
    if aux_input is None:
        return values, values
    aux = batch.companion(aux_input, "aux_input", 3)
    if aux.shape[:-1] != values.shape[:-1] or aux.device != values.device:
        raise ValueError(
            f"aux_input must have the input's leading shape {list(values.shape[:-1])} on "
            f"{values.device}, got shape {list(aux.shape)} on {aux.device}"
        )
    if aux.dtype != values.dtype and not torch.is_autocast_enabled(values.device.type):
        raise TypeError(f"aux_input must be {values.dtype}, like the input, got {aux.dtype}")
    if not any(cross_linked):
        if backward is None:
            raise ValueError("aux_input needs aux weights or a backward direction, got neither")
        return values, aux
    for name, weights in given:
        assert weights is not None and weights.aux is not None
        check_storage(weights.input, f"{name}.input")
        check_storage(weights.aux, f"{name}.aux")
        shape = [weights.input.shape[0], aux.shape[-1]]
        if list(weights.aux.shape) != shape or weights.aux.dtype != weights.input.dtype:
            raise ValueError(
                f"{name}.aux must be {weights.input.dtype} of shape {shape}, "
                f"got {weights.aux.dtype} of shape {list(weights.aux.shape)}"
            )
    # W x + V aux is one product of the concatenations.
    check_storage(values, "input")
    check_storage(aux, "aux_input")
    joined = torch.cat([values, aux], -1)
    return joined, joined


def _op_weights(w: LSTMWeights) -> dict[str, Tensor | None]:
    return {
        "weight_ih": w.input if w.aux is None else torch.cat([w.input, w.aux], -1),
        "weight_hh": w.recurrent,
        "bias_ih": w.bias,
        "weight_peephole": w.peephole,
        "weight_hr": w.projection,
        "bias_hr": w.projection_bias,
        "weight_ln": w.layer_norm,
    }


def _alike(a: _Direction, b: _Direction) -> bool:
    """Whether one call of the op can run both, side by side."""

    def outline(direction: _Direction) -> list[Any]:
        tensors = [*direction.weights.values(), *(direction.state or ())]
        return [None if t is None else (t.shape, t.dtype, t.device) for t in tensors]

    return a.input is b.input and a.coupled == b.coupled and outline(a) == outline(b)


def _run(
    directions: list[_Direction],
    batch: Batch,
    triples: list[float] | None,
    limits: dict[str, float],
) -> tuple[Tensor, list[State]]:
    first = directions[0]
    given = [direction.state for direction in directions if direction.state is not None]
    initial = [torch.stack([state[i] for state in given]) if given else None for i in (0, 1)]
    output, h, c = _ops.lstm(
        first.input,
        LSTM.slots([direction.weights for direction in directions]),
        initial,
        **batch.layout,
        direction=BIDIRECTIONAL if len(directions) == 2 else first.code,
        coupled=first.coupled,
        activations=triples,
        **limits,
    )
    states = [(h[index], c[index]) for index in range(len(directions))]
    if batch.jagged and torch.compiler.is_compiling():
        # A graph that returns a jagged tensor may not return two views of one tensor.
        states = [(own_h.clone(), own_c.clone()) for own_h, own_c in states]
    return output, states
