"""DirectML's GRU."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torch_ext import _ops
from torch_ext._activations import ActivationLike, encode, encode_limit
from torch_ext._batch import Batch, Lengths
from torch_ext._checks import check_tensor, checked_flag
from torch_ext.cells import GRU
from torch_ext.cells.operator import BACKWARD, BIDIRECTIONAL, FORWARD

_DIRECTIONS = {
    "forward": FORWARD,
    "backward": BACKWARD,
    "reverse": BACKWARD,
    "bidirectional": BIDIRECTIONAL,
}


class GRUOutput(NamedTuple):
    """What `gru` returns: every step's state, and the final one."""

    sequence: Tensor | None
    single: Tensor | None


def gru(
    input: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    hidden_init: Tensor | None = None,
    sequence_lengths: Lengths | None = None,
    *,
    activations: Sequence[ActivationLike] | None = None,
    direction: str = "forward",
    linear_before_reset: bool = False,
    outputs: str = "both",
    clip: float | None = None,
    batch_first: bool = False,
    reset: Tensor | None = None,
) -> GRUOutput:
    """Runs a GRU with DirectML's and ONNX's conventions: gate blocks are z, r, h.

    Args:
        input: [T, B, I], [B, T, I] with `batch_first`, or jagged [B, j, I].
        weight: [D, 3H, I], for D directions.
        recurrence: [D, 3H, H].
        bias: [D, 6H], the input side and then the recurrent side.
        hidden_init: [D, B, H]; zeros by default.
        sequence_lengths: B lengths. Steps past a length are never read and give zeros.
        activations: for the gates and the candidate, per direction; sigmoid and tanh by default.
        direction: "forward", "backward" (or "reverse") or "bidirectional".
        linear_before_reset: whether the reset gate acts after the recurrent product, as in torch.
        outputs: "both", "sequence" or "single"; the other result is None.
        clip: bounds the argument of each activation.
        reset: bool or 0/1, in the input's leading dims; True cuts the sequence before that step.

    Every tensor may also have DirectML's rank 4, with leading dims of size 1.

    Returns:
        `sequence`, [T, D, B, H] or, for batch-first and jagged input, [B, T, D, H];
        and `single`, the final state [D, B, H], which has rank 4 if the input has.
    """
    if direction not in _DIRECTIONS:
        raise ValueError(f"direction must be one of {list(_DIRECTIONS)}, got {direction!r}")
    if outputs not in ("both", "sequence", "single"):
        raise ValueError(f"outputs must be 'both', 'sequence' or 'single', got {outputs!r}")
    check_tensor(input, "input")
    count = 2 if direction == "bidirectional" else 1
    rank4 = input.dim() == 4
    if rank4 and isinstance(reset, Tensor) and reset.dim() == 3:
        reset = reset.squeeze(0)
    if isinstance(sequence_lengths, Tensor):
        sequence_lengths = _from_rank4(sequence_lengths, 1)
    batch = Batch(_from_rank4(input, 3), sequence_lengths, reset, batch_first)

    weight = _per_direction(weight, "weight", count, "3H", "I")
    recurrence = _per_direction(recurrence, "recurrence", count, "3H", "H")
    size = recurrence.shape[2]
    biases: Sequence[Tensor | None] = [None] * (2 * count)
    if bias is not None:
        bias = _per_direction(bias, "bias", count, "6H")
        if bias.shape[1] != 6 * size:
            raise ValueError(
                f"bias must have shape [{count}, {6 * size}] (D, 6H), got {list(bias.shape)}"
            )
        biases = bias.reshape(2 * count, 3 * size).unbind()
    if hidden_init is not None:
        hidden_init = _per_direction(hidden_init, "hidden_init", count, "B", "H")
    directions = [
        {"weight_ih": w, "weight_hh": r, "bias_ih": biases[2 * d], "bias_hh": biases[2 * d + 1]}
        for d, (w, r) in enumerate(zip(weight.unbind(), recurrence.unbind(), strict=True))
    ]

    values, single = _ops.gru(
        batch.values,
        GRU.slots(directions),
        [hidden_init],
        **batch.layout,
        direction=_DIRECTIONS[direction],
        final_only=outputs == "single",
        linear_before_reset=checked_flag(linear_before_reset, "linear_before_reset"),
        reset_gate_first=False,
        activations=encode(activations, len(GRU.activations), count),
        clip=encode_limit(clip, "clip"),
    )
    if rank4:
        single = single.unsqueeze(0)
    if outputs == "single":
        return GRUOutput(None, single)
    values = values.unflatten(-1, (count, size))
    sequence = batch.wrap(values) if batch.jagged or batch_first else values.transpose(1, 2)
    return GRUOutput(sequence, single if outputs == "both" else None)


def _from_rank4(tensor: Tensor, rank: int) -> Tensor:
    if tensor.dim() != 4 or tensor.is_nested or any(n != 1 for n in tensor.shape[: 4 - rank]):
        return tensor
    return tensor[(0,) * (4 - rank)]


def _per_direction(tensor: Tensor, name: str, count: int, *dims: str) -> Tensor:
    check_tensor(tensor, name)
    plain = _from_rank4(tensor, 1 + len(dims))
    if plain.dim() != 1 + len(dims) or plain.shape[0] != count:
        raise ValueError(
            f"{name} must have shape [{count}, {', '.join(dims)}] for {count} direction(s), "
            f"got {list(tensor.shape)}"
        )
    return plain
