"""Whole streaming models, each as one step for `Recurrent` and as an ONNX graph.

The graphs are written node by node, so they have none of an exporter's spare reshapes.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import GRUCell, Linear, LSTMCell, Module, ModuleList

import torch_ext

GATE_ORDER = {"GRU": (1, 0, 2), "LSTM": (0, 3, 1, 2)}  # ONNX's gates, by their places in torch


class Graph:
    """Takes X [T, B, I], its states and, if it is `ragged`, the lengths."""

    def __init__(self, ragged: bool) -> None:
        self.ragged = ragged
        self.states: dict[str, tuple[int | str, ...]] = {}  # their shapes
        self._nodes: list[onnx.NodeProto] = []
        self._stored: list[onnx.TensorProto] = []
        self._finals: list[str] = []

    def add(self, op: str, *inputs: Any, results: int = 1, **attributes: Any) -> Any:
        names = [f"{op}{len(self._nodes)}_{index}" for index in range(results)]
        self._nodes.append(
            onnx.helper.make_node(op, [*map(self._name, inputs)], names, **attributes)
        )
        return names[0] if results == 1 else names

    def _name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = value.detach().numpy() if isinstance(value, Tensor) else np.array(value)
        self._stored.append(onnx.numpy_helper.from_array(array, f"stored{len(self._stored)}"))
        return self._stored[-1].name

    def _state(self, *shape: int | str) -> str:
        self.states[name := f"state{len(self.states)}"] = shape
        return name

    def linear(self, x: str, layer: Linear) -> str:
        return self.add("Add", self.add("MatMul", x, layer.weight.T), layer.bias)

    def recurrent(self, x: str, cell: Any) -> str:
        op = "GRU" if isinstance(cell, GRUCell) else "LSTM"
        order, size = list(GATE_ORDER[op]), cell.hidden_size
        w, r, *biases = (p.unflatten(0, (-1, size))[order].flatten(0, 1) for p in cell.parameters())
        states = [self._state(1, "B", size) for _ in range(1 if op == "GRU" else 2)]
        given = x, w[None], r[None], torch.cat(biases)[None], "lengths" * self.ragged, *states
        options = {"linear_before_reset": 1} if op == "GRU" else {}
        y, *finals = self.add(op, *given, results=1 + len(states), hidden_size=size, **options)
        self._finals += finals
        return self.add("Squeeze", y, [1]) if self.ragged else finals[0]

    def svdf(self, x: str, layer: Any) -> str:
        """Of rank 1. Its state has the past frames' features, with time first."""
        past, units, taps = layer.memory_size - 1, layer.units, layer.weights_time
        features = self.add("MatMul", x, layer.weights_feature.T)
        history = self.add("Concat", self._state(past, "B", units), features, axis=0)
        if self.ragged:
            by_unit = self.add("Transpose", history, perm=[1, 2, 0])
            sums = self.add("Conv", by_unit, taps[:, None], layer.bias, group=units)
            sums = self.add("Transpose", sums, perm=[2, 0, 1])
            starts = self.add("Unsqueeze", "lengths", [1])
            places = self.add("Add", starts, np.arange(past, dtype=np.int32)[:, None, None])
            places = self.add("Expand", places, [1, 1, units])
            self._finals.append(self.add("GatherElements", history, places, axis=0))
        else:
            sums = self.add("ReduceSum", self.add("Mul", history, taps.T[:, None]), [0])
            sums = self.add("Add", sums, layer.bias)
            self._finals.append(self.add("Slice", history, [1], [past + 1], [0]))
        return self.add("Relu", sums)

    def model(self, output: str, features: int) -> onnx.ModelProto:
        def port(name: str, shape: Any, kind: int = onnx.TensorProto.FLOAT) -> Any:
            if shape and not self.ragged:  # fixed sizes let the runtime plan and fuse more
                shape = [1 if isinstance(size, str) else size for size in shape]
            return onnx.helper.make_tensor_value_info(name, kind, shape)

        inputs = [port("X", ("T", "B", features)), *(port(*each) for each in self.states.items())]
        inputs += [port("lengths", ["B"], onnx.TensorProto.INT32)] * self.ragged
        outputs = [port(name, [None] * 3) for name in (output, *self._finals)]
        graph = onnx.helper.make_graph(self._nodes, "served", inputs, outputs, self._stored)
        opsets = [onnx.helper.make_opsetid("", 14)]
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)


class Spotter(Module):
    features = 40

    def __init__(self) -> None:
        super().__init__()
        self.front, self.head = Linear(self.features, 64), Linear(128, 12)
        self.cells = ModuleList([GRUCell(64, 128), GRUCell(128, 128)])

    def first_state(self) -> Any:
        return torch.zeros(1, 128), torch.zeros(1, 128)

    def forward(self, x: Tensor, state: Any) -> Any:
        first = self.cells[0](self.front(x).relu(), state[0])
        second = self.cells[1](first, state[1])
        return self.head(second).softmax(-1), (first, second)

    def write(self, graph: Graph) -> str:
        x = graph.add("Relu", graph.linear("X", self.front))
        for cell in self.cells:
            x = graph.recurrent(x, cell)
        return graph.add("Softmax", graph.linear(x, self.head))


class SvdfStack(Module):
    features = 40

    def __init__(self) -> None:
        super().__init__()
        self.layers = ModuleList(torch_ext.nn.SVDF(size, 256, 8) for size in (40, 64, 64, 64))
        self.narrowings = ModuleList(Linear(256, size) for size in (64, 64, 64, 12))

    def first_state(self) -> Any:
        return [torch.zeros(1, 256 * 8) for _ in self.layers]

    def forward(self, x: Tensor, state: Any) -> Any:
        new = []
        for layer, narrowing, memory in zip(self.layers, self.narrowings, state, strict=True):
            x, memory = layer.step(x, memory)
            x = narrowing(x)
            new.append(memory)
        return x.softmax(-1), new

    def write(self, graph: Graph) -> str:
        x = "X"
        for layer, narrowing in zip(self.layers, self.narrowings, strict=True):
            x = graph.linear(graph.svdf(x, layer), narrowing)
        return graph.add("Softmax", x)


class Dtln(Module):
    """The first stage of Nils L. Westhausen's DTLN: a mask for a frame's magnitudes."""

    features = 257

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.cells = ModuleList([LSTMCell(257, 128), LSTMCell(128, 128)])
        self.head = Linear(128, 257)
        stored = {
            each.name: torch.tensor(onnx.numpy_helper.to_array(each))
            for each in onnx.load(path).graph.initializer
        }
        weights, order = [], np.argsort(GATE_ORDER["LSTM"])
        for name in ("lstm_4", "lstm_5"):
            own = stored[f"{name}_W"][0], stored[f"{name}_R"][0], *stored[f"{name}_B"][0].chunk(2)
            weights += [each.unflatten(0, (4, -1))[order].flatten(0, 1) for each in own]
        weights += [stored["dense_2/kernel:0"].T, stored["dense_2/bias:0"]]
        self.load_state_dict(dict(zip(self.state_dict(), weights, strict=True)))

    def first_state(self) -> Any:
        return [(torch.zeros(1, 128), torch.zeros(1, 128)) for _ in self.cells]

    def forward(self, x: Tensor, state: Any) -> Any:
        first = self.cells[0](x, state[0])
        second = self.cells[1](first[0], state[1])
        return self.head(second[0]).sigmoid(), [first, second]

    def write(self, graph: Graph) -> str:
        x = "X"
        for cell in self.cells:
            x = graph.recurrent(x, cell)
        return graph.add("Sigmoid", graph.linear(x, self.head))
