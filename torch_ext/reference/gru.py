from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from torch_ext.reference.activations import Function, clip, decode
from torch_ext.reference.sequences import Layout, MakeStep, Step, recur


def gru_step(
    weights: Sequence[Any],
    linear_before_reset: bool,
    reset_gate_first: bool,
    functions: Sequence[Function],
    limit: float,
) -> Step:
    weight, recurrence, input_bias, recurrent_bias = weights
    gate, candidate = functions
    split = 2 * recurrence.shape[1]
    gate_weight, candidate_weight = recurrence.split(split)
    gate_bias, candidate_bias = (
        (None, None) if recurrent_bias is None else recurrent_bias.split(split)
    )

    def step(x: Tensor, states: list[Tensor]) -> list[Tensor]:
        (h,) = states
        x_gates, x_candidate = linear(x, weight, input_bias).split(split, -1)
        gates = gate(clip(x_gates + linear(h, gate_weight, gate_bias), limit)).chunk(2, -1)
        z, r = gates[::-1] if reset_gate_first else gates
        if linear_before_reset:
            recurrent = r * linear(h, candidate_weight, candidate_bias)
        else:
            recurrent = linear(r * h, candidate_weight, candidate_bias)
        n = candidate(clip(x_candidate + recurrent, limit))
        return [(1 - z) * n + z * h]

    return step


def gru_steps(
    linear_before_reset: bool,
    reset_gate_first: bool,
    activations: Sequence[float] | None,
    clip: float,
) -> MakeStep:
    def make_step(index: int, own: list[Any]) -> tuple[Step, list[int]]:
        functions = decode(activations, index, "sigmoid", "tanh")
        step = gru_step(own, linear_before_reset, reset_gate_first, functions, clip)
        return step, [own[1].shape[1]]

    return make_step


def gru(
    input: Tensor,
    weights: Sequence[Tensor | None],
    states: Sequence[Tensor | None],
    lengths: Tensor | None,
    offsets: Tensor | None,
    batch_sizes: Tensor | None,
    reset: Tensor | None,
    batch_first: bool,
    direction: int,
    final_only: bool,
    linear_before_reset: bool,
    reset_gate_first: bool,
    activations: Sequence[float] | None,
    clip: float,
) -> list[Tensor]:
    make_step = gru_steps(linear_before_reset, reset_gate_first, activations, clip)
    layout = Layout(input, lengths, offsets, batch_sizes, batch_first)
    output, h = recur(make_step, input, weights, states, layout, reset, direction)
    return [output[..., :0] if final_only else output, h]
