"""Runs a recurrent node of a whole model on our modules."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_ext.interop.onnx._conventions import QUANTISED_LSTM
from torch_ext.interop.onnx._modules import INPUTS, WEIGHTS, empty_layer, parameters_of
from torch_ext.nn._stack import RecurrentStack


def with_layer(layer: Any, x: Tensor, *others: Tensor | None) -> tuple[Tensor, ...]:
    """For a node whose weights are the layer's. The other inputs are its lengths and states."""
    return _run(layer, layer, x, *others)


def with_weights(kind: str, attributes: Mapping[str, Any], *inputs: Any) -> tuple[Tensor, ...]:
    """For a node whose weights are shared or computed."""
    given = dict(zip(INPUTS, inputs, strict=False))
    weights = {name: given[name] for name in WEIGHTS if given.get(name) is not None}
    if kind == QUANTISED_LSTM:
        for name, (scale, zero) in {"W": inputs[8:10], "R": inputs[10:12]}.items():
            shape = (len(scale), -1, 1)
            weights[name] = (weights[name].mT.float() - zero.reshape(shape)) * scale.reshape(shape)
    layer = empty_layer(kind, attributes, weights)

    def call(*args: Any, **kwargs: Any) -> Any:
        return torch.func.functional_call(layer, parameters_of(layer, weights), args, kwargs)

    return _run(layer, call, inputs[0], *inputs[4:7])


def _run(
    layer: RecurrentStack,
    call: Callable[..., Any],
    x: Tensor,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
) -> tuple[Tensor, ...]:
    swapped = partial(torch.transpose, dim0=0, dim1=int(layer.batch_first))
    states = [None if state is None else swapped(state) for state in (h, c)]
    hx: Any = states[0]
    if layer.mode == "LSTM" and (some := hx if hx is not None else states[1]) is not None:
        hx = tuple(torch.zeros_like(some) if state is None else state for state in states)
    output, finals = call(x, hx, lengths=lengths)
    finals = finals if isinstance(finals, tuple) else (finals,)
    if lengths is not None:  # as in ONNX Runtime
        finals = tuple(final.masked_fill((lengths == 0)[:, None], 0) for final in finals)
    y = output.unflatten(2, (-1, layer.hidden_size))
    return (y if layer.batch_first else y.transpose(1, 2), *map(swapped, finals))
