"""What a loaded TFLite model does for one operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext.interop.litert import kernels
from torch_ext.interop.litert._grid import Grid, Type
from torch_ext.nn import LSTM, SVDF

Subgraph = Callable[..., list[Tensor]]


def typed(function: Callable[..., Any], types: Sequence[Type], *inputs: Any) -> tuple[Any, ...]:
    """Makes the results fit the tensors that hold them in the file."""
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    return tuple(_fit(result, type) for result, type in zip(results, types, strict=True))


def _fit(x: Tensor, type: Type) -> Tensor:
    # Only models that 0.2.0 pickled have a grid here. They go on computing what they did.
    return type.saturate(x) if isinstance(type, Grid) else kernels.converted(x, type)


def svdf(layer: SVDF, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    return layer.step(x, state)


def lstm(parts: int, layer: LSTM, x: Tensor, *states: Any) -> tuple[Tensor, ...]:
    """The states are h and c of each direction in turn. The output comes in so many parts."""
    hx = None if states[0] is None else (torch.stack(states[::2]), torch.stack(states[1::2]))
    output, (h, c) = layer(x, hx)
    return (*output.chunk(parts, -1), *(state for pair in zip(h, c, strict=True) for state in pair))


def copy(x: Tensor | None) -> Tensor:
    if x is None:
        raise RuntimeError("the variable has no value yet")
    return x


def loop(condition: Subgraph, body: Subgraph, *values: Tensor) -> tuple[Tensor, ...]:
    while condition(*values)[0]:
        values = tuple(body(*values))
    return values


def branch(then: Subgraph, otherwise: Subgraph, test: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple((then if test else otherwise)(*inputs))
