from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_ext.functional.svdf import svdf as named_svdf
from torch_ext.nnapi._operands import Operands

_NAMES = ("input", "weights_feature", "weights_time", "bias", "state_in", "rank", "activation")


def svdf(operands: Sequence[Any]) -> list[Tensor]:
    """One step of NNAPI's SVDF on its 7 operands. Returns [state_out, output]."""
    checked = Operands(operands, _NAMES, input_rank=2)
    batch, features = checked.input.shape
    feature = checked.tensor(1, None, features)
    if feature.shape[0] == 0:
        checked.refuse(1, "must have at least one row, got 0")
    time = checked.tensor(2, feature.shape[0], None)
    filters, memory = time.shape
    if memory == 0:
        checked.refuse(2, "must have at least one column, got 0")
    rank = checked.integer(5)
    if rank < 1 or filters % rank:
        checked.refuse(5, f"must be positive and divide the {filters} filters, got {rank}")
    output, state = named_svdf(
        checked.input,
        feature,
        time,
        checked.optional(3, filters // rank),
        checked.tensor(4, batch, filters * memory),
        rank=rank,
        activation=checked.activation(6),
    )
    return [state, output]
