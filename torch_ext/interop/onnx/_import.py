"""Turns ONNX's recurrent nodes into modules."""

import warnings
from pathlib import Path
from typing import Any

from onnx.helper import get_attribute_value
from torch import Tensor

from torch_ext import nn
from torch_ext._activations import Activation, ActivationLike
from torch_ext.cells import CELLS
from torch_ext.interop import _stored_inputs
from torch_ext.interop._layers import (
    check_shape,
    first_layer_weights,
    located,
    unused_name,
    with_weights,
)
from torch_ext.interop.onnx._conventions import (
    ACTIVATIONS,
    DIRECTIONS,
    PARAMETER_QUEUES,
    negation_complements,
    reorder,
    without_candidate,
)
from torch_ext.interop.onnx._file import STANDARD_DOMAINS, Scope, load
from torch_ext.nn._stack import RecurrentStack

_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_WEIGHTS = ("W", "R", "B", "P")
_CELLS = {cell.onnx.op_type: cell for cell in CELLS.values()}
_FOREIGN_CELLS = ("AttnLSTM", "DynamicQuantizeLSTM")
_BY_LOWER_NAME = {name.lower(): entry for name, entry in ACTIVATIONS.items()}


def read_layers(path: Path) -> dict[str, RecurrentStack]:
    layers: dict[str, RecurrentStack] = {}
    with located(str(path)):
        model = load(path)
        for node, scope in Scope(model.graph, model.opset_import).walk():
            if node.op_type in (*_CELLS, *_FOREIGN_CELLS):
                name = unused_name(node.name or f"{node.op_type}_{len(layers)}", layers)
                with located(f"{node.op_type} node {name!r}"):
                    layers[name] = _layer(node, scope)
        if not layers:
            raise ValueError(f"the model has no recurrent layer: no {' or '.join(_CELLS)} node")
    return layers


def _layer(node: Any, scope: Scope) -> RecurrentStack:
    if node.op_type not in _CELLS or node.domain not in STANDARD_DOMAINS:
        raise ValueError(f"only the standard operators {', '.join(_CELLS)} have a torch_ext module")
    # Each attribute is popped where it takes effect, so that none goes unnoticed.
    attributes = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
    attributes.pop("output_sequence", None)  # Before opset 7 it said whether Y may be left out.
    cell = _CELLS[node.op_type]

    direction = _choice(attributes, "direction", DIRECTIONS)
    count = 2 if direction == "bidirectional" else 1
    batch_first = bool(_choice(attributes, "layout", (0, 1)))
    tensors = _constants(node, scope, batch_dim=0 if batch_first else 1)
    check_shape(tensors["R"], "R", (count, "gates * hidden_size", "hidden_size"))
    size = attributes.pop("hidden_size", tensors["R"].shape[2])
    _check_shapes(tensors, count, len(cell.onnx.gates), size, batch_first)
    functions = _activations(attributes, count, len(cell.activations))
    sizes = (tensors["W"].shape[2], size)
    options = {
        "bias": "B" in tensors,
        "batch_first": batch_first,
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
    layer = getattr(nn, cell.module)(*sizes, **options)
    orders = cell.onnx.gates, layer._gates()
    if len(orders[1]) < len(orders[0]):
        _check_coupling((functions or [])[:: len(cell.activations)])
        # ONNX Runtime couples by the input gate and never reads the forget gate's blocks.
        orders = orders[0].replace("f", "_"), orders[1]
    if attributes:
        raise ValueError(f"unknown attributes: {', '.join(attributes)}")

    directions = [_direction(tensors, index, *orders) for index in range(count)]
    with_weights(layer, first_layer_weights(directions))
    inputs = {name: value for name, value in tensors.items() if name not in _WEIGHTS}
    if batch_first:
        inputs = {name: x.transpose(0, 1) if x.dim() == 3 else x for name, x in inputs.items()}
    _stored_inputs.store(layer, inputs)
    return layer


def _check_coupling(gates: list[ActivationLike]) -> None:
    functions = [Activation(gate) if isinstance(gate, str) else gate for gate in gates]
    if not all(negation_complements(gate.name, gate.beta) for gate in functions):
        raise ValueError(
            f"input_forget needs gates with f(-x) = 1 - f(x), such as Sigmoid; got {gates}"
        )


def _constants(node: Any, scope: Scope, batch_dim: int) -> dict[str, Tensor]:
    """The constant inputs but X. The other states and lengths are the caller's to pass."""
    tensors = {}
    for name, value in zip(_INPUTS[1:], node.input[1:], strict=False):
        tensor = scope.constant(value) if value else None
        if tensor is None and value and name in _stored_inputs.STATES:
            tensor = _repeated_state(scope, value, name, batch_dim)
        if tensor is not None:
            tensors[name] = tensor
        elif value and name in _WEIGHTS:
            raise ValueError(f"{name} must be a constant, but {value!r} is only known at run time")
    for name in _WEIGHTS[:2]:
        if name not in tensors:
            raise ValueError(f"the required input {name} is missing")
    return tensors


def _repeated_state(scope: Scope, value: str, name: str, batch_dim: int) -> Tensor | None:
    """One sequence's share of a learned state that the graph repeats to fit a live batch."""
    try:
        small, large = scope.constant(value, live_size=1), scope.constant(value, live_size=2)
        if small is None or large is None or not (small.any() or large.any()):
            return None
        check_shape(small, name, ["*"] * 3)
        one = small.narrow(batch_dim, 0, 1)
        if all(row.equal(one) for each in (small, large) for row in each.split(1, batch_dim)):
            return one.clone()
        cause = "it changes with the input's shape"
    except ValueError as error:
        cause = str(error)
    warnings.warn(f"{name} ({value!r}) is not loaded, so pass it as hx: {cause}", stacklevel=5)
    return None


def _choice(attributes: dict[str, Any], name: str, choices: tuple[Any, ...]) -> Any:
    """The first choice is the default."""
    value = attributes.pop(name, choices[0])
    value = value.decode() if isinstance(value, bytes) else value
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")
    return value


def _check_shapes(
    tensors: dict[str, Tensor], count: int, gates: int, size: int, batch_first: bool
) -> None:
    state = ("batch", count, size) if batch_first else (count, "batch", size)
    shapes: dict[str, tuple[int | str, ...]] = {
        "W": (count, gates * size, "input_size"),
        "R": (count, gates * size, size),
        "B": (count, 2 * gates * size),
        "P": (count, 3 * size),
        "sequence_lens": ("batch",),
        "initial_h": state,
        "initial_c": state,
    }
    for name, tensor in tensors.items():
        check_shape(tensor, name, shapes[name])
        if name in _WEIGHTS and not tensor.is_floating_point():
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
        warnings.warn(message, stacklevel=5)
    for label, rest in zip(PARAMETER_QUEUES, queues, strict=True):
        if rest:
            warnings.warn(f"{label} has values that no activation takes: {rest}", stacklevel=5)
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
    tensors: dict[str, Tensor], index: int, source: str, target: str
) -> dict[str, Tensor]:
    weights = {"weight_ih": tensors["W"][index], "weight_hh": tensors["R"][index]}
    if "B" in tensors:
        weights["bias_ih"], weights["bias_hh"] = tensors["B"][index].chunk(2)
    weights = {stem: reorder(weight, source, target) for stem, weight in weights.items()}
    if "P" in tensors:
        gates = map(without_candidate, (source, target))
        weights["weight_peephole"] = reorder(tensors["P"][index], *gates)
    return weights
