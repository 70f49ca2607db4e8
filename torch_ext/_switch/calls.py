"""Turns a call of one of torch's recurrent ops into calls of ours, or gives None to decline it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext import _compat, _ops
from torch_ext._activations import encode
from torch_ext._ops.layers import run_layers
from torch_ext._ops.library import dot_products
from torch_ext._ops.step import StepOp
from torch_ext._switch.dtypes import autocast_dtypes
from torch_ext.cells import CELLS

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
# With these instructions torch reads bfloat16 weights as they are, while we first widen them all.
# One step does not repay that, from a recurrent matrix of this many elements on.
_HAS_BFLOAT16, _SLOW_TO_WIDEN = "bfloat16" in dot_products(), 2**16


class Override(NamedTuple):
    aten: Any
    run: Callable[..., Any]  # takes the op's own arguments
    suits_transforms: bool = True


class _Family:
    """The ops of one name: for dense input, for packed input and for one step."""

    def __init__(self, name: str, cell: str, activation: str | None = None) -> None:
        self._cell, self._op = CELLS[cell], _ops.BY_NAME[cell]
        self._step, self._paired = StepOp(self._op), len(self._cell.states) == 2
        self._options: list[dict[str, Any]] = [{}, {"direction": _ops.BIDIRECTIONAL}]
        if activation:
            for directions, options in enumerate(self._options, 1):
                options["activations"] = encode([activation], 1, directions)
        layer, step = getattr(torch.ops.aten, name), getattr(torch.ops.aten, f"{name}_cell")
        self._dense, self._packed, self._single = layer.input, layer.data, step.default

    def overrides(self) -> list[Override]:
        return [
            Override(self._dense, self.dense),
            Override(self._packed, self.packed),
            # torch maps a step with a few batched products, and we would loop over the slices.
            Override(self._single, self.step, suits_transforms=False),
        ]

    def dense(self, input: Tensor, hx: Any, params: list[Tensor], *rest: Any) -> Any:
        if input.dim() != 3 or len(params) < 2:
            return None
        if batch_first := rest[-1]:
            # Time-major, like torch: the output has its strides, and dropout draws its masks.
            input = input.transpose(0, 1)
        # torch's LSTM prepares its weights on each call too.
        if not self._paired and _loses_one_step(params[1]) and len(input) == 1:
            return None
        if torch.is_grad_enabled():
            # torch keeps a copy of such input, so code may change it, as `x += layer(x)[0]` does.
            input = input.contiguous()
        results = self._layers(self._dense, input, {}, hx, params, *rest[:-1])
        if batch_first and results is not None:
            results[0].transpose_(0, 1)
        return results

    def packed(self, data: Tensor, batch_sizes: Tensor, *rest: Any) -> Any:
        if batch_sizes.dtype != torch.int64:
            return None
        return self._layers(self._packed, data, {"batch_sizes": batch_sizes}, *rest)

    def step(
        self, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
    ) -> Any:
        states, weights = hx if self._paired else [hx], [w_ih, w_hh, b_ih, b_hh]
        if not self._covers(input, states, weights) or _loses_one_step(w_hh):
            return None
        results = self._step(input, weights, states, **self._options[0])
        if _compat.any_autocast_enabled():
            results = _cast(results, autocast_dtypes(self._single, input, states, weights))
        return results and (tuple(results) if self._paired else results[0])

    def _covers(self, input: Tensor, states: Sequence[Tensor], weights: Sequence[Any]) -> bool:
        """Our op checks the rest. It takes some things that torch refuses, such as no steps."""
        return (
            _PLAIN.issuperset(map(type, (input, *states, *weights)))
            and len(states) == 1 + self._paired
            and input.numel() > 0
        )

    def _layers(
        self,
        aten: Any,
        input: Tensor,
        layout: dict[str, Tensor],
        hx: Any,
        params: list[Tensor],
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
    ) -> Any:
        states, directions = hx if self._paired else [hx], 1 + bidirectional
        if not self._covers(input, states, params):
            return None
        named = {**layout, **self._options[bidirectional]}
        if layers == 1 and has_biases and len(params) == 4 * directions:
            results = self._op(input, params, states, **named)  # the usual call, kept short
        else:
            weights = self._weights(params, states, has_biases, layers, directions)
            if weights is None:
                return None
            results = run_layers(
                lambda layer, values, own: self._op(values, weights[layer], own, **named),
                layers,
                input,
                states,
                dropout if train else 0,
            )
        if _compat.any_autocast_enabled():
            first = params[: len(params) // (layers * directions)]
            ragged = bool(layout) and len(input) < len(layout["batch_sizes"]) * states[0].shape[1]
            results = _cast(results, autocast_dtypes(aten, input, states, first, ragged))
        return results and tuple(results)

    def _weights(
        self, params: list[Tensor], states: list[Tensor], biased: bool, layers: int, directions: int
    ) -> list[list[Any]] | None:
        """Each layer's slots, or None if the counts disagree."""
        count = layers * directions
        if layers < 1 or any(state.dim() != 3 or len(state) != count for state in states):
            return None
        stems = ["weight_ih", "weight_hh"] + ["bias_ih", "bias_hh"] * biased  # in torch's order
        if states[0].shape[2] != states[-1].shape[2]:
            stems.append("weight_hr")
        if len(params) != count * len(stems):
            return None
        each = iter(params)
        return [
            self._cell.slots([{stem: next(each) for stem in stems} for _ in range(directions)])
            for _ in range(layers)
        ]


def _loses_one_step(w_hh: Tensor) -> bool:
    is_narrow = _HAS_BFLOAT16 and w_hh.dtype is torch.bfloat16
    return is_narrow and w_hh.is_cpu and w_hh.numel() >= _SLOW_TO_WIDEN


def _cast(results: Sequence[Tensor], dtypes: Sequence[torch.dtype] | None) -> Any:
    return dtypes and [result.to(dtype) for result, dtype in zip(results, dtypes, strict=True)]


_FAMILIES = (
    _Family("lstm", "lstm"),
    _Family("gru", "gru"),
    _Family("rnn_tanh", "rnn"),
    _Family("rnn_relu", "rnn", "relu"),
)
OVERRIDES = [override for family in _FAMILIES for override in family.overrides()]
