"""NNAPI's SVDF, for one step or a whole sequence."""

from typing import NamedTuple

from torch import Tensor

from torch_ext import _ops
from torch_ext._activations import ActivationLike, encode_one
from torch_ext._batch import Batch, Lengths, one_step
from torch_ext._checks import check_tensor, checked_flag, checked_size


class SVDFOutput(NamedTuple):
    """What `svdf` returns: the output, and the state for the next call."""

    output: Tensor
    state: Tensor


def svdf(
    input: Tensor,
    weights_feature: Tensor,
    weights_time: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    rank: int = 1,
    activation: ActivationLike | None = None,
    sequence_lengths: Lengths | None = None,
    batch_first: bool = False,
    reset: Tensor | None = None,
) -> SVDFOutput:
    """Projects each step onto F = U * rank filters, then filters each over its last M values.

    Args:
        input: one step [B, I], or a sequence: [T, B, I], [B, T, I] with `batch_first`, or
            jagged [B, j, I].
        weights_feature: [F, I]; a unit's filters are adjacent.
        weights_time: [F, M]; the last column weighs the current step.
        bias: [U].
        state: [B, F * M] in NNAPI's layout, as an earlier call returned it; zeros by default.
        sequence_lengths: B lengths. Steps past a length are never read and give zeros.
        reset: bool or 0/1, in the input's leading dims; True empties the memory before that step.

    Returns:
        The output in the input's form, with U features, and the next state.
    """
    check_tensor(input, "input")
    check_tensor(weights_feature, "weights_feature")
    check_tensor(weights_time, "weights_time")
    for optional, name in ((bias, "bias"), (state, "state")):
        if optional is not None:
            check_tensor(optional, name)
    batch_first = checked_flag(batch_first, "batch_first")
    is_frame = input.dim() == 2 and not input.is_nested
    if is_frame:
        batch = one_step(input, sequence_lengths, reset)
    else:
        batch = Batch(input, sequence_lengths, reset, batch_first)
    output, state = _ops.svdf(
        batch.values,
        [weights_feature, weights_time, bias],
        [state],
        **batch.layout,
        rank=checked_size(rank, "rank"),
        activation=None if activation is None else encode_one(activation),
    )
    return SVDFOutput(output.squeeze(0) if is_frame else batch.wrap(output), state)
