"""Turns TFLite's SVDF and LSTM operators into modules."""

import warnings
from pathlib import Path

import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from torch_ext.interop._layers import (
    check_shape,
    first_layer_weights,
    located,
    unused_name,
    with_weights,
)
from torch_ext.interop.litert._conventions import (
    ACTIVATIONS,
    AUX,
    BIDIRECTIONAL,
    UNIDIRECTIONAL,
    Operands,
    blocks,
)
from torch_ext.interop.litert._file import Operator, read_operators
from torch_ext.nn import LSTM, SVDF

_LSTMS = {
    "UNIDIRECTIONAL_SEQUENCE_LSTM": UNIDIRECTIONAL,
    "BIDIRECTIONAL_SEQUENCE_LSTM": BIDIRECTIONAL,
}
_FOREIGN_CELLS = ("LSTM", "RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN")


def read_layers(path: Path) -> dict[str, LSTM | SVDF]:
    layers: dict[str, LSTM | SVDF] = {}
    with located(str(path)):
        for op in read_operators(path):
            if op.kind in ("SVDF", *_LSTMS, *_FOREIGN_CELLS):
                own_name = (op.output.name or b"").decode(errors="replace")
                name = unused_name(own_name or f"{op.kind}_{len(layers)}", layers)
                with located(f"{op.kind} operator {name!r}"):
                    if op.kind in _FOREIGN_CELLS:
                        raise ValueError(f"only SVDF, {' and '.join(_LSTMS)} can be loaded")
                    layers[name] = _svdf(op) if op.kind == "SVDF" else _lstm(op)
        if not layers:
            raise ValueError(
                "the model has no recurrent layer: no SVDF or sequence LSTM operator. "
                "Cells that a converter has unrolled or put in a WHILE loop are not recognised"
            )
    return layers


def _activation(op: Operator) -> str:
    code = op.options.fusedActivationFunction
    if not 0 <= code < len(ACTIVATIONS):
        got = "SIGN_BIT" if code == schema.ActivationFunctionType.SIGN_BIT else f"code {code}"
        raise ValueError(f"the activation must be one of {', '.join(ACTIVATIONS)}; got {got}")
    return ACTIVATIONS[code]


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
    activation = _activation(op)
    # The integer kernel only saturates, which acts as its ReLU if zero is the lowest value.
    if op.output.type == schema.TensorType.INT8 and op.output.quantization.zeroPoint[0] > -128:
        activation = "identity"
    sizes = (input_size, filters // rank, weights["weights_time"].shape[1], rank)
    return with_weights(SVDF(*sizes, op.has(3), activation, device="meta"), weights)


def _lstm(op: Operator) -> LSTM:
    operands = _LSTMS[op.kind]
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
        warnings.warn(
            "an LSTM with no activation gives o * c here, as specified; LiteRT's own kernel "
            "puts the candidate in place of c",
            stacklevel=4,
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
        reverse=len(directions) == 1 and op.between_flips(0 if op.options.timeMajor else 1),
        peephole="weight_peephole" in weights,
        coupled=coupled,
        layer_norm="weight_ln" in weights,
        proj_bias="bias_hr" in weights,
        activations=None if activation == "tanh" else ["sigmoid", activation, activation],
        cell_clip=op.options.cellClip or None,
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
                parts = [part.diag() if part.dim() == 1 else part for part in parts]
            for position, part in zip(used, parts, strict=True):
                check_shape(part, f"input {position}", parts[0].shape)
            weights[stem] = torch.cat(parts)
    check_shape(weights["weight_ih"], "the input weights", ("gates * cells", "input_size"))
    return {**weights, "bias_hh": torch.zeros_like(weights["bias_ih"])}
