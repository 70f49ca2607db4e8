"""Turns a call of one of torch's recurrent ops into ours, or gives None to decline it."""

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from torch_ext import _compat, _ops
from torch_ext._activations import encode
from torch_ext._library import constant
from torch_ext._ops.prepared import PreparedCall
from torch_ext._switch.dtypes import autocast_dtypes
from torch_ext._switch.speed import torch_is_faster
from torch_ext.cells import CELLS
from torch_ext.cells.operator import BIDIRECTIONAL

_AUTOCAST_TYPES = {torch.float32, torch.bfloat16, torch.float16}
_FLOATS = {*_AUTOCAST_TYPES, torch.float64}
_MAX_WIDTH = constant("max width")
_describe = attrgetter("__class__", "layout", "dtype", "shape")


class _Family:
    """The ops of one name: for dense input, for packed input and for one step."""

    def __init__(self, name: str, cell: str, activation: str | None = None) -> None:
        self._cell, self._paired = CELLS[cell], len(CELLS[cell].states) == 2
        options: list[dict[str, Any]] = [{}, {"direction": BIDIRECTIONAL}]
        if activation:
            for directions, own in enumerate(options, 1):
                own["activations"] = encode([activation], 1, directions)
        self._calls = [PreparedCall(_ops.BY_NAME[cell], own) for own in options]
        # Deciding takes longer than a small step, so the answers are remembered.
        self._takes = lru_cache(1024)(self._fits)
        layer, step = getattr(torch.ops.aten, name), getattr(torch.ops.aten, f"{name}_cell")
        self._dense, self._packed, self._single = layer.input, layer.data, step.default
        self.kernels: Any = {self._dense: self.dense, self._packed: self.packed}
        # torch ends a small step of RNNCell before a call could come here and go back.
        if cell != "rnn":
            self.kernels[self._single] = self.step

    def dense(self, input: Tensor, hx: Any, params: list[Tensor], *rest: Any) -> Any:
        states, batch_first, rest = hx if self._paired else [hx], rest[5], rest[:5]
        tensors, autocast = tuple(map(_describe, (input, *states, *params))), _autocast(input)
        form = "batch first" if batch_first else "dense"
        if not self._takes(
            form, tensors, len(states), autocast, input.is_cpu, is_grad_enabled(), *rest
        ):
            return None
        if batch_first:
            # Time-major, like torch: the output has its strides, and dropout draws its masks.
            input = input.transpose(0, 1)
        if torch.is_grad_enabled():
            # torch keeps a copy of such input, so code may change it, as `x += layer(x)[0]` does.
            input = input.contiguous()
        results = self._layers(autocast, input, None, states, params, *rest)
        if batch_first:
            results[0].transpose_(0, 1)
        return results

    def packed(self, data: Tensor, sizes: Tensor, hx: Any, params: list[Tensor], *rest: Any) -> Any:
        states = hx if self._paired else [hx]
        tensors, autocast = tuple(map(_describe, (data, *states, *params))), _autocast(data)
        if not (
            self._takes(
                "packed", tensors, len(states), autocast, data.is_cpu, is_grad_enabled(), *rest
            )
            and (sizes.dtype, sizes.dim(), sizes.is_cpu) == (torch.int64, 1, True)
            and int(sizes.sum()) == len(data)
            and int(sizes[0]) == states[0].shape[1]
        ):
            return None
        return self._layers(autocast, data, sizes, states, params, *rest)

    def step(
        self, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
    ) -> Any:
        states, weights = hx if self._paired else [hx], [w_ih, w_hh, b_ih, b_hh]
        biases, autocast = [b for b in (b_ih, b_hh) if b is not None], _autocast(input)
        tensors = tuple(map(_describe, (input, *states, w_ih, w_hh, *biases)))
        if not self._takes(
            "step",
            tensors,
            len(states),
            autocast,
            input.is_cpu,
            is_grad_enabled(),
            len(biases) == 2,
        ):
            return None
        results = self._calls[0].run(input, [weights], states)
        if autocast:
            results = _cast(results, autocast_dtypes(self._single, input, states, weights))
        return tuple(results) if self._paired else results[0]

    def _fits(
        self,
        form: str,
        tensors: Sequence[Any],
        states: int,
        autocast: torch.dtype | None,
        on_cpu: bool,
        trains: bool,
        has_biases: bool,
        layers: int = 1,
        dropout: float = 0.0,
        train: bool = False,
        bidirectional: bool = False,
    ) -> bool:
        """Whether ours is the kernel for a call. torch runs the rest, or words their errors.

        `tensors` describes the input, the states and the weights.
        """
        classes, layouts, dtypes, (input, *shapes) = zip(*tensors, strict=True)
        allowed = _FLOATS if len({*dtypes}) == 1 else _AUTOCAST_TYPES if autocast else set()
        if not (
            {*classes} <= {Tensor, torch.nn.Parameter}
            and {*layouts} == {torch.strided}
            and {*dtypes} <= allowed
            and all(min(shape, default=0) > 0 for shape in (input, *shapes))
            and len(input) == (2 if form in ("packed", "step") else 3)
            and states == 1 + self._paired
            and 0 < layers < len(shapes)
            and 0 <= dropout <= 1
        ):
            return False
        directions, outputs, cells = 1 + bidirectional, shapes[0][-1], shapes[states - 1][-1]
        sums = len(self._cell.gates(self._cell.Call())) * cells
        steps, batch = input[1::-1] if form == "batch first" else input[:2]
        if form in ("packed", "step"):
            batch = input[0] if form == "step" else shapes[0][:2][-1]
            steps = math.ceil(input[0] / batch)  # on average
        leading = [batch] if form == "step" else [layers * directions, batch]
        # One direction's weights after the first, in torch's order.
        others = [(sums, outputs), *[(sums,)] * 2 * has_biases]
        others += [(outputs, cells)] * (outputs != cells)
        expected = [(*leading, outputs), (*leading, cells)][:states]
        expected += [(sums, input[-1]), *others] * directions
        expected += [(sums, directions * outputs), *others] * directions * (layers - 1)
        if shapes != expected or max(sums, outputs, input[-1]) > _MAX_WIDTH:
            return False
        call = sums * outputs, steps, batch, trains, self._paired and form != "step"
        return not (on_cpu and torch_is_faster(dtypes[-1], autocast, *call))

    def _layers(
        self,
        autocast: torch.dtype | None,
        input: Tensor,
        sizes: Tensor | None,
        states: list[Tensor],
        params: list[Tensor],
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
    ) -> Any:
        count = layers * (1 + bidirectional)
        if layers == 1 and has_biases and len(params) == 4 * count:
            weights = [params]  # they lie in our slots' order
        else:
            weights = self._slots(params, has_biases, layers, 1 + bidirectional)
        varying = None if sizes is None else lambda layer, values: {"batch_sizes": sizes}
        results = self._calls[bidirectional].run(input, weights, states, varying, dropout * train)
        if autocast:
            ragged = sizes is not None and len(input) < len(sizes) * states[0].shape[1]
            aten = self._dense if sizes is None else self._packed
            first = params[: len(params) // count]
            results = _cast(results, autocast_dtypes(aten, input, states, first, ragged))
        return tuple(results)

    def _slots(self, params: list[Tensor], biased: bool, layers: int, directions: int) -> Any:
        stems = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * biased]
        stems += ["weight_hr"] * (len(params) > len(stems) * layers * directions)
        each = iter(params)
        return [
            self._cell.slots([{stem: next(each) for stem in stems} for _ in range(directions)])
            for _ in range(layers)
        ]


def _autocast(input: Tensor) -> torch.dtype | None:
    if _compat.any_autocast_enabled() and torch.is_autocast_enabled(input.device.type):
        return torch.get_autocast_dtype(input.device.type)
    return None


def _cast(results: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    return [result.to(dtype) for result, dtype in zip(results, dtypes, strict=True)]


_FAMILIES = (
    _Family("lstm", "lstm"),
    _Family("gru", "gru"),
    _Family("rnn_tanh", "rnn"),
    _Family("rnn_relu", "rnn", "relu"),
)
# For each of torch's ops, a function of the same arguments.
OVERRIDES: Any = {aten: run for family in _FAMILIES for aten, run in family.kernels.items()}
