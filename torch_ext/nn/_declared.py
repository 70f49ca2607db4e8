"""A module of a declared cell: its settings, parameters and states."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_ext._activations import ActivationLike
from torch_ext._checks import (
    CallError,
    KindError,
    check_argument,
    checked_flag,
    checked_size,
    describe_state,
)
from torch_ext._compat import any_autocast_enabled
from torch_ext.cells.cell import Cell, Sizes
from torch_ext.nn._layer import Layer
from torch_ext.nn._masks import zoneout_mask

SIZES = {"input_size": ..., "hidden_size": ...}
_FIXED = {"num_layers", "bias", "bidirectional", "proj_size", "proj_bias", "peephole", "layer_norm"}


class DeclaredLayer(Layer):
    _cell: ClassVar[Cell]

    activations: Sequence[ActivationLike] | None
    clip: float | None
    zoneout: float | Sequence[float]
    proj_size: int = 0  # a setting of the LSTM alone

    def __new__(cls, *args: Any, **named: Any) -> Any:
        if "proj_size" in named and "_cell" in vars(cls) and "proj_size" not in cls._SETTINGS:
            raise KindError(f"proj_size is for the LSTM only, but {cls.__name__} got it")
        return super().__new__(cls)

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        self.input_size = checked_size(input_size, "input_size")
        self.hidden_size = checked_size(hidden_size, "hidden_size")
        self.bias = checked_flag(bias, "bias")

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may give one of these names to a submodule.
        if name in _FIXED and "_layer_names" in vars(self) and not isinstance(value, Module):
            old = vars(self).get(name, value)
            if bool(old) != bool(value) if name == "proj_size" else old != value:
                raise AttributeError(
                    f"{name} decides which parameters there are, so it stays {old!r}, got "
                    f"{value!r}: make a new layer"
                )
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for name, parameter in self.named_parameters():
            if "." in name and not name.startswith("parametrizations."):
                continue  # of a submodule that a subclass added
            fills = [w.fill for w in self._cell.weights if w.fill is not None and w.stem in name]
            if fills:
                torch.nn.init.constant_(parameter, fills[0])
            else:
                torch.nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        parts = []
        for name, default in self._SETTINGS.items():
            if default is ...:
                parts.append(str(getattr(self, name)))
            elif getattr(self, name) != default:
                parts.append(f"{name}={getattr(self, name)!r}")
        return ", ".join(parts)

    def _zoneout_mask(self, rates: Any, values: Tensor, directions: int) -> Tensor:
        shape = (*values.shape[:-1], directions * max(self.hidden_size, self.proj_size))
        return zoneout_mask(rates, shape, values.device)

    def _gates(self) -> str:
        return self._cell.gates(self._cell.Call(**self._options()))

    def _sizes(self, features: int) -> Sizes:
        cells = self.hidden_size
        return Sizes(features, len(self._gates()) * cells, cells, self.proj_size or cells)

    def _add_layer(self, features: int, endings: Sequence[str], **where: Any) -> list[str | None]:
        """One layer's, with an ending for each direction. Returns their names by the op's slots."""
        sizes, weights = self._sizes(features), [w for w in self._cell.weights if w.when(self)]
        for ending in endings:
            for weight in weights:
                empty = torch.empty(weight.shape(sizes), **where)
                self.register_parameter(weight.stem + ending, Parameter(empty))
        return self._cell.slots([{w.stem: w.stem + end for w in weights} for end in endings])

    def _check_dtype(self, input: Tensor, layers: list[list[Any]]) -> None:
        matrix = layers[0][0]
        # The op would refuse it too, but not with the ValueError that torch.nn's callers expect.
        if (
            isinstance(matrix, Tensor)
            and matrix.dtype != input.dtype
            and not any_autocast_enabled()
        ):
            raise CallError(f"input must be {matrix.dtype}, like the weights, got {input.dtype}")

    def _states(self, given: Any, name: str) -> list[Any]:
        """One entry for each of the cell's states, from an argument shaped like torch.nn's hx."""
        count = len(self._cell.states)
        if given is None or count == 1:
            return [given] * count
        if (
            not isinstance(given, (tuple, list))
            or len(given) != count
            or given[0] is None
            or given[-1] is None
        ):
            names, got = ", ".join(self._cell.states), describe_state(given)
            raise KindError(f"{name} must be a pair of tensors ({names}), got {got}")
        return list(given)

    def _check_states(
        self, states: Sequence[Any], name: str, leading: tuple[Any, ...], meaning: str
    ) -> None:
        width = self.proj_size or self.hidden_size
        for index, state in enumerate(states):
            shape = (*leading, self.hidden_size if index else width)
            if not isinstance(state, Tensor) or state.shape != shape:
                label = f"{name}[{index}]" if len(states) > 1 else name
                check_argument(state, label, shape, meaning)
