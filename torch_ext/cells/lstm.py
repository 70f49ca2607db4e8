from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from torch_ext._activations import encode_limit
from torch_ext.cells.bounds import clip
from torch_ext.cells.cell import COMMON_WEIGHTS, Cell, Function, OnnxNode, Step
from torch_ext.cells.layer_norm import (
    BA_EPS,
    BA_WEIGHTS,
    NNAPI_EPS,
    checked_eps,
    is_ba,
    normalise,
    product,
)
from torch_ext.cells.operator import Call, Weight, Weights


class Lstm(Cell):
    name, module = "lstm", "LSTM"
    weights = (
        *COMMON_WEIGHTS,
        Weight("weight_peephole", ("peepholes",), lambda layer: layer.peephole),
        Weight("weight_hr", ("outputs", "cells"), lambda layer: layer.proj_size),
        Weight("bias_hr", ("outputs",), lambda layer: layer.proj_bias),
        Weight("weight_ln", ("sums",), lambda layer: layer.layer_norm is True, fill=1.0),
        *BA_WEIGHTS,
        Weight("weight_ln_c", ("cells",), is_ba, fill=1.0),
        Weight("bias_ln_c", ("cells",), is_ba, fill=0.0),
    )
    states = ("h", "c")
    activations = ("sigmoid", "tanh", "tanh")
    onnx = OnnxNode(
        "LSTM",
        "iofc",
        flags={"input_forget": "coupled"},
        peephole="weight_peephole",
        lacks=("cell_clip", "return_cells"),
    )

    def gates(self, call: Call) -> str:
        return "fco" if call.coupled else "ifco"

    def step(self, call: Call, w: Weights, functions: Sequence[Function]) -> Step:
        gate, candidate, squash = functions
        names = self.gates(call)

        def by_gate(tensor: Tensor | None, names: str = names) -> dict[str, Tensor]:
            if tensor is None:
                return {}
            return dict(zip(names, tensor.chunk(len(names), -1), strict=True))

        peepholes = by_gate(w["weight_peephole"], names.replace("c", ""))
        gains = by_gate(w["weight_ln"])
        biases = [by_gate(w[stem]) for stem in ("bias_ih", "bias_hh") if w[stem] is not None]

        def step(x: Tensor, h: Tensor, states: list[Tensor]) -> list[Tensor]:
            c = states[1]
            sums = by_gate(product(call, w, "ih", x) + product(call, w, "hh", h))

            def argument(name: str, cell: Tensor) -> Tensor:
                value = sums[name]
                if name in peepholes:
                    value = value + peepholes[name] * cell
                if gains:
                    value = gains[name] * normalise(value, call.layer_norm_eps or NNAPI_EPS)
                for bias in biases:
                    value = value + bias[name]
                return clip(value, call.clip)

            f = gate(argument("f", c))
            i = 1 - f if call.coupled else gate(argument("i", c))
            c = shown = clip(f * c + i * candidate(argument("c", c)), call.cell_clip)
            if w["weight_ln_c"] is not None:
                shown = normalise(c, call.layer_norm_eps or BA_EPS)
                shown = shown * w["weight_ln_c"] + w["bias_ln_c"]
            h = gate(argument("o", c)) * squash(shown)
            if w["weight_hr"] is not None:
                h = clip(linear(h, w["weight_hr"], w["bias_hr"]), call.proj_clip)
            return [h, c]

        return step

    def returned(self, call: Call) -> int:
        return 2 if call.return_cells else 1

    def options_of(self, layer: Any, directions: int) -> dict[str, Any]:
        options = super().options_of(layer, directions)
        if layer.layer_norm_eps is not None:
            options["layer_norm_eps"] = checked_eps(layer)
        if (layer.proj_bias or layer.proj_clip) and not layer.proj_size:
            raise ValueError("proj_bias and proj_clip need a proj_size, got 0")
        if layer.coupled:
            options["coupled"] = True
        if layer.cell_clip is not None:
            options["cell_clip"] = encode_limit(layer.cell_clip, "cell_clip")
        if layer.proj_clip is not None:
            options["proj_clip"] = encode_limit(layer.proj_clip, "proj_clip")
        return options


LSTM = Lstm()
