"""Loads ONNX's recurrent nodes as modules, without the graph around them."""

import warnings
from typing import Any

from torch import Tensor

from torch_ext.interop import _stored_inputs
from torch_ext.interop._layers import caller_level, check_shape, located, unused_name
from torch_ext.interop.onnx._constants import Constants
from torch_ext.interop.onnx._file import File
from torch_ext.interop.onnx._modules import INPUTS, STANDARD, read_layer
from torch_ext.interop.onnx._stored import Stored
from torch_ext.nn._stack import RecurrentStack

_CELLS_OF_ANY_DOMAIN = (*STANDARD, "AttnLSTM", "DynamicQuantizeLSTM")


def read_layers(file: File) -> dict[str, RecurrentStack]:
    stored, layers = Stored(file), {}
    for name, node in named_nodes(file).items():
        with located(f"{node.op_type} node {name!r}"):
            layers[name] = layer = read_layer(node, stored)
            _stored_inputs.store(layer, _constant_inputs(node, stored.constants, layer))
    if not layers:
        raise ValueError(
            f"the model has no recurrent layer: no node of {', '.join(STANDARD)}. A cell that is "
            f"unrolled or in a loop is not recognised{_advice(file)}"
        )
    return layers


def _advice(file: File) -> str:
    try:
        from torch_ext.interop.onnx._load import read_model

        read_model(file)
    except ImportError:
        return "; load_onnx, which needs the finetune extra, loads whole models"
    except ValueError:
        return ""
    return ", but load_onnx runs the whole model"


def named_nodes(file: File) -> dict[str, Any]:
    nodes: dict[str, Any] = {}
    for node in file.nodes:
        if node.op_type in _CELLS_OF_ANY_DOMAIN:
            nodes[unused_name(node.name or f"{node.op_type}_{len(nodes)}", nodes)] = node
    return nodes


def _constant_inputs(node: Any, constants: Constants, layer: RecurrentStack) -> dict[str, Tensor]:
    """The other states and lengths are the caller's to pass."""
    batch_dim, tensors = 0 if layer.batch_first else 1, {}
    shape: list[int | str] = [1 + layer.bidirectional, layer.hidden_size]
    shape.insert(batch_dim, "batch")
    for name, value in zip(INPUTS[4:7], node.input[4:7], strict=False):
        is_state, tensor = name in _stored_inputs.STATES, constants.tensor(value)
        if tensor is None and value and is_state:
            tensor = _repeated_state(constants, value, name, batch_dim)
        if tensor is not None:
            check_shape(tensor, name, shape if is_state else ["batch"])
            tensors[name] = tensor.movedim(batch_dim, 1) if is_state else tensor
    return tensors


def _repeated_state(constants: Constants, value: str, name: str, batch_dim: int) -> Tensor | None:
    """One sequence's share of a learned state that the graph repeats to fit a live batch."""
    try:
        small, large = constants.tensor(value, live_size=1), constants.tensor(value, live_size=2)
        if small is None or large is None or not (small.any() or large.any()):
            return None
        check_shape(small, name, ["*"] * 3)
        one = small.narrow(batch_dim, 0, 1)
        if all(row.equal(one) for each in (small, large) for row in each.split(1, batch_dim)):
            return one.clone()
        cause = "it changes with the input's shape"
    except ValueError as error:
        cause = str(error)
    warnings.warn(
        f"{name} ({value!r}) is not loaded, so pass it as hx: {cause}", stacklevel=caller_level()
    )
    return None
