from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from torch_ext.reference.activations import Function, clip, decode
from torch_ext.reference.sequences import Layout, MakeStep, Step, recur


def _normalise(x: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-8).sqrt()


def lstm_step(
    weights: Sequence[Any],
    coupled: bool,
    functions: Sequence[Function],
    limit: float,
    cell_clip: float,
    proj_clip: float,
) -> Step:
    weight, recurrent, *biases = weights[:4]
    peephole, projection, projection_bias, gain = weights[4:] or [None] * 4
    gate, candidate, squash = functions
    names = "fco" if coupled else "ifco"

    def by_gate(tensor: Tensor | None, names: str = names) -> dict[str, Tensor]:
        return {} if tensor is None else dict(zip(names, tensor.chunk(len(names), -1), strict=True))

    peepholes, gains = by_gate(peephole, names.replace("c", "")), by_gate(gain)
    gate_biases = [by_gate(bias) for bias in biases if bias is not None]

    def step(x: Tensor, states: list[Tensor]) -> list[Tensor]:
        h, c = states
        sums = by_gate(linear(x, weight) + linear(h, recurrent))

        def argument(name: str, cell: Tensor) -> Tensor:
            value = sums[name]
            if name in peepholes:
                value = value + peepholes[name] * cell
            if gains:
                value = gains[name] * _normalise(value)
            for bias in gate_biases:
                value = value + bias[name]
            return clip(value, limit)

        f = gate(argument("f", c))
        i = 1 - f if coupled else gate(argument("i", c))
        c = clip(f * c + i * candidate(argument("c", c)), cell_clip)
        h = gate(argument("o", c)) * squash(c)
        if projection is not None:
            h = clip(linear(h, projection, projection_bias), proj_clip)
        return [h, c]

    return step


def lstm_steps(
    coupled: bool,
    activations: Sequence[float] | None,
    clip: float,
    cell_clip: float,
    proj_clip: float,
) -> MakeStep:
    def make_step(index: int, own: list[Any]) -> tuple[Step, list[int]]:
        functions = decode(activations, index, "sigmoid", "tanh", "tanh")
        sums, outputs = own[1].shape
        step = lstm_step(own, coupled, functions, clip, cell_clip, proj_clip)
        return step, [outputs, sums // (3 if coupled else 4)]

    return make_step


def lstm(
    input: Tensor,
    weights: Sequence[Tensor | None],
    states: Sequence[Tensor | None],
    lengths: Tensor | None,
    offsets: Tensor | None,
    batch_sizes: Tensor | None,
    reset: Tensor | None,
    batch_first: bool,
    direction: int,
    coupled: bool,
    activations: Sequence[float] | None,
    clip: float,
    cell_clip: float,
    proj_clip: float,
) -> list[Tensor]:
    make_step = lstm_steps(coupled, activations, clip, cell_clip, proj_clip)
    layout = Layout(input, lengths, offsets, batch_sizes, batch_first)
    return recur(make_step, input, weights, states, layout, reset, direction)
