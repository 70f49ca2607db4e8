"""Which calls on the CPU are faster in torch's own kernels. The bounds come from timing both."""

import torch

from torch_ext._library import dot_products

_HAS_BFLOAT16, _HAS_AMX = (name in dot_products() for name in ("bfloat16", "AMX"))


def torch_is_faster(
    dtype: torch.dtype,
    autocast: torch.dtype | None,
    weights: int,
    rows: int,
    one_step: bool,
    is_lstm_layer: bool,
) -> bool:
    """`weights` counts the recurrent matrix's elements, and `rows` the steps of all sequences."""
    if _HAS_AMX and dtype is not torch.float64 and torch.bfloat16 in (dtype, autocast):
        return True  # our AMX products have not been timed against torch's
    is_bfloat16 = dtype is torch.bfloat16 and _HAS_BFLOAT16
    if not is_bfloat16 and dtype is not torch.float16:
        return False
    # torch reads these weights as they are, while we first widen them all. Few rows do not repay
    # that, and it takes many when the wide copies are so large that they need fresh pages.
    if weights >= 3 * 2**20 and rows < (4096 if is_bfloat16 else 256):
        return True
    if is_bfloat16 and is_lstm_layer and not (one_step and rows >= 128):
        return False  # torch's prepares its weights on each call too
    return (one_step and weights >= 2**16) or (rows <= 8 and weights >= 2**18)
