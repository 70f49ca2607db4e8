"""Which calls on the CPU are faster in torch's own kernels. The bounds come from timing both."""

import torch

from torch_ext._library import dot_products

_HAS_BFLOAT16, _HAS_AMX = (name in dot_products() for name in ("bfloat16", "AMX"))


def torch_is_faster(
    dtype: torch.dtype,
    autocast: torch.dtype | None,
    weights: int,
    steps: int,
    batch: int,
    trains: bool,
    is_lstm_layer: bool,
) -> bool:
    """`weights` counts the recurrent matrix's elements."""
    if _HAS_AMX and dtype is not torch.float64 and torch.bfloat16 in (dtype, autocast):
        return True  # our AMX products have not been timed against torch's
    is_native = _HAS_BFLOAT16 if dtype is torch.bfloat16 else _HAS_AMX and dtype is torch.float16
    if not is_native or is_lstm_layer:  # torch's LSTM prepares its weights on each call
        return False
    # Few steps repay neither our float32 gradients of the weights, nor packing those for a batch.
    if trains:
        return steps <= 3 and weights >= (2**18 if steps == 1 else 2**20)
    return steps <= 3 and weights >= 2**20 and batch >= 64
