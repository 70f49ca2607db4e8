"""Finds what training has changed in a module that came from an ONNX file."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._compat import hooked_weights
from torch_ext.interop._layers import check_shape, evaluating, located, refuse_hooks
from torch_ext.interop._network import Network
from torch_ext.interop._stored_inputs import LENGTHS, STATES
from torch_ext.interop.onnx._conventions import QUANTISED_LSTM
from torch_ext.interop.onnx._draft import Draft, NodeInput, is_same
from torch_ext.interop.onnx._file import File
from torch_ext.interop.onnx._import import named_nodes
from torch_ext.interop.onnx._modules import (
    INPUTS,
    STEMS,
    blocks_of,
    empty_layer,
    parameters_of,
    stored_weights,
    weight_inputs,
)
from torch_ext.interop.onnx._protos import attributes_of, kind, label_of
from torch_ext.interop.onnx._states import States
from torch_ext.interop.onnx._stored import Stored

# A layer may differ from its node in these and still compute the same.
_FREE_SETTINGS = ("batch_first", "dropout", "recurrent_dropout")
_SOURCE_ENDINGS = ("_orig", "_g", "_v")  # of the parameters behind a pruned or normed weight


def changes(file: File, trained: Network | Mapping[str, Any]) -> dict[int, Any]:
    """The new content of each tensor that must change, by its number in the file."""
    draft = Draft(Stored(file))
    if isinstance(trained, Network):
        with evaluating(trained):
            _take_model(draft, trained)
    else:
        _take_layers(draft, trained)
    return draft.finish()


def _take_model(draft: Draft, model: Network) -> None:
    file = draft.stored.file
    if model._fingerprint != file.fingerprint():
        raise ValueError("trained must come from load_onnx of this file, got another graph's")
    if model._settings_digest not in (None, file.settings_digest()):
        raise ValueError(
            "trained must come from load_onnx of this file, but its graph had other attributes, "
            "types, inputs, outputs or another opset"
        )
    for name, module in model.named_modules(prefix="trained"):
        refuse_hooks(module, name)
    for key, member in model._values().items():
        match key:
            case ("layer", str(output)):
                with located(label_of(file.writers[output])):
                    _take_weights(draft, file.writers[output], member, ())
            case ("tensor", str(name)):
                draft.set_tensor(name, member)
            case str():
                draft.set_constant(key, member)


def _take_layers(draft: Draft, layers: Mapping[str, Any]) -> None:
    nodes, states = named_nodes(draft.stored.file), States(draft.stored.constants)
    if unknown := [name for name in layers if name not in nodes]:
        raise ValueError(f"trained must have the keys of from_onnx, {list(nodes)}; got {unknown}")
    for name, layer in layers.items():
        if not isinstance(layer, Module):
            raise ValueError(f"trained[{name!r}] must be a module, got {type(layer).__name__}")
        with located(label_of(nodes[name])), evaluating(layer):
            refuse_hooks(layer, "its layer")
            _check_lengths(draft, nodes[name], layer)
            _take_weights(draft, nodes[name], layer, STATES)
            _take_states(draft, nodes[name], layer, states)


def _take_weights(draft: Draft, node: Any, layer: Module, others: tuple[str, ...]) -> None:
    """`others` names further parameters that the layer may have."""
    tensors = stored_weights(node, draft.stored)
    original = empty_layer(kind(node), attributes_of(node), tensors)
    _check_alike(layer, original)
    weights = _weights_in_use(layer, original, others)
    changed = {
        name.partition("_l0")[0]
        for name, old in parameters_of(original, tensors).items()
        if not is_same(weights[name], old)
    }
    del tensors  # They may be as large as the file.
    for name, position in weight_inputs(node).items():
        input = NodeInput(name, node, position)
        if changed.isdisjoint(STEMS[name]):
            draft.keep_input(input)
        else:
            blocks = blocks_of(weights, original, name)
            if kind(node) == QUANTISED_LSTM and name in ("W", "R"):
                blocks = [torch.cat(blocks).unflatten(0, (1 + original.bidirectional, -1)).mT]
            draft.set_input(input, blocks)


def _weights_in_use(layer: Module, original: Module, others: tuple[str, ...]) -> dict[str, Tensor]:
    """What the layer's next call would compute with. Refuses a parameter that would be lost."""
    recomputed, weights = hooked_weights(layer), {}
    for name, like in original.named_parameters():
        weights[name] = weight = recomputed.get(name, getattr(layer, name))
        check_shape(weight, name, like.shape)
        if weight.grad_fn is not None and name in vars(layer) and name not in recomputed:
            raise ValueError(
                f"{name} must be a parameter, or be pruned, normed or parametrised by "
                "torch.nn.utils; got a tensor that other code computes"
            )
    known = {*weights, *others, *(name + end for name in recomputed for end in _SOURCE_ENDINGS)}
    lost = [
        name
        for name, parameter in layer.named_parameters()
        if parameter.numel()
        and name.removeprefix("parametrizations.").partition(".")[0] not in known
    ]
    if lost:
        raise ValueError(f"its layer must have only the node's parameters, got {lost} too")
    return weights


def _check_lengths(draft: Draft, node: Any, layer: Module) -> None:
    """Lengths belong to a batch, so they may be dropped to train on others, and are not written."""
    if (new := getattr(layer, LENGTHS, None)) is not None:
        old = draft.stored.constants.tensor(_input_of(node, LENGTHS))
        if old is None or old.tolist() != new.tolist():
            raise ValueError(f"its layer's {LENGTHS} must be the file's or None, got others")


def _input_of(node: Any, name: str) -> str:
    return dict(zip(INPUTS, node.input, strict=False)).get(name, "")


def _take_states(draft: Draft, node: Any, layer: Module, states: States) -> None:
    """A layer that never had a state of its own leaves the file's as it is."""
    batch_dim = 0 if attributes_of(node).get("layout") else 1
    for name in STATES:
        if not hasattr(layer, name):
            continue
        new, old = getattr(layer, name), states.read(_input_of(node, name), batch_dim)
        if new is None:
            if old is not None and old.tensor.any():
                raise ValueError(
                    f"its layer must have an {name}, since the file stores one; got None. Set it "
                    "to zeros, or to the state that the file is to have"
                )
            continue
        position, new = INPUTS.index(name), new.movedim(1, batch_dim)
        if old is None:
            raise ValueError(f"its layer must have no {name}, since the file does not store one")
        check_shape(new, name, old.tensor.shape)
        input = NodeInput(name, node, position, old.live_shape)
        if is_same(new, old.tensor):
            draft.keep_input(input)
        else:  # The graph may repeat it even for one sequence.
            shape = draft.stored.constants.array(input.value, old.live_shape).shape
            draft.set_input(input, [new.expand(shape)])


def _check_alike(layer: Any, original: Any) -> None:
    if getattr(layer, "mode", None) != original.mode:
        got = getattr(layer, "mode", type(layer).__name__)
        raise ValueError(f"its layer must be of the kind {original.mode}, got {got}")
    for name, default in original._SETTINGS.items():
        theirs, ours = getattr(layer, name, default), getattr(original, name)
        if name not in _FREE_SETTINGS and theirs != ours:
            raise ValueError(f"its layer must keep {name}={ours!r}, got {theirs!r}")
