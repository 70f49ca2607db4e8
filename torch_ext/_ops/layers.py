"""Runs one layer after another, with torch.nn's dropout between them and its stacked states."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def run_layers(
    run: Callable[[int, Tensor, list[Any]], Sequence[Tensor]],
    layers: int,
    values: Tensor,
    states: list[Any],
    dropout: float,
) -> Sequence[Tensor]:
    """run(layer, input, its states) gives the op's results. So does this, for the whole stack."""
    if layers == 1:
        return run(0, values, states)
    finals = []
    for layer in range(layers):
        if layer and dropout:
            values = torch.dropout(values, dropout, True)
        own = [None if state is None else _share(state, layer, layers) for state in states]
        values, *rest = run(layer, values, own)
        finals.append(rest)
    # Only the last layer may give further sequences, which come after its states.
    joined = [torch.cat(parts) for parts in zip(*finals, strict=False)]
    return [values, *joined, *finals[-1][len(joined) :]]


def _share(state: Tensor, layer: int, layers: int) -> Tensor:
    directions = state.shape[0] // layers
    return state[layer * directions : (layer + 1) * directions]
