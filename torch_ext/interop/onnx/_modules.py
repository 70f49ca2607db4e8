"""The module for a recurrent node's attributes, and its parameters for the node's weights."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torch_ext import nn
from torch_ext._activations import Activation, ActivationLike
from torch_ext.cells import CELLS
from torch_ext.interop._layers import caller_level, check_shape, first_layer_weights, with_weights
from torch_ext.interop.onnx._conventions import (
    ACTIVATIONS,
    DIRECTIONS,
    PARAMETER_QUEUES,
    QUANTISED_LSTM,
    negation_complements,
    node_weights,
    reorder,
    without_candidate,
)
from torch_ext.interop.onnx._protos import attributes_of, kind
from torch_ext.interop.onnx._stored import Stored
from torch_ext.nn._stack import SUFFIXES, RecurrentStack

INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
WEIGHTS = ("W", "R", "B", "P")
STANDARD = {cell.onnx.op_type: cell for cell in CELLS.values()}
RECURRENT = {**STANDARD, QUANTISED_LSTM: STANDARD["LSTM"]}
_BY_LOWER_NAME = {name.lower(): entry for name, entry in ACTIVATIONS.items()}


def weight_inputs(node: Any) -> dict[str, int]:
    """The position of each weight that a node has."""
    given = zip(INPUTS, node.input, strict=False)
    return {name: at for at, (name, value) in enumerate(given) if value and name in WEIGHTS}


def read_layer(node: Any, stored: Stored) -> RecurrentStack:
    if kind(node) not in RECURRENT:
        raise ValueError(
            f"only the standard operators {', '.join(STANDARD)} and {QUANTISED_LSTM} have a "
            "torch_ext module"
        )
    tensors = {}
    for name, position in weight_inputs(node).items():
        value = node.input[position]
        if kind(node) == QUANTISED_LSTM and value in stored.quantised:
            tensors[name] = stored.read(value).mT
        elif (tensor := stored.constants.tensor(value)) is not None:
            tensors[name] = tensor
        else:
            raise ValueError(f"{name} must be a constant, but {value!r} is only known at run time")
    layer = empty_layer(kind(node), attributes_of(node), tensors)
    return with_weights(layer, parameters_of(layer, tensors))


def empty_layer(
    op_type: str, given: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> RecurrentStack:
    """A layer on the meta device, for a node with these attributes and weights."""
    # Each attribute is popped where it takes effect, so that none goes unnoticed.
    attributes, cell = dict(given), RECURRENT[op_type]
    attributes.pop("output_sequence", None)  # Before opset 7 it said whether Y may be left out.
    direction = _choice(attributes, "direction", DIRECTIONS)
    count = 2 if direction == "bidirectional" else 1
    for name in WEIGHTS[:2]:
        if name not in tensors:
            raise ValueError(f"the required input {name} is missing")
    check_shape(tensors["R"], "R", (count, "gates * hidden_size", "hidden_size"))
    size = attributes.pop("hidden_size", tensors["R"].shape[2])
    _check_weights(tensors, count, len(cell.onnx.gates), size)
    functions = _activations(attributes, count, len(cell.activations))
    options = {
        "bias": "B" in tensors,
        "batch_first": bool(_choice(attributes, "layout", (0, 1))),
        "bidirectional": count == 2,
        "reverse": direction == "reverse",
        "activations": functions,
        "clip": attributes.pop("clip", None),
        "device": "meta",
    }
    for attribute, keyword in cell.onnx.flags.items():
        options[keyword] = bool(_choice(attributes, attribute, (0, 1)))
    if "P" in tensors and cell.onnx.peephole:
        options["peephole"] = True
    layer = getattr(nn, cell.module)(tensors["W"].shape[2], size, **options)
    if len(layer._gates()) < len(cell.onnx.gates):
        _check_coupling((functions or [])[:: len(cell.activations)])
    if attributes:
        raise ValueError(f"unknown attributes: {', '.join(attributes)}")
    return layer


def parameters_of(layer: RecurrentStack, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    source, target = layer._cell.onnx.gates, layer._gates()
    if len(target) < len(source):
        # ONNX Runtime couples by the input gate and never reads the forget gate's blocks.
        source = source.replace("f", "_")
    indices = range(1 + layer.bidirectional)
    return first_layer_weights([_direction(tensors, index, source, target) for index in indices])


def node_weights_of(layer: Any, like: RecurrentStack) -> dict[str, Tensor]:
    """The inverse of `parameters_of`, for a layer with the settings of `like`."""
    directions = [
        {stem: getattr(layer, f"{stem}_l0{suffix}", None) for stem in like._cell.stems}
        for suffix in SUFFIXES[: 1 + like.bidirectional]
    ]
    return dict(zip(WEIGHTS, node_weights(like._cell, like._gates(), directions), strict=False))


def _check_coupling(gates: list[ActivationLike]) -> None:
    functions = [Activation(gate) if isinstance(gate, str) else gate for gate in gates]
    if not all(negation_complements(gate.name, gate.beta) for gate in functions):
        raise ValueError(
            f"input_forget needs gates with f(-x) = 1 - f(x), such as Sigmoid; got {gates}"
        )


def _choice(attributes: dict[str, Any], name: str, choices: tuple[Any, ...]) -> Any:
    """The first choice is the default."""
    value = attributes.pop(name, choices[0])
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")
    return value


def _check_weights(tensors: Mapping[str, Tensor], count: int, gates: int, size: int) -> None:
    shapes: dict[str, tuple[int | str, ...]] = {
        "W": (count, gates * size, "input_size"),
        "R": (count, gates * size, size),
        "B": (count, 2 * gates * size),
        "P": (count, 3 * size),
    }
    for name, tensor in tensors.items():
        check_shape(tensor, name, shapes[name])
        if not tensor.is_floating_point():
            raise ValueError(f"{name} must have a float type, got {tensor.dtype}")


def _activations(
    attributes: dict[str, Any], directions: int, per_direction: int
) -> list[ActivationLike] | None:
    names = [name.decode() for name in attributes.pop("activations", ())]
    count = directions * per_direction
    if count == 1 and len(names) == 2:  # ONNX's own default lists two, whatever the direction
        del names[1]
    queues = [list(attributes.pop(queue, ())) for queue in PARAMETER_QUEUES]
    if len(names) not in (0, count):
        raise ValueError(f"activations must list {count} functions, got {names}")
    functions = [_activation(name, queues) for name in names]
    if Activation("thresholded_relu") in functions:
        message = "ThresholdedRelu has no alpha and gets ONNX's default, 1; ONNX Runtime uses 0"
        warnings.warn(message, stacklevel=caller_level())
    for label, rest in zip(PARAMETER_QUEUES, queues, strict=True):
        if rest:
            warnings.warn(
                f"{label} has values that no activation takes: {rest}", stacklevel=caller_level()
            )
    return functions or None


def _activation(name: str, queues: list[list[float]]) -> ActivationLike:
    if name.lower() not in _BY_LOWER_NAME:
        raise ValueError(f"an activation must be one of {', '.join(ACTIVATIONS)}; got {name!r}")
    ours, count = _BY_LOWER_NAME[name.lower()]
    parameters = [queue.pop(0) if queue else None for queue in queues[:count]]
    if None in parameters and ours in ("linear", "scaled_tanh"):
        raise ValueError(
            f"{name} needs a value in {' and '.join(PARAMETER_QUEUES)}, since ONNX gives it no "
            f"default; got {parameters}"
        )
    return Activation(ours, *parameters) if parameters else ours


def _direction(
    tensors: Mapping[str, Tensor], index: int, source: str, target: str
) -> dict[str, Tensor]:
    weights = {"weight_ih": tensors["W"][index], "weight_hh": tensors["R"][index]}
    if "B" in tensors:
        weights["bias_ih"], weights["bias_hh"] = tensors["B"][index].chunk(2)
    weights = {stem: reorder(weight, source, target) for stem, weight in weights.items()}
    if "P" in tensors:
        gates = map(without_candidate, (source, target))
        weights["weight_peephole"] = reorder(tensors["P"][index], *gates)
    return weights
