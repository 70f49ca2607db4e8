"""Turns TFLite's SVDF and LSTM operators into modules."""

import math

import torch
from torch import Tensor

from torch_ext.interop._layers import (
    check_shape,
    first_layer_weights,
    located,
    unused_name,
    with_weights,
)
from torch_ext.interop.litert import _operands, _options
from torch_ext.interop.litert._conventions import (
    ACTIVATIONS,
    AUX,
    LSTMS,
    UNIDIRECTIONAL,
    Operands,
    blocks,
)
from torch_ext.interop.litert._file import File, Operator
from torch_ext.interop.litert._flips import Flips
from torch_ext.nn import LSTM, SVDF

RECURRENT = ("SVDF", *LSTMS)
_FOREIGN_CELLS = ("LSTM", "RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN")


def read_layers(file: File) -> dict[str, LSTM | SVDF]:
    _operands.settle(file)
    layers: dict[str, LSTM | SVDF] = {}
    flips, operators = Flips(), {}
    for op in file.operators():
        if op.kind in (*RECURRENT, *_FOREIGN_CELLS):
            name = unused_name(op.output.own_name or f"{op.kind}_{len(layers)}", layers)
            with located(f"{op.kind} operator {name!r}"):
                if op.kind in _FOREIGN_CELLS:
                    raise ValueError(f"only SVDF, {' and '.join(LSTMS)} can be loaded")
                reverse = LSTMS.get(op.kind) is UNIDIRECTIONAL and flips.claim(op)
                layers[name] = read_layer(op, reverse)
            operators[name] = op
    flips.refuse_the_rest(operators)
    return layers


def read_layer(op: Operator, reverse: bool = False) -> LSTM | SVDF:
    return _svdf(op) if op.kind == "SVDF" else _lstm(op, reverse)


def _activation(op: Operator) -> str:
    _options.check(op.options)
    if not op.output.is_quantised:
        return ACTIVATIONS[op.options.fusedActivationFunction]
    # The integer kernels look at no activation. The SVDF's only saturates, which may stand for one.
    if op.kind != "SVDF":
        return "tanh"
    scale, zero, dtype = op.output.whole_grid()
    low, high = ((code - zero) * scale for code in (torch.iinfo(dtype).min, torch.iinfo(dtype).max))
    if low == 0:
        return "relu6" if abs(high - 6) <= scale else "relu"
    is_unit = abs(max(-low, high) - 1) <= scale
    return "relu1" if is_unit else "identity"


def _cell_clip(op: Operator) -> float | None:
    """An integer cell state has a limit in any case."""
    clip, state = max(op.options.cellClip, 0), op.input(LSTMS[op.kind][0].states[1])
    if state.is_quantised:
        return min(clip or math.inf, state.whole_grid().scale * 2**15)
    return clip or None


def _svdf(op: Operator) -> SVDF:
    weights = {"weights_feature": op.constant(1), "weights_time": op.constant(2)}
    check_shape(weights["weights_feature"], "weights_feature", ("filters", "input_size"))
    (filters, input_size), rank = weights["weights_feature"].shape, op.options.rank
    if rank < 1 or filters % rank:
        raise ValueError(f"rank must divide the {filters} filters, got {rank}")
    check_shape(weights["weights_time"], "weights_time", (filters, "memory_size"))
    if op.has(3):
        weights["bias"] = op.constant(3)
        check_shape(weights["bias"], "bias", (filters // rank,))
    sizes = (input_size, filters // rank, weights["weights_time"].shape[1], rank)
    return with_weights(SVDF(*sizes, op.has(3), _activation(op), device="meta"), weights)


def _lstm(op: Operator, reverse: bool) -> LSTM:
    operands = LSTMS[op.kind]
    if any(op.has(position) for position in AUX):
        raise ValueError("it has an aux input, which torch_ext.lstm takes but no module does")
    directions = [_direction(op, each) for each in operands]
    outlines = [{stem: list(w.shape) for stem, w in weights.items()} for weights in directions]
    if outlines[0] != outlines[-1]:
        raise ValueError(
            f"a module's directions must be alike, got {outlines[0]} and {outlines[-1]}"
        )
    weights, activation = directions[0], _activation(op)
    if activation == "identity":
        raise ValueError(
            "it must have an activation, got none: the specification then gives o * c, and "
            "LiteRT's kernel o times the candidate"
        )
    coupled = not op.has(operands[0].weights["weight_ih"][0])
    projects = "weight_hr" in weights
    layer = LSTM(
        weights["weight_ih"].shape[1],
        weights["weight_ih"].shape[0] // (3 if coupled else 4),
        batch_first=not op.options.timeMajor,
        bidirectional=len(directions) == 2,
        proj_size=weights["weight_hr"].shape[0] if projects else 0,
        device="meta",
        reverse=reverse,
        peephole="weight_peephole" in weights,
        coupled=coupled,
        layer_norm="weight_ln" in weights,
        proj_bias="bias_hr" in weights,
        activations=None if activation == "tanh" else ["sigmoid", activation, activation],
        cell_clip=_cell_clip(op),
        proj_clip=(op.options.projClip or None) if projects else None,  # It acts on nothing else.
    )
    named = first_layer_weights(directions)
    for name, parameter in layer.named_parameters():
        check_shape(named[name], name, parameter.shape)
    return with_weights(layer, named)


def _direction(op: Operator, operands: Operands) -> dict[str, Tensor]:
    coupled = not op.has(operands.weights["weight_ih"][0])
    weights = {}
    for stem, positions in operands.weights.items():
        used = blocks(positions, coupled)
        if stem in ("weight_ih", "weight_hh", "bias_ih") or any(map(op.has, used)):
            parts = [op.constant(position) for position in used]
            if stem == "weight_hh":  # It may be stored as its diagonal.
                parts = [_matrix(op, part) for part in parts]
            for position, part in zip(used, parts, strict=True):
                check_shape(part, f"input {position}", parts[0].shape)
            weights[stem] = torch.cat(parts)
    check_shape(weights["weight_ih"], "the input weights", ("gates * cells", "input_size"))
    return {**weights, "bias_hh": torch.zeros_like(weights["bias_ih"])}


def _matrix(op: Operator, weight: Tensor) -> Tensor:
    if weight.dim() != 1:
        return weight
    op.graph.file.allowance.spend(len(weight) ** 2, "a diagonal weight, as a matrix,")
    return weight.diag()
