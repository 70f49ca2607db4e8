"""Chooses the type of the matrix products' operands: autocast's, or TF32 where torch allows it."""

from typing import Any

import torch
from torch import Tensor

from torch_ext._compat import constant_when_compiled
from torch_ext._library import constant

AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
# The ops' `operands`.
OWN, TF32, BFLOAT16, FLOAT16 = map(constant, ("as stored", "TF32", "bfloat16", "float16"))
HALF_TYPES = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}


def autocast(input: Tensor, weights: Any, states: Any) -> tuple[Tensor, Any, Any, int]:
    """The tensors and `operands`. Under autocast, half tensors become float32, as results are."""
    device = input.device.type
    if device not in AUTOCAST_KEYS or not torch.is_autocast_enabled(device):
        return input, weights, states, OWN

    def widen(tensor: Any) -> Any:
        return tensor.float() if tensor is not None and tensor.dtype in HALF_TYPES else tensor

    input, dtype = widen(input), torch.get_autocast_dtype(device)
    operands = HALF_TYPES.get(dtype, OWN) if input.dtype == torch.float32 else OWN
    return input, [widen(w) for w in weights], [widen(s) for s in states], operands


def may_use_tf32(input: Tensor) -> bool:
    """An exported program must not keep the setting of the process that made it."""
    return input.dtype == torch.float32 and not torch.compiler.is_exporting() and _allows_tf32()


@constant_when_compiled  # dynamo guards the setting itself
def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@constant_when_compiled
def _refuses_float16_operands() -> bool:
    """With this setting, torch has no product of float16 matrices that gives float32."""
    return torch.backends.cuda.matmul.allow_fp16_accumulation


def on_cuda(input: Tensor, operands: int) -> int:
    """`operands` as torch's settings for CUDA's products leave them. TF32 holds float16 exactly."""
    if operands == FLOAT16 or input.dtype == torch.float16:
        return TF32 if _refuses_float16_operands() else operands
    return operands or (TF32 if may_use_tf32(input) else OWN)
