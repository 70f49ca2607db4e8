from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._checks import check_storage
from torch_ext.functional.lstm import LSTMWeights, lstm
from torch_ext.nnapi import _lstm_operands as at
from torch_ext.nnapi._lstm_validation import checked_operands


def bidirectional_sequence_lstm(operands: Sequence[Any], num_outputs: int) -> list[Tensor]:
    """NNAPI's BIDIRECTIONAL_SEQUENCE_LSTM on its 61 operands.

    Returns the merged output (1) or the forward and the backward one (2), followed for 5 or 6
    outputs by the forward h and c and the backward h and c.
    """
    checked = checked_operands(operands, num_outputs)
    forward, backward = at.SIDES
    activation, merged = checked.activation(at.ACTIVATION), checked.flag(at.MERGE_OUTPUTS)
    operands = [_widened(value, f"operand {index}") for index, value in enumerate(operands)]
    output, *states = lstm(
        operands[0],
        _weights(operands, forward),
        _weights(operands, backward),
        forward_state=(operands[forward.h], operands[forward.c]),
        backward_state=(operands[backward.h], operands[backward.c]),
        aux_input=operands[at.AUX_INPUT],
        activations=("sigmoid", activation, activation),
        cell_clip=checked.limit(at.CELL_CLIP),
        proj_clip=checked.limit(at.PROJ_CLIP),
        batch_first=not checked.flag(at.TIME_MAJOR),
        merge_outputs=merged,
    )
    outputs = [output] if merged else list(output)
    results = (outputs + [part for state in states for part in state or ()])[:num_outputs]
    if torch.is_autocast_enabled(checked.input.device.type):
        return results
    return [result.to(checked.input.dtype) for result in results]


def _widened(operand: Any, name: str) -> Any:
    """NNAPI computes in float32, where a GPU's products would round h to float16."""
    if not isinstance(operand, Tensor):
        return operand
    check_storage(operand, name)
    return operand.float()


def _weights(operands: Sequence[Any], side: at.Side) -> LSTMWeights:
    coupled = operands[side.input[0]] is None

    def stacked(indices: range) -> Any:
        blocks = [operands[index] for index in indices[coupled:]]
        return None if blocks[0] is None else torch.cat(blocks)

    return LSTMWeights(
        stacked(side.input),
        stacked(side.recurrent),
        stacked(side.bias),
        stacked(side.peephole),
        operands[side.projection],
        operands[side.projection_bias],
        stacked(side.layer_norm),
        stacked(side.aux),
        coupled,
    )
