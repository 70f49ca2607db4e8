"""The module for a recurrent node's attributes, and its parameters for the node's weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_ext import nn
from torch_ext._activations import Activation, ActivationLike
from torch_ext.cells import CELLS
from torch_ext.interop._layers import check_shape, first_layer_weights
from torch_ext.interop.onnx._conventions import (
    ACTIVATIONS,
    DIRECTIONS,
    PARAMETER_QUEUES,
    QUANTISED_LSTM,
    gate_blocks,
    negation_complements,
    reorder,
    without_candidate,
)
from torch_ext.interop.onnx._protos import attributes_of, kind, text
from torch_ext.interop.onnx._stored import Stored
from torch_ext.nn._stack import SUFFIXES, RecurrentStack

INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
# The stems of the parameters that each of a node's weights holds.
STEMS = {
    "W": ["weight_ih"],
    "R": ["weight_hh"],
    "B": ["bias_ih", "bias_hh"],
    "P": ["weight_peephole"],
}
WEIGHTS = tuple(STEMS)
STANDARD = {cell.onnx.op_type: cell for cell in CELLS.values()}
RECURRENT = {**STANDARD, QUANTISED_LSTM: STANDARD["LSTM"]}
_BY_LOWER_NAME = {name.lower(): entry for name, entry in ACTIVATIONS.items()}
_WITHOUT_DEFAULT = {
    **dict.fromkeys(("linear", "scaled_tanh"), "ONNX gives it no default"),
    "thresholded_relu": "its default is 1 in ONNX and 0 in ONNX Runtime",
}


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
    tensors = stored_weights(node, stored)
    layer = empty_layer(kind(node), attributes_of(node), tensors)
    # Many nodes may share one tensor, but each layer has a copy.
    stored.file.allowance.spend(sum(map(torch.numel, tensors.values())), "the layer")
    layer.load_state_dict(parameters_of(layer, tensors), assign=True)
    return layer


def stored_weights(node: Any, stored: Stored) -> dict[str, Tensor]:
    """They must not be written to."""
    tensors = {}
    for name, position in weight_inputs(node).items():
        value = node.input[position]
        if kind(node) == QUANTISED_LSTM and value in stored.quantised:
            tensors[name] = stored.read(value).mT
        elif (tensor := stored.constants.tensor(value)) is not None:
            tensors[name] = tensor
        else:
            raise ValueError(f"{name} must be a constant, but {value!r} is only known at run time")
    return tensors


def check_attributes(op_type: str, attributes: Mapping[str, Any]) -> None:
    """For a node whose weights are not known yet."""
    count, size = (
        1 + (attributes.get("direction") == "bidirectional"),
        attributes.get("hidden_size", 1),
    )
    weight = torch.empty(count, len(RECURRENT[op_type].onnx.gates) * size, size, device="meta")
    empty_layer(op_type, attributes, {"W": weight, "R": weight})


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


def blocks_of(parameters: Mapping[str, Tensor], like: RecurrentStack, name: str) -> list[Tensor]:
    """The inverse of `parameters_of`: one of a node's weights in parts, which are not copies."""
    source, target = like._gates(), like._cell.onnx.gates
    if name == "P":
        source, target = map(without_candidate, (source, target))
    return [
        block
        for suffix in SUFFIXES[: 1 + like.bidirectional]
        for stem in STEMS[name]
        for block in gate_blocks(parameters[f"{stem}_l0{suffix}"], source, target)
    ]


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
    names = [text(name) for name in attributes.pop("activations", ())]
    count = directions * per_direction
    if count == 1 and len(names) == 2:  # ONNX's own default lists two, whatever the direction
        del names[1]
    given = [list(attributes.pop(queue, ())) for queue in PARAMETER_QUEUES]
    if len(names) not in (0, count):
        raise ValueError(f"activations must list {count} functions, got {names}")
    queues = [list(values) for values in given]
    functions = [_activation(name, queues) for name in names]
    # Values that are left over do no harm, unless the writer meant one for each function.
    for position, (label, values) in enumerate(zip(PARAMETER_QUEUES, given, strict=True)):
        takers = [at for at, name in enumerate(names) if _BY_LOWER_NAME[name.lower()][1] > position]
        if len(values) == len(names) and [values[at] for at in takers] != values[: len(takers)]:
            raise ValueError(
                f"{label} must list values only for the activations that take one, got {values} "
                f"for {names}"
            )
    return functions or None


def _activation(name: str, queues: list[list[float]]) -> ActivationLike:
    if name.lower() not in _BY_LOWER_NAME:
        raise ValueError(f"an activation must be one of {', '.join(ACTIVATIONS)}; got {name!r}")
    ours, count = _BY_LOWER_NAME[name.lower()]
    parameters = [queue.pop(0) if queue else None for queue in queues[:count]]
    if None in parameters and ours in _WITHOUT_DEFAULT:
        raise ValueError(
            f"{name} needs a value in {' and '.join(PARAMETER_QUEUES[:count])}, since "
            f"{_WITHOUT_DEFAULT[ours]}; got {parameters}"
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
