"""Turns a whole ONNX file into one module."""

import graphlib
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import numpy
import torch
from onnx import helper

from torch_ext.interop._layers import located
from torch_ext.interop._network import (
    Body,
    Input,
    Network,
    Step,
    check_order,
    needed,
    reads,
    refuse_unsupported,
)
from torch_ext.interop.onnx import _recurrent
from torch_ext.interop.onnx._conventions import QUANTISED_LSTM
from torch_ext.interop.onnx._file import File
from torch_ext.interop.onnx._half import is_half, widened
from torch_ext.interop.onnx._modules import RECURRENT, check_attributes, read_layer, weight_inputs
from torch_ext.interop.onnx._operators import function_of
from torch_ext.interop.onnx._origins import are_private, origin, upstream
from torch_ext.interop.onnx._protos import attributes_of, kind, label_of, subgraphs, to_torch
from torch_ext.interop.onnx._stored import Stored
from torch_ext.interop.onnx.kernels._quantised import codes_of

_ALL, _LATER = slice(None), slice(1, None)
# Inputs that set an operator up, and so are not weights.
_SETTINGS = {
    "BatchNormalization": slice(3, None),
    QUANTISED_LSTM: slice(8, None),
    **dict.fromkeys(("Clip", "Dropout", "OneHot", "Pad", "Pow", "Resize", "Upsample"), _LATER),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "STFT"), _LATER),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), _LATER),
    **dict.fromkeys(("MelWeightMatrix", "NonMaxSuppression", "Range", "Unique"), _ALL),
}
# Inputs that start a state. They are weights unless they are zero.
_STATES = {"Loop": _ALL, "Scan": _ALL, **dict.fromkeys(RECURRENT, slice(5, 7))}


def read_model(file: File) -> Network:
    return _Builder(file).model


class _Builder:
    """A computed value's key is its name; others are ("tensor", name) and ("layer", an output)."""

    def __init__(self, file: File) -> None:
        self._file, self._stored = file, Stored(file)
        self._unsupported: list[str] = []
        self._tensors = file.originals
        graph = file.graph
        if not graph.output:
            raise ValueError("the model has no outputs")
        inputs = [_input(value) for value in graph.input if value.name not in file.tensors]
        self.model = Network(inputs, [value.name for value in graph.output])
        main = self._body(graph)
        refuse_unsupported(self._unsupported)
        wanted = {*main.outputs, *(key for step in main.steps for key in reads(step))}
        decoders = needed([self._decoder(name) for name in self._stored.quantised], wanted)
        halves = [each.name for each in inputs if is_half(each.dtype)]
        casts = [Step(f"input {name!r}", widened, [name], [name]) for name in halves]
        self.model._fingerprint = file.fingerprint()
        self.model._settings_digest = file.settings_digest()
        self._add_tensors(wanted)
        self.model._set_main(main._replace(steps=[*casts, *decoders, *main.steps]))
        check_order(self.model._main, set(self.model._members))

    def _keys(self, names: Iterable[str]) -> list[Hashable]:
        def key(name: str) -> Hashable:
            if name in self._tensors and name not in self._stored.quantised:
                return ("tensor", self._tensors[name])
            return name or None

        return [key(name) for name in names]

    def _decoder(self, name: str) -> Step:
        """A quantised weight's parameter holds real numbers, and its readers take codes."""
        scale, zero, shape = self._stored.quantised[name]
        inputs = [("tensor", self._tensors[name]), *self._keys([scale, zero])]
        return Step(f"the weight {name!r}", partial(codes_of, shape=shape), inputs, [name])

    def _body(self, graph: Any) -> Body:
        if graph.sparse_initializer:
            raise ValueError("initializers must be dense, got a sparse one")
        steps = []
        for node in graph.node:
            if any(node.output) and node.output[0] not in self._tensors:
                with located(label := label_of(node)):
                    steps.append(self._step(node, label))
        inputs = [value.name for value in graph.input if value.name not in self._tensors]
        outputs = self._keys(value.name for value in graph.output)
        return Body(inputs, needed(_in_order(list(filter(None, steps))), set(outputs)), outputs)

    def _step(self, node: Any, label: str) -> Step | None:
        inputs, outputs = self._keys(node.input), self._keys(node.output)
        if kind(node) in RECURRENT:
            return self._recurrent(node, label)
        if kind(node) == "Constant":  # given as numbers; a buffer follows the model's device
            value = to_torch(self._stored.constants.array(node.output[0])).clone()
            self.model._add(node.output[0], node.output[0], value)
            return None
        bodies = [self._body(graph) for _, graph in sorted(subgraphs(node).items())]
        try:
            return Step(label, function_of(node, self._file), inputs, outputs, bodies)
        except NotImplementedError as error:
            self._unsupported.append(kind(node) + (f" ({error})" if str(error) else ""))
            return None

    def _recurrent(self, node: Any, label: str) -> Step:
        inputs, outputs = self._keys(node.input), self._keys(node.output)
        if not self._owns_its_weights(node):
            check_attributes(kind(node), attributes_of(node))
            function = partial(_recurrent.with_weights, kind(node), attributes_of(node))
            return Step(label, function, inputs, outputs)
        key = ("layer", next(filter(None, outputs)))
        name = node.name or f"{node.op_type}_{len(self.model.layers)}"
        self.model._add(key, name, widened(read_layer(node, self._stored)))
        return Step(label, _recurrent.with_layer, [key, inputs[0], *inputs[4:7]], outputs)

    def _owns_its_weights(self, node: Any) -> bool:
        """Whether each is an element of a stored tensor that serves nothing else."""
        positions = weight_inputs(node).values()
        values = [node.input[position] for position in positions]
        inputs = [(node, position) for position in positions]
        if not (
            all(map(self._stored.constants.can_evaluate, values))
            and are_private(self._file, inputs)
        ):
            return False
        for value in values:  # This refuses a file beyond the limits.
            self._stored.constants.array(value)
        tensors: list[str] = []
        for value in values:
            try:
                place = origin(self._stored, value)
            except ValueError:
                return False
            if place.has_repeats():
                return False
            tensors += place.shapes
        return len(set(tensors)) == len(tensors)

    def _add_tensors(self, wanted: set[Hashable]) -> None:
        def fed(table: dict[str, slice]) -> set[str]:
            nodes = (node for node in self._file.nodes if kind(node) in table)
            values = upstream(
                self._file, (x for node in nodes for x in node.input[table[kind(node)]])
            )
            return {self._tensors[name] for name in values if name in self._tensors}

        settings = fed(_SETTINGS) | {each.scale for each in self._stored.quantised.values()}
        states, slopes = fed(_STATES), fed({"PRelu": _LATER})
        for name in self._file.tensors:
            if ("tensor", name) in wanted:
                with located(f"tensor {name!r}"):
                    value = widened(self._stored.take(name))
                is_weight = (
                    value.is_floating_point()
                    and value.numel() > 0
                    and all(map(torch.isfinite, value.aminmax()))  # not a mask
                    and (value.dim() > 0 or name in slopes)
                    and name not in settings
                    and (name not in states or value.any())
                )
                member = torch.nn.Parameter(value) if is_weight else value
                self.model._add(("tensor", name), name, member)


def _in_order(steps: list[Step]) -> list[Step]:
    """The standard demands that of a file, but some tools do not."""
    writers = {key: index for index, step in enumerate(steps) for key in step.outputs if key}
    before = {i: {writers[k] for k in reads(step) if k in writers} for i, step in enumerate(steps)}
    return [steps[index] for index in graphlib.TopologicalSorter(before).static_order()]


def _input(value: Any) -> Input:
    type = value.type.tensor_type
    if not value.type.HasField("tensor_type"):
        raise ValueError(f"the input {value.name!r} must be a tensor")
    sizes = [dim.dim_value if dim.dim_value > 0 else None for dim in type.shape.dim]
    with located(f"input {value.name!r}"):
        dtype = to_torch(numpy.empty(0, helper.tensor_dtype_to_np_dtype(type.elem_type))).dtype
    return Input(value.name, sizes if type.HasField("shape") else None, dtype)
