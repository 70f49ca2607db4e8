from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from torch_ext.cells.bounds import clip
from torch_ext.cells.cell import COMMON_WEIGHTS, Cell, Function, OnnxNode, Step
from torch_ext.cells.layer_norm import BA_WEIGHTS, checked_eps, is_ba, product
from torch_ext.cells.operator import Call, Weights


class Gru(Cell):
    name, module = "gru", "GRU"
    weights = (*COMMON_WEIGHTS, *BA_WEIGHTS)
    activations = ("sigmoid", "tanh")
    onnx = OnnxNode("GRU", "zrh", flags={"linear_before_reset": "linear_before_reset"})

    def gates(self, call: Call) -> str:
        return "rzh" if call.reset_gate_first else "zrh"

    def step(self, call: Call, w: Weights, functions: Sequence[Function]) -> Step:
        gate, candidate = functions
        split = 2 * w["weight_hh"].shape[1]
        gate_weight, candidate_weight = w["weight_hh"].split(split)

        def biased(sums: Tensor, bias: Tensor | None) -> Sequence[Tensor]:
            return (sums if bias is None else sums + bias).split(split, -1)

        def step(x: Tensor, h: Tensor, states: list[Tensor]) -> list[Tensor]:
            x_gates, x_candidate = biased(product(call, w, "ih", x), w["bias_ih"])
            if call.linear_before_reset:
                h_gates, h_candidate = biased(product(call, w, "hh", h), w["bias_hh"])
            else:
                biases = [None, None] if w["bias_hh"] is None else w["bias_hh"].split(split)
                h_gates = linear(h, gate_weight, biases[0])
            gates = gate(clip(x_gates + h_gates, call.clip)).chunk(2, -1)
            z, r = gates[::-1] if call.reset_gate_first else gates
            if call.linear_before_reset:
                recurrent = r * h_candidate
            else:
                recurrent = linear(r * h, candidate_weight, biases[1])
            n = candidate(clip(x_candidate + recurrent, call.clip))
            return [(1 - z) * n + z * states[0]]

        return step

    def returned(self, call: Call) -> int:
        return 0 if call.final_only else 1

    def options_of(self, layer: Any, directions: int) -> dict[str, Any]:
        options = super().options_of(layer, directions)
        if layer.layer_norm_eps is not None:
            options["layer_norm_eps"] = checked_eps(layer)
        if not layer.linear_before_reset:
            if is_ba(layer):
                raise ValueError(
                    "layer_norm='ba' normalises the whole recurrent product, so it needs "
                    "linear_before_reset=True, got False"
                )
            options["linear_before_reset"] = False
        return options


GRU = Gru()
