"""Writes trained weights back into the ONNX file that they came from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from onnx import numpy_helper
from torch import Tensor

from torch_ext.interop._files import replace
from torch_ext.interop._layers import check_shape, located
from torch_ext.interop._network import Network
from torch_ext.interop.onnx import _external
from torch_ext.interop.onnx._conventions import QUANTISED_LSTM
from torch_ext.interop.onnx._file import File, parse
from torch_ext.interop.onnx._import import named_nodes
from torch_ext.interop.onnx._modules import node_weights_of, read_layer, weight_inputs
from torch_ext.interop.onnx._origins import Origin, are_private, origin
from torch_ext.interop.onnx._protos import kind, label_of, tensors_in
from torch_ext.interop.onnx._stored import Stored

# A layer may differ from its node in these and still compute the same.
_FREE_SETTINGS = ("batch_first", "dropout", "recurrent_dropout")
_DATA_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")


def changes(file: File, trained: Network | Mapping[str, Any]) -> dict[int, Any]:
    """The new content of each tensor that must change, by its number in the file."""
    draft = _Draft(Stored(file))
    with torch.no_grad():
        if isinstance(trained, Network):
            _take_model(draft, trained)
        else:
            _take_layers(draft, trained)
    return draft.finish()


def _take_model(draft: "_Draft", model: Network) -> None:
    file = draft.stored.file
    if model._fingerprint != file.fingerprint():
        raise ValueError("trained must come from load_onnx of this file, got another graph's")
    for key in model._members:
        match key:
            case ("layer", output):
                draft.set_layer(file.writers[output], model._member(key))
            case ("tensor", name) if model._member(key).is_floating_point():
                draft.set_tensor(name, model._member(key))


def _take_layers(draft: "_Draft", layers: Mapping[str, Any]) -> None:
    file = draft.stored.file
    nodes = named_nodes(file)
    if unknown := [name for name in layers if name not in nodes]:
        raise ValueError(f"trained must have the keys of from_onnx, {list(nodes)}; got {unknown}")
    inputs = [(nodes[name], at) for name in layers for at in weight_inputs(nodes[name]).values()]
    for name, layer in layers.items():
        draft.set_layer(nodes[name], layer)
    if draft.tensors and not are_private(file, inputs):
        raise ValueError(
            "other nodes share the layers' weights, and would change with them: train the whole "
            "model, from load_onnx"
        )


class _Draft:
    """The tensors' new values, as real numbers."""

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self.tensors: dict[str, Tensor] = {}
        self._wanted: list[tuple[str, Origin, Tensor]] = []

    def set_tensor(self, name: str, value: Tensor) -> None:
        old = self.stored.read(name)
        check_shape(value, repr(name), old.shape)
        if not value.cpu().double().equal(old.double()):
            self.tensors[name] = value.cpu().double()

    def set_layer(self, node: Any, layer: Any) -> None:
        label = label_of(node)
        with located(label):
            original = read_layer(node, self.stored)
            _check_alike(layer, original)
            old, new = (node_weights_of(each, original) for each in (original, layer))
            for name, position in weight_inputs(node).items():
                check_shape(new[name], name, old[name].shape)
                is_same = new[name].cpu().double().equal(old[name].double())
                value = new[name].cpu().double()
                value = value.mT if kind(node) == QUANTISED_LSTM and name in "WR" else value
                try:
                    place = origin(self.stored, node.input[position])
                except ValueError as error:
                    if is_same:
                        continue
                    raise ValueError(f"{error}: train the whole model, from load_onnx") from error
                if is_same:
                    value = self._flat(place, {})[place.positions]
                else:
                    self._scatter(place, value)
                self._wanted.append((f"{name} of {label}", place, value))

    def finish(self) -> dict[int, Any]:
        arrays: dict[int, Any] = {}
        for name, value in self.tensors.items():
            arrays |= self.stored.encode(name, value)
        for label, place, value in self._wanted:
            if not self._flat(place, self.tensors)[place.positions].allclose(value, 0, 0, True):
                raise ValueError(
                    f"the file stores {label} together with other weights, but training has moved "
                    "them apart: train the whole model, from load_onnx"
                )
        return arrays

    def _flat(self, place: Origin, changed: Mapping[str, Tensor]) -> Tensor:
        parts = (changed[n] if n in changed else self.stored.read(n) for n in place.tensors)
        return torch.cat([part.double().flatten() for part in parts])

    def _scatter(self, place: Origin, value: Tensor) -> None:
        flat = self._flat(place, self.tensors)
        flat[place.positions] = value
        shapes = [self.stored.constants.array(name).shape for name in place.tensors]
        parts = flat.split([torch.Size(shape).numel() for shape in shapes])
        for name, part, shape in zip(place.tensors, parts, shapes, strict=True):
            self.tensors[name] = part.reshape(shape)


def _check_alike(layer: Any, original: Any) -> None:
    if getattr(layer, "mode", None) != original.mode:
        got = getattr(layer, "mode", type(layer).__name__)
        raise ValueError(f"its layer must be of the kind {original.mode}, got {got}")
    for name, default in original._defaults().items():
        theirs, ours = getattr(layer, name, default), getattr(original, name)
        if name not in _FREE_SETTINGS and theirs != ours:
            raise ValueError(f"its layer must keep {name}={ours!r}, got {theirs!r}")


def write(data: bytes, file: File, arrays: Mapping[int, Any], source: Path, path: Path) -> None:
    """External tensors stay external, in one file named after the new model."""
    model, content = parse(data), bytearray()
    data_file = path.resolve().with_name(f"{path.resolve().name}.data")
    for number, (tensor, extent) in enumerate(zip(tensors_in(model), file.extents, strict=True)):
        if extent:
            _external.embed(tensor, extent.read())
        if number in arrays:
            for field in _DATA_FIELDS:
                tensor.ClearField(field)
            tensor.raw_data = numpy_helper.from_array(arrays[number]).raw_data
        if extent:
            _external.move_out(tensor, data_file.name, content)
    if file.data_files:
        if {data_file, path.resolve()} & file.data_files and path.resolve() != source.resolve():
            raise ValueError(f"destination must leave the source's data alone, got {path}")
        replace(data_file, bytes(content), "destination")
    replace(path, model.SerializeToString(), "destination")
