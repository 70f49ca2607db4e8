"""Initial states and lengths that a file holds as constants, kept as a module's buffers."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torch_ext.nn import LSTM
from torch_ext.nn._stack import RecurrentStack

STATES = ("initial_h", "initial_c")
LENGTHS = "sequence_lens"


def store(layer: RecurrentStack, constants: Mapping[str, Tensor]) -> None:
    """Zero states are the default anyway, and leaving them out frees the batch size."""
    kept = {name: value for name, value in constants.items() if name == LENGTHS or value.any()}
    for name, value in kept.items():
        layer.register_buffer(name, value)
    if kept:
        layer.register_forward_pre_hook(_supply, with_kwargs=True)


def stored(layer: torch.nn.Module) -> list[str]:
    return [name for name in (*STATES, LENGTHS) if getattr(layer, name, None) is not None]


def _supply(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    call = inspect.signature(layer.forward).bind(*args, **kwargs).arguments
    input, names = call["input"], stored(layer)
    own_lengths = isinstance(input, PackedSequence) or input.is_nested
    if LENGTHS in names and call.get("lengths") is None and not own_lengths:
        call["lengths"] = layer.sequence_lens
    given = [getattr(layer, name) for name in STATES if name in names]
    if given and call.get("hx") is None:
        zeros = torch.zeros_like(given[0])
        h, c = (
            _for_batch(getattr(layer, name) if name in names else zeros, layer, input)
            for name in STATES
        )
        call["hx"] = (h, c) if isinstance(layer, LSTM) else h
    return (), call


def _for_batch(state: Tensor, layer: RecurrentStack, input: Any) -> Tensor:
    """A state stored for one sequence serves any number."""
    if state.shape[1] != 1:
        return state
    if isinstance(input, PackedSequence):
        return state.expand(-1, int(input.batch_sizes[0]), -1)
    if input.dim() == 2:
        return state[:, 0]
    return state.expand(-1, input.size(0 if layer.batch_first or input.is_nested else 1), -1)
