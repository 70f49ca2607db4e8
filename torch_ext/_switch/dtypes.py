"""The dtypes that torch's own kernel would return under autocast.

They depend on the cell, the input's form, the processor and torch's version: a dense LSTM gives
bfloat16 where a ragged one gives float32. So torch is asked, once, with very small tensors.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat

_known: dict[tuple[Any, ...], list[torch.dtype]] = {}


def autocast_dtypes(
    aten: Any, input: Tensor, states: Sequence[Tensor], weights: Sequence[Any], ragged: bool = False
) -> list[torch.dtype]:
    """`weights` are one direction's, of a call that our op took."""
    device = input.device.type
    key = (
        aten,
        ragged,  # torch takes a packed batch of equal lengths for a dense one
        device,
        torch.get_autocast_dtype(device),
        torch.is_grad_enabled(),
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.enabled,
        _compat.transforms_active(),
        *(None if tensor is None else tensor.dtype for tensor in (input, *states, *weights)),
    )
    if key not in _known:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of oneDNN's and cuDNN's preferences
                results = _compat.composite(aten, *_small_call(input, states, weights, ragged))
            _known[key] = [r.dtype for r in (results if isinstance(results, tuple) else [results])]
        except RuntimeError:
            # oneDNN has no LSTM in half types on many processors, such as those with AVX2 alone.
            count = len(states) + (states[0].dim() == 3)
            _known[key] = [torch.get_autocast_dtype(device)] * count
    return _known[key]


def _small_call(
    input: Tensor, states: Sequence[Tensor], weights: Sequence[Any], ragged: bool
) -> list[Any]:
    def zeros(like: Any, *shape: int) -> Tensor | None:
        return None if like is None else torch.zeros(shape, dtype=like.dtype, device=like.device)

    projects = len(weights) % 2 == 1
    cells = 2 if projects else 1
    rows = weights[0].shape[0] // states[-1].shape[-1] * cells
    shapes = [(rows, 1), (rows, 1), (rows,), (rows,)][: len(weights) - projects] + [(1, cells)]
    small = [zeros(weight, *shape) for weight, shape in zip(weights, shapes, strict=False)]
    leading = [1] * (states[0].dim() - 2) + [2]
    parts = [zeros(state, *leading, size) for state, size in zip(states, (1, cells), strict=False)]
    hx = parts if len(parts) == 2 else parts[0]
    if states[0].dim() == 2:
        return [zeros(input, 2, 1), hx, *small]
    settings = [len(weights) >= 4, 1, 0.0, False, False]
    if input.dim() == 2:
        batch_sizes = torch.tensor([2, 2 - ragged], device="cpu")
        return [zeros(input, 4 - ragged, 1), batch_sizes, hx, small, *settings]
    return [zeros(input, 2, 2, 1), hx, small, *settings, False]
