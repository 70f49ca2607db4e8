"""Writes a cell as one ONNX GRU or LSTM node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._activations import DEFAULTS, NAMES, Activation
from torch_ext.interop.onnx._call import Call
from torch_ext.interop.onnx._conventions import (
    ACTIVATIONS,
    DIRECTIONS,
    PARAMETER_QUEUES,
    negation_complements,
    reorder,
)

_ONNX_NAMES = {ours: (name, count) for name, (ours, count) in ACTIVATIONS.items()}


def decode(triples: Sequence[float] | None) -> list[Activation]:
    """An op's activations; none for the usual ones, which are ONNX's defaults too."""
    functions = []
    for first in range(0, len(triples or ()), 3):
        assert triples is not None
        name = NAMES[int(triples[first])]
        functions.append(Activation(name, *triples[first + 1 :][: len(DEFAULTS[name])]))
    return [Activation("linear", 1.0, 0.0) if f.name == "identity" else f for f in functions]


def fits_node(call: Call, functions: Sequence[Activation], coupled: bool = False) -> bool:
    """Whether a node can express what GRU and LSTM share. ONNX Runtime's refuse float64."""
    return (
        call.reset is None
        and call.input.dtype == torch.float32
        and all(f.name in _ONNX_NAMES for f in functions)
        and all(f.alpha == 1 for f in functions if f.name == "softplus")
        and (not coupled or all(negation_complements(gate) for gate in functions[::3]))
    )


def gru_node(
    call: Call,
    linear_before_reset: bool,
    reset_gate_first: bool,
    functions: Sequence[Activation],
    clip: float,
) -> list[Tensor]:
    weights = call.weights
    if reset_gate_first:
        weights = [_reordered(own, "rzh", "zrh") for own in weights]
    attributes = {"linear_before_reset": int(linear_before_reset), **_attributes(functions, clip)}
    return _node("GRU", call, weights, [], attributes)


def lstm_node(
    call: Call, coupled: bool, functions: Sequence[Activation], clip: float
) -> list[Tensor]:
    # ONNX does not say which of two coupled gates is read, so both are written.
    gates = "fco" if coupled else "ifco"
    weights = [_reordered(own[:4], gates, "iofc") for own in call.weights]
    peepholes = [w for own in call.weights for w in own[4:5] if w is not None]
    peepholes = _reordered(peepholes, gates.replace("c", ""), "iof")
    attributes = {"input_forget": int(coupled), **_attributes(functions, clip)}
    return _node("LSTM", call, weights, [torch.stack(peepholes)] if peepholes else [], attributes)


def _reordered(tensors: Sequence[Tensor | None], source: str, target: str) -> list[Any]:
    return [None if tensor is None else reorder(tensor, source, target) for tensor in tensors]


def _attributes(functions: Sequence[Activation], clip: float) -> dict[str, Any]:
    """Spells out every parameter, since runtimes disagree on the defaults."""
    attributes: dict[str, Any] = {"clip": clip} if clip else {}
    for function in functions:
        name, count = _ONNX_NAMES[function.name]
        attributes.setdefault("activations", []).append(name)
        for queue, value in zip(
            PARAMETER_QUEUES[:count], (function.alpha, function.beta), strict=False
        ):
            attributes.setdefault(queue, []).append(value)
    return attributes


def _node(
    op_type: str,
    call: Call,
    weights: list[list[Any]],
    last_inputs: list[Tensor],
    attributes: dict[str, Any],
) -> list[Tensor]:
    x, lengths = call.input, call.lengths
    if call.batch_first:
        x = x.transpose(0, 1)  # ONNX Runtime refuses layout = 1.
    steps, batch = x.shape[:2]
    count, size = len(weights), weights[0][1].shape[1]
    inputs = [
        x,
        torch.stack([own[0] for own in weights]),
        torch.stack([own[1] for own in weights]),
        _joined_biases(weights),
        None if lengths is None else lengths.to(torch.int32),
        *call.states,
        *last_inputs,
    ]
    shapes = [(steps, count, batch, size), *[(count, batch, size)] * len(call.states)]
    y, *finals = torch.onnx.ops.symbolic_multi_out(
        op_type,
        inputs,
        {"hidden_size": size, "direction": DIRECTIONS[call.direction], **attributes},
        dtypes=[x.dtype] * len(shapes),
        shapes=shapes,
    )
    if lengths is not None:
        # For length 0, ONNX Runtime gives zeros rather than the initial state.
        finals = [
            final if initial is None else torch.where((lengths == 0)[:, None], initial, final)
            for initial, final in zip(call.states, finals, strict=True)
        ]
    y = y.permute(2, 0, 1, 3) if call.batch_first else y.transpose(1, 2)
    return [y.flatten(2), *finals]


def _joined_biases(weights: list[list[Any]]) -> Tensor | None:
    biases = [bias for own in weights for bias in own[2:]]
    given = [bias for bias in biases if bias is not None]
    if not given:
        return None
    filled = [torch.zeros_like(given[0]) if bias is None else bias for bias in biases]
    return torch.cat(filled).reshape(len(weights), -1)
