"""What GRU and LSTM share: torch.nn's parameters, layers, dropout and input forms."""

import inspect
import math
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Parameter

from torch_ext import _ops
from torch_ext._activations import ActivationLike
from torch_ext._batch import Batch, Lengths
from torch_ext._checks import check_argument, checked_size, is_number

SUFFIXES = ("", "_reverse")  # of each direction's parameter names


class RecurrentStack(torch.nn.Module):
    """Not a torch.nn.RNNBase, because torch.compile refuses those by type."""

    mode: ClassVar[str]
    _op: ClassVar[_ops.SequenceOp]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool,
        batch_first: bool,
        dropout: float,
        bidirectional: bool,
        proj_size: int,
        reverse: bool,
        activations: Sequence[ActivationLike] | None,
        clip: float | None,
    ) -> None:
        super().__init__()
        self.input_size = checked_size(input_size, "input_size")
        self.hidden_size = checked_size(hidden_size, "hidden_size")
        self.num_layers = checked_size(num_layers, "num_layers")
        self.proj_size = checked_size(proj_size, "proj_size", least=0)
        if not (is_number(dropout) and 0 <= dropout <= 1):
            raise ValueError(f"dropout must be a probability in [0, 1], got {dropout!r}")
        if dropout > 0 and num_layers == 1:
            warnings.warn("dropout acts between layers, so it needs num_layers > 1", stacklevel=3)
        if reverse and bidirectional:
            raise ValueError("reverse=True is a single direction, got bidirectional=True too")
        self.bias = bool(bias)
        self.batch_first = bool(batch_first)
        self.dropout = float(dropout)
        self.bidirectional = bool(bidirectional)
        self.reverse = bool(reverse)
        self.activations = activations
        self.clip = clip

    def _shapes(self, input_size: int) -> dict[str, tuple[int, ...] | None]:
        """One direction's parameters in the op's order, with None for those it lacks."""
        raise NotImplementedError

    def _state_sizes(self) -> Sequence[tuple[str, int, int]]:
        """Each state's name, and its sizes before and after the batch dim."""
        raise NotImplementedError

    def _options(self) -> tuple[Any, ...]:
        """The op's options. Computing them validates them."""
        raise NotImplementedError

    def _create_parameters(self, device: Any, dtype: torch.dtype | None) -> None:
        self._options()
        self._layer_names: list[list[str | None]] = []
        features = self.input_size
        for layer in range(self.num_layers):
            names: list[str | None] = []
            for suffix in SUFFIXES[: self._directions()]:
                for stem, shape in self._shapes(features).items():
                    name = f"{stem}_l{layer}{suffix}"
                    names.append(None if shape is None else name)
                    if shape is not None:
                        empty = torch.empty(shape, device=device, dtype=dtype)
                        self.register_parameter(name, Parameter(empty))
            self._layer_names.append(names)
            features = self._directions() * (self.proj_size or self.hidden_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for name, parameter in self.named_parameters():
            if "." in name and not name.startswith("parametrizations."):
                continue  # of a submodule that a subclass added
            if "weight_ln" in name:
                torch.nn.init.ones_(parameter)
            else:
                torch.nn.init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read the parameters wherever they are."""

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer and direction."""
        slots = len(self._layer_names[0]) // self._directions()
        return [
            [getattr(self, name) for name in names[first : first + slots] if name]
            for names in self._layer_names
            for first in range(0, len(names), slots)
        ]

    def extra_repr(self) -> str:
        parts = [str(self.input_size), str(self.hidden_size)]
        ours = next(cls for cls in type(self).__mro__ if RecurrentStack in cls.__bases__)
        for name, argument in list(inspect.signature(ours).parameters.items())[2:]:
            if name in vars(self) and getattr(self, name) != argument.default:
                parts.append(f"{name}={getattr(self, name)!r}")
        return ", ".join(parts)

    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    def _direction_code(self) -> int:
        if self.bidirectional:
            return _ops.BIDIRECTIONAL
        return _ops.BACKWARD if self.reverse else _ops.FORWARD

    def _run(
        self, input: Any, states: list[Any], lengths: Lengths | None, reset: Any
    ) -> tuple[Any, list[Tensor]]:
        if isinstance(input, Tensor) and input.dim() == 2 and not input.is_nested:
            return self._run_unbatched(input, states, lengths, reset)
        batch = Batch(input, lengths, reset, self.batch_first, allow_packed=True)
        batch.check_features(self.input_size)
        if states[0] is not None:
            for state, (name, count, size) in zip(states, self._state_sizes(), strict=True):
                shape = (count, batch.count(), size)
                check_argument(state, name, shape, "layers * directions, batch, size")
            if batch.packed:
                states = [batch.sort(state, 1) for state in states]
        if self.num_layers == 1:
            output, *finals = self._run_layer(0, batch.values, states, batch)
        else:
            output, finals = self._run_layers(states, batch)
        if batch.packed:
            finals = [batch.unsort(state, 1) for state in finals]
        return batch.wrap(output), finals

    def _run_layer(
        self, layer: int, values: Tensor, states: list[Any], batch: Batch
    ) -> Sequence[Tensor]:
        # Module.__getattr__ is slow beside one step, but parametrized weights need it.
        parameters = self._parameters
        weights = [
            None
            if name is None
            else parameters[name]
            if name in parameters
            else getattr(self, name)
            for name in self._layer_names[layer]
        ]
        return self._op(values, weights, states, batch.layout, self._options())

    def _run_layers(self, states: list[Any], batch: Batch) -> tuple[Tensor, list[Tensor]]:
        values, count, finals = batch.values, self._directions(), []
        for layer in range(self.num_layers):
            if layer > 0 and self.dropout > 0 and self.training:
                values = torch.nn.functional.dropout(values, self.dropout)
            own = [None if s is None else s[layer * count : (layer + 1) * count] for s in states]
            values, *own_finals = self._run_layer(layer, values, own, batch)
            finals.append(own_finals)
        return values, [torch.cat(parts) for parts in zip(*finals, strict=True)]

    def _run_unbatched(
        self, input: Tensor, states: list[Any], lengths: Lengths | None, reset: Any
    ) -> tuple[Tensor, list[Tensor]]:
        dim = 0 if self.batch_first else 1
        if states[0] is not None:
            for state, (name, *shape) in zip(states, self._state_sizes(), strict=True):
                check_argument(state, name, shape, "layers * directions, size")
            states = [state.unsqueeze(1) for state in states]
        if reset is not None:
            check_argument(reset, "reset", [input.shape[0]], "time")
            reset = reset.unsqueeze(dim)
        output, finals = self._run(input.unsqueeze(dim), states, lengths, reset)
        return output.squeeze(dim), [state.squeeze(1) for state in finals]
