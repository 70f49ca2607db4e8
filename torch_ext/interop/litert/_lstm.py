"""Writes an LSTM as TFLite operators."""

from collections.abc import Sequence
from typing import Any

import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from torch_ext._activations import ActivationLike
from torch_ext.cells.layer_norm import NNAPI_EPS
from torch_ext.interop._stored_inputs import stored
from torch_ext.interop.litert._conventions import (
    ACTIVATIONS,
    AUX,
    BIDIRECTIONAL,
    UNIDIRECTIONAL,
    Operands,
    blocks,
)
from torch_ext.interop.litert._graph import ABSENT, Graph
from torch_ext.interop.litert._stages import Stage, activation_name
from torch_ext.nn import LSTM
from torch_ext.nn._stack import SUFFIXES


def lstm(graph: Graph, stage: Stage, x: int) -> int:
    name, layer = stage.name, stage.layer
    _check(layer)
    if graph.micro or graph.int8:
        _check_plain(layer, 'target="micro"' if graph.micro else 'quantize="int8"')
    shape = graph.shape(x)
    is_frame = len(shape) == 2
    if is_frame:
        if layer.bidirectional or layer.reverse:
            raise ValueError(
                "a stack with an SVDF takes one frame per call, so its LSTMs must run forward; "
                f"got {'bidirectional' if layer.bidirectional else 'reverse'}=True"
            )
        x = graph.reshape(f"{name}/sequence", x, [1, *shape])
    time_dim = int(layer.batch_first and not is_frame)
    for index in range(layer.num_layers):
        own_name = name if layer.num_layers == 1 else f"{name}/l{index}"
        x = _LSTMLayer(graph, own_name, stage, index, time_dim).write(x)
    return graph.reshape(f"{name}/frame", x, graph.shape(x)[1:]) if is_frame else x


def _check(layer: LSTM) -> None:
    if layer.clip is not None:
        raise ValueError(f"clip must be None, as TFLite cannot clip the gates; got {layer.clip}")
    if torch.tensor(layer.zoneout).any():
        raise ValueError(f"zoneout must be 0, as TFLite cannot blend states; got {layer.zoneout}")
    if layer.layer_norm not in (False, True):
        raise ValueError(
            f"layer_norm must be False or True, as TFLite normalises each gate on its own; got "
            f"{layer.layer_norm!r}"
        )
    if layer.layer_norm_eps not in (None, NNAPI_EPS):
        raise ValueError(
            f"layer_norm_eps must be TFLite's, {NNAPI_EPS}; got {layer.layer_norm_eps}"
        )
    if stored(layer):
        raise ValueError(
            f"TFLite runs whole sequences from a zero state, but the layer has the buffers "
            f"{', '.join(stored(layer))}; set them to None"
        )


def _check_plain(layer: LSTM, reason: str) -> None:
    options = [name for name in ("peephole", "proj_size", "layer_norm") if getattr(layer, name)]
    if set(_lstm_activation_codes(layer.activations)) != {ACTIVATIONS.index("tanh")}:
        options.append("activations")
    if options:
        got = ", ".join(f"{name}={getattr(layer, name)!r}" for name in options)
        raise ValueError(f"{reason} takes only LSTMs without these options, got {got}")


class _LSTMLayer:
    """One of a module's `num_layers`."""

    def __init__(self, graph: Graph, name: str, stage: Stage, index: int, time_dim: int) -> None:
        layer = stage.layer
        self.graph, self.name, self.layer, self.weights = graph, name, layer, stage.weights
        self.plain = graph.micro or graph.int8  # with neither coupled gates nor two directions
        self.index, self.time_dim = index, time_dim
        self.width = layer.proj_size or layer.hidden_size
        self.codes = _lstm_activation_codes(layer.activations)

    def write(self, x: int) -> int:
        if not self.layer.bidirectional:
            return self._unidirectional(self.name, x, 0, self.layer.reverse)
        if self.plain or self.layer.layer_norm or self.codes[0] != self.codes[-1]:
            # The bidirectional operator has no layer norm, and one activation for both ways.
            return self._join(
                [self._unidirectional(self.name + SUFFIXES[d], x, d, d == 1) for d in (0, 1)]
            )
        return self._bidirectional(x)

    def _unidirectional(self, name: str, x: int, direction: int, reverse: bool) -> int:
        if reverse:
            x = self._flip(f"{name}/flipped_input", x)
        inputs = [x, *[ABSENT] * (UNIDIRECTIONAL[0].weights["weight_ln"].stop - 1)]
        self._fill(inputs, UNIDIRECTIONAL[0], direction)
        options = schema.UnidirectionalSequenceLSTMOptionsT(**self._options(direction))
        outputs = [self.graph.like(name, x, self.width)]
        y = self.graph.operator("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, outputs, options)
        return self._flip(f"{name}/flipped_output", y) if reverse else y

    def _bidirectional(self, x: int) -> int:
        inputs = [x, *[ABSENT] * (AUX.stop - 1)]
        for direction, operands in enumerate(BIDIRECTIONAL):
            self._fill(inputs, operands, direction)
        # LiteRT's own merging is wrong for batch-major input with more than one sequence.
        merge = self.time_dim == 0 or self.graph.shape(x)[0] == 1
        if merge:
            outputs = [self.graph.like(self.name, x, 2 * self.width)]
        else:
            outputs = [self.graph.like(self.name + suffix, x, self.width) for suffix in SUFFIXES]
        options = schema.BidirectionalSequenceLSTMOptionsT(mergeOutputs=merge, **self._options(0))
        self.graph.operator("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, outputs, options)
        return outputs[0] if merge else self._join(outputs)

    def _fill(self, inputs: list[int], operands: Operands, direction: int) -> None:
        ending = f"_l{self.index}{SUFFIXES[direction]}"
        for stem, positions in operands.weights.items():
            weight = self._weight(stem, ending)
            if weight is not None:
                used = blocks(positions, self.layer.coupled and not self.plain)
                for position, block in zip(used, weight.chunk(len(used)), strict=True):
                    label = f"{self.name}/{stem}{ending}/{position}"
                    inputs[position] = self.graph.constant(label, block)
        batch = self.graph.shape(inputs[0])[1 - self.time_dim]
        widths = {"h": self.width, "c": self.layer.hidden_size}
        for position, (letter, width) in zip(operands.states, widths.items(), strict=True):
            inputs[position] = self.graph.state(f"{self.name}/{letter}{ending}", [batch, width])

    def _weight(self, stem: str, ending: str) -> Tensor | None:
        weight = self.weights.get(stem + ending)
        if weight is not None and self.layer.coupled and self.plain:
            # 1 - sigmoid(a) = sigmoid(-a)
            return torch.cat([-weight[: self.layer.hidden_size], weight])
        return weight

    def _options(self, direction: int) -> dict[str, Any]:
        return {
            "fusedActivationFunction": self.codes[-1 if direction else 0],
            "cellClip": self.layer.cell_clip or 0.0,
            "projClip": self.layer.proj_clip or 0.0,
            "timeMajor": self.time_dim == 0,
        }

    def _flip(self, name: str, x: int) -> int:
        axis = self.graph.constant(f"{name}/axis", torch.tensor([self.time_dim]))
        output = self.graph.like(name, x)
        return self.graph.operator("REVERSE_V2", [x, axis], [output], schema.ReverseV2OptionsT())

    def _join(self, halves: list[int]) -> int:
        output = self.graph.like(f"{self.name}/merged", halves[0], 2 * self.width)
        options = schema.ConcatenationOptionsT(axis=2)
        return self.graph.operator("CONCATENATION", halves, [output], options)


def _lstm_activation_codes(activations: Sequence[ActivationLike] | None) -> list[int]:
    """One code for each set of three."""
    names = [activation_name(each) for each in activations or ("sigmoid", "tanh", "tanh")]
    # Not identity: without an activation, LiteRT's kernel outputs the candidate, not the cell.
    allowed = ACTIVATIONS[1:]
    codes = []
    for gate, candidate, squash in zip(names[::3], names[1::3], names[2::3], strict=True):
        if gate != "sigmoid" or candidate != squash or candidate not in allowed:
            raise ValueError(
                f"activations must be sigmoid, then one of {', '.join(allowed)} twice; got {names}"
            )
        codes.append(ACTIVATIONS.index(candidate))
    return codes
