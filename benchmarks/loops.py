"""The cells that torch.nn lacks, as a careful user would write them in a Python loop.

The input's product is hoisted out of the loop, and `unbind` gives the steps, since the backward
pass of indexing would fill a whole sequence with zeros for each.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear


def _gru_with_early_reset(
    input: Tensor, weight: Tensor, recurrence: Tensor, bias: Tensor, recurrent_bias: Tensor
) -> list[Tensor]:
    size = recurrence.shape[1]
    for_gates, for_candidate = (part.T for part in recurrence.split(2 * size))
    gate_sums, candidate_sums = linear(input, weight, bias + recurrent_bias).split(2 * size, -1)
    h, outputs = input.new_zeros(input.shape[1], size), []
    for gate_sum, candidate_sum in zip(gate_sums.unbind(), candidate_sums.unbind(), strict=True):
        reset, update = torch.addmm(gate_sum, h, for_gates).sigmoid().chunk(2, 1)
        h = torch.addmm(candidate_sum, reset * h, for_candidate).tanh().lerp(h, update)
        outputs.append(h)
    return outputs


def _lstm_with_peepholes_and_layer_norm(
    input: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor,
    recurrent_bias: Tensor,
    peephole: Tensor,
    gain: Tensor,
) -> list[Tensor]:
    size, recurrence = recurrence.shape[1], recurrence.T
    peepholes, gains, biases = peephole.chunk(3), gain.chunk(4), (bias + recurrent_bias).chunk(4)

    def normalised(gate: int, sum: Tensor) -> Tensor:
        return layer_norm(sum, [size], gains[gate], biases[gate], eps=1e-8)

    h = c = input.new_zeros(input.shape[1], size)
    outputs = []
    for sums in linear(input, weight).unbind():
        i, f, g, o = torch.addmm(sums, h, recurrence).chunk(4, 1)
        i = normalised(0, i.addcmul(peepholes[0], c)).sigmoid()
        f = normalised(1, f.addcmul(peepholes[1], c)).sigmoid()
        c = (f * c).addcmul(i, normalised(2, g).tanh())
        h = normalised(3, o.addcmul(peepholes[2], c)).sigmoid() * c.tanh()
        outputs.append(h)
    return outputs


def python_loop(layer: Any, input: Tensor) -> tuple[Tensor]:
    """The output of a one-layer module with the options of `workloads.VARIANTS`."""
    loop = _gru_with_early_reset if layer.mode == "GRU" else _lstm_with_peepholes_and_layer_norm
    forward, *backward = layer.all_weights
    outputs = [torch.stack(loop(input, *forward))]
    outputs += [torch.stack(loop(input.flip(0), *weights)[::-1]) for weights in backward]
    return (torch.cat(outputs, -1),)
