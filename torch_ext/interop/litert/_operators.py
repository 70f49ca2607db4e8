"""Writes one stage as TFLite operators. Each function takes its input and returns its output."""

from collections.abc import Callable
from typing import Any

import torch
from ai_edge_litert import schema_py_generated as schema
from torch import nn

from torch_ext.interop.litert._conventions import ACTIVATION_OPERATORS, ACTIVATIONS
from torch_ext.interop.litert._graph import Graph
from torch_ext.interop.litert._lstm import lstm
from torch_ext.interop.litert._stages import Stage, clamp_name
from torch_ext.nn import LSTM, SVDF


def write(graph: Graph, stage: Stage, x: int) -> int:
    return _WRITERS.get(stage.type, _activation)(graph, stage, x)


def _constants(graph: Graph, stage: Stage) -> list[int]:
    return [graph.constant(f"{stage.name}/{stem}", w) for stem, w in stage.weights.items()]


def _linear(graph: Graph, stage: Stage, x: int) -> int:
    options = schema.FullyConnectedOptionsT(
        ACTIVATIONS.index(stage.activation), keepNumDims=len(graph.shape(x)) > 2
    )
    inputs = [x, *_constants(graph, stage)]
    output = graph.like(stage.name, x, len(stage.weights["bias"]))
    version = 5 if options.keepNumDims else 1
    return graph.operator("FULLY_CONNECTED", inputs, [output], options, version)


def _svdf(graph: Graph, stage: Stage, x: int) -> int:
    name, layer, activation = stage.name, stage.layer, stage.activation
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}; got {activation}")
    apart = graph.int8 and activation == "tanh"  # The integer kernel can only saturate.
    kept: dict[str, torch.Tensor | None] = dict(stage.weights)
    # TFLite Micro aborts without a bias.
    if layer.bias is None and not (graph.micro or graph.int8 or stage.weights["bias"].any()):
        kept["bias"] = None
    weights = [graph.constant(f"{name}/{stem}", weight) for stem, weight in kept.items()]
    state = graph.state(f"{name}/state", [graph.shape(x)[0], stage.weights["weights_time"].numel()])
    options = schema.SVDFOptionsT(layer.rank, 0 if apart else ACTIVATIONS.index(activation))
    y = graph.operator("SVDF", [x, *weights, state], [graph.like(name, x, layer.units)], options)
    return _elementwise(graph, f"{name}/tanh", "TANH", [y]) if apart else y


def _batch_norm(graph: Graph, stage: Stage, x: int) -> int:
    """One that nothing could absorb. Unlike MUL and ADD, this has an int8 scale per feature."""
    name, (*leading, features) = stage.name, graph.shape(x)
    image = graph.reshape(f"{name}/image", x, [1, *[1] * (2 - len(leading)), *leading, features])
    weight = graph.constant(f"{name}/weight", stage.weights["weight"].reshape(1, 1, 1, -1))
    inputs = [image, weight, graph.constant(f"{name}/bias", stage.weights["bias"])]
    options = schema.DepthwiseConv2DOptionsT(
        schema.Padding.VALID, 1, 1, 1, ACTIVATIONS.index(stage.activation)
    )
    y = graph.operator("DEPTHWISE_CONV_2D", inputs, [graph.like(f"{name}/scaled", image)], options)
    return graph.reshape(name, y, [*leading, features])


def _activation(graph: Graph, stage: Stage, x: int) -> int:
    if stage.type is nn.SiLU:
        gate = _elementwise(graph, f"{stage.name}/gate", "LOGISTIC", [x])
        return _elementwise(graph, stage.name, "MUL", [x, gate], schema.MulOptionsT())
    kind, options = _operator(stage.type, stage.layer)
    if graph.micro and kind == "GELU":
        raise ValueError('target="micro" has no GELU')
    if graph.micro and kind == "RELU_N1_TO_1":  # which it has only as part of another operator
        nothing = graph.constant(f"{stage.name}/zero", torch.zeros(1))
        options = schema.AddOptionsT(ACTIVATIONS.index("relu1"))
        return _elementwise(graph, stage.name, "ADD", [x, nothing], options)
    return _elementwise(graph, stage.name, kind, [x, *_constants(graph, stage)], options)


def _operator(type: type, layer: Any) -> tuple[str, Any]:
    if clamp := clamp_name(layer):
        return ACTIVATION_OPERATORS[clamp], None
    if type is nn.Hardtanh:
        raise ValueError(
            f"Hardtanh must clamp to [-1, 1] or [0, 6], got [{layer.min_val}, {layer.max_val}]"
        )
    if type is nn.ELU and layer.alpha != 1:
        raise ValueError(f"alpha must be 1, as in TFLite's ELU; got {layer.alpha}")
    if type in (nn.Softmax, nn.LogSoftmax) and layer.dim not in (-1, 2):
        raise ValueError(f"dim must be -1, the features; got {layer.dim}")
    if type is nn.Softmax:
        return "SOFTMAX", schema.SoftmaxOptionsT(1.0)
    if type is nn.LeakyReLU:
        return "LEAKY_RELU", schema.LeakyReluOptionsT(layer.negative_slope)
    if type is nn.GELU:
        return "GELU", schema.GeluOptionsT(layer.approximate == "tanh")
    return _PLAIN[type], None


def _elementwise(graph: Graph, name: str, kind: str, inputs: list[int], options: Any = None) -> int:
    return graph.operator(kind, inputs, [graph.like(name, inputs[0])], options)


_PLAIN: dict[type, str] = {
    nn.ELU: "ELU",
    nn.Hardswish: "HARD_SWISH",
    nn.LogSoftmax: "LOG_SOFTMAX",
    nn.PReLU: "PRELU",
    nn.Sigmoid: "LOGISTIC",
    nn.Tanh: "TANH",
}
_WRITERS: dict[type, Callable[[Graph, Stage, int], int]] = {
    SVDF: _svdf,
    LSTM: lstm,
    nn.Linear: _linear,
    nn.BatchNorm1d: _batch_norm,
}
