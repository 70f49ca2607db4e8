"""Turns a call of one of torch's recurrent ops into calls of ours, or gives None to decline it."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext import _compat, _ops
from torch_ext._activations import encode
from torch_ext._library import dot_products
from torch_ext._ops.layers import run_layers
from torch_ext._ops.step import StepOp
from torch_ext._switch.dtypes import autocast_dtypes
from torch_ext.cells import CELLS

_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_AUTOCAST_TYPES = {torch.float32, torch.bfloat16, torch.float16}
_FLOATS = {*_AUTOCAST_TYPES, torch.float64}
_MAX_WIDTH = 1 << 24
_shape, _kind = attrgetter("shape"), attrgetter("dtype", "layout")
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
        self._gates = len(self._cell.gates(self._cell.Call()))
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
        if input.dim() != 3 or len(params) < 2 or input.layout is not torch.strided:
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
        results = self._layers(self._dense, input, {}, input.shape[1], hx, params, *rest[:-1])
        if batch_first and results is not None:
            results[0].transpose_(0, 1)
        return results

    def packed(self, data: Tensor, batch_sizes: Tensor, *rest: Any) -> Any:
        if batch_sizes.dtype != torch.int64 or batch_sizes.dim() != 1 or not batch_sizes.is_cpu:
            return None
        if data.dim() != 2 or not 0 < data.shape[0] == int(batch_sizes.sum()):
            return None
        layout = {"batch_sizes": batch_sizes}
        return self._layers(self._packed, data, layout, int(batch_sizes[0]), *rest)

    def step(
        self, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
    ) -> Any:
        states, weights = hx if self._paired else [hx], [w_ih, w_hh, b_ih, b_hh]
        given = [weight for weight in weights if weight is not None]
        if input.dim() != 2 or w_hh.dim() != 2 or _loses_one_step(w_hh):
            return None
        (batch, features), size = input.shape, w_hh.shape[1]
        sums = self._gates * size
        shapes = [(batch, size)] * (1 + self._paired) + [(sums, features), (sums, size)]
        if not _takes(input, [*states, *given], shapes + [(sums,)] * (len(given) - 2), size):
            return None
        results = self._step(input, weights, states, **self._options[0])
        if _autocasts(input):
            results = _cast(results, autocast_dtypes(self._single, input, states, weights))
        return tuple(results) if self._paired else results[0]

    def _layers(
        self,
        aten: Any,
        input: Tensor,
        layout: dict[str, Tensor],
        batch: int,
        hx: Any,
        params: list[Tensor],
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
    ) -> Any:
        states, directions = hx if self._paired else [hx], 1 + bidirectional
        count = layers * directions
        if len(states) != 1 + self._paired or not 0 < count <= len(params) or not 0 <= dropout <= 1:
            return None
        first, last = states[0].shape, states[-1].shape
        if len(first) != 3 or len(last) != 3:
            return None
        outputs, cells = first[2], last[2]
        sums = self._gates * cells
        # One direction's weights after the first, in torch's order.
        others = [(sums, outputs), (sums,), (sums,)] if has_biases else [(sums, outputs)]
        if outputs != cells:
            others.append((outputs, cells))
        shapes: list[Any] = [(count, batch, outputs), (count, batch, cells)][: len(states)]
        shapes += [(sums, input.shape[-1]), *others] * directions
        shapes += [(sums, directions * outputs), *others] * (count - directions)
        if not _takes(input, [*states, *params], shapes, outputs and cells):
            return None
        named = {**layout, **self._options[bidirectional]}
        weights = self._slots(params, has_biases, outputs != cells, layers, directions)
        results = run_layers(
            lambda layer, values, own: self._op(values, weights[layer], own, **named),
            layers,
            input,
            states,
            dropout if train else 0,
        )
        if _autocasts(input):
            ragged = bool(layout) and len(input) < len(layout["batch_sizes"]) * batch
            dtypes = autocast_dtypes(aten, input, states, params[: 1 + len(others)], ragged)
            results = _cast(results, dtypes)
        return tuple(results)

    def _slots(
        self, params: list[Tensor], biased: bool, projects: bool, layers: int, directions: int
    ) -> list[list[Any]]:
        """Each layer's weights, as our op takes them."""
        if layers == 1 and biased and not projects:
            return [params]
        stems = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * biased]
        stems += ["weight_hr"] * projects
        each = iter(params)
        return [
            self._cell.slots([{stem: next(each) for stem in stems} for _ in range(directions)])
            for _ in range(layers)
        ]


def _takes(input: Tensor, others: list[Tensor], shapes: list[Any], size: int) -> bool:
    """Whether our op runs the call. What is left, torch either runs or refuses in its own words."""
    tensors = [input, *others]
    if not _PLAIN.issuperset(map(type, tensors)) or [*map(_shape, others)] != shapes:
        return False
    kinds = {*map(_kind, tensors)}
    dtypes = _FLOATS if len(kinds) == 1 else _AUTOCAST_TYPES if _autocasts(input) else ()
    for dtype, layout in kinds:
        if dtype not in dtypes or layout is not torch.strided:
            return False
    return input.numel() > 0 and 0 < size <= _MAX_WIDTH // 4 and input.shape[-1] <= _MAX_WIDTH


def _autocasts(input: Tensor) -> bool:
    return _compat.any_autocast_enabled() and torch.is_autocast_enabled(input.device.type)


def _loses_one_step(w_hh: Tensor) -> bool:
    is_narrow = _HAS_BFLOAT16 and w_hh.dtype is torch.bfloat16
    return is_narrow and w_hh.is_cpu and w_hh.numel() >= _SLOW_TO_WIDEN


def _cast(results: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    return [result.to(dtype) for result, dtype in zip(results, dtypes, strict=True)]


_FAMILIES = (
    _Family("lstm", "lstm"),
    _Family("gru", "gru"),
    _Family("rnn_tanh", "rnn"),
    _Family("rnn_relu", "rnn", "relu"),
)
OVERRIDES = [override for family in _FAMILIES for override in family.overrides()]
