from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from torch_ext._activations import encode
from torch_ext.cells.bounds import clip
from torch_ext.cells.cell import Cell, Function, OnnxNode, Step
from torch_ext.cells.operator import Call, Weights

NONLINEARITIES = ("tanh", "relu")
_RELU = encode(["relu"], 1, 1) or []


class Rnn(Cell):
    name, module = "rnn", "RNN"
    activations = ("tanh",)
    onnx = OnnxNode("RNN", "h", activations=("relu", "sigmoid", "tanh"))

    def gates(self, call: Call) -> str:
        return "h"

    def step(self, call: Call, w: Weights, functions: Sequence[Function]) -> Step:
        (function,) = functions

        def step(x: Tensor, h: Tensor, states: list[Tensor]) -> list[Tensor]:
            sums = linear(x, w["weight_ih"], w["bias_ih"]) + linear(h, w["weight_hh"], w["bias_hh"])
            return [function(clip(sums, call.clip))]

        return step

    def options_of(self, layer: Any, directions: int) -> dict[str, Any]:
        options, name = super().options_of(layer, directions), layer.nonlinearity
        if name not in NONLINEARITIES:
            raise ValueError(f"nonlinearity must be 'tanh' or 'relu', got {name!r}")
        if name == "relu":
            if layer.activations is not None:
                raise ValueError(
                    "activations replace the nonlinearity, got nonlinearity='relu' too"
                )
            options["activations"] = _RELU * directions
        return options


RNN = Rnn()
