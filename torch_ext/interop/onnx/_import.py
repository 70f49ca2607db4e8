"""Loads ONNX's recurrent nodes as modules, without the graph around them."""

from typing import Any

from torch import Tensor

from torch_ext.interop import _stored_inputs
from torch_ext.interop._layers import check_shape, located, unused_name
from torch_ext.interop.onnx._constants import Constants
from torch_ext.interop.onnx._file import File
from torch_ext.interop.onnx._modules import INPUTS, STANDARD, read_layer
from torch_ext.interop.onnx._states import States
from torch_ext.interop.onnx._stored import Stored
from torch_ext.nn._stack import RecurrentStack

_CELLS_OF_ANY_DOMAIN = (*STANDARD, "AttnLSTM", "DynamicQuantizeLSTM")


def read_layers(file: File) -> dict[str, RecurrentStack]:
    stored, layers = Stored(file), {}
    states = States(stored.constants)
    for name, node in named_nodes(file).items():
        with located(f"{node.op_type} node {name!r}"):
            layers[name] = layer = read_layer(node, stored)
            _stored_inputs.store(layer, _constant_inputs(node, stored.constants, states, layer))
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


def _constant_inputs(
    node: Any, constants: Constants, states: States, layer: RecurrentStack
) -> dict[str, Tensor]:
    """The other states and lengths are the caller's to pass."""
    batch_dim, tensors = 0 if layer.batch_first else 1, {}
    shape: list[int | str] = [1 + layer.bidirectional, layer.hidden_size]
    shape.insert(batch_dim, "batch")
    for name, value in zip(INPUTS[4:7], node.input[4:7], strict=False):
        if name in _stored_inputs.STATES:
            if state := states.read(value, batch_dim):
                check_shape(state.tensor, name, shape)
                tensors[name] = state.tensor.movedim(batch_dim, 1).clone()
        elif (lengths := constants.tensor(value)) is not None:
            check_shape(lengths, name, ["batch"])
            tensors[name] = lengths.clone()
    return tensors
