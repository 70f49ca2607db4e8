"""What the modules for whole sequences share: torch.nn's layers, dropout and input forms."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._batch import Batch, Lengths
from torch_ext._checks import check_argument, is_number
from torch_ext.cells.operator import BACKWARD, BIDIRECTIONAL
from torch_ext.nn._recipes import RecipeAttributes
from torch_ext.nn._recurrent import Recurrent

SUFFIXES = ("", "_reverse")  # of each direction's parameter names


class RecurrentStack(RecipeAttributes, Recurrent):
    """Not a torch.nn.RNNBase, because torch.compile refuses those by type."""

    mode: str
    num_layers: int
    batch_first: bool
    dropout: float
    bidirectional: bool
    reverse: bool

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__(arguments)
        if not (is_number(self.dropout) and 0 <= self.dropout <= 1):
            raise ValueError(f"dropout must be a probability in [0, 1], got {self.dropout!r}")
        self.dropout = float(self.dropout)
        if self.dropout > 0 and self.num_layers == 1:
            warnings.warn("dropout acts between layers, so it needs num_layers > 1", stacklevel=3)
        if self.reverse and self.bidirectional:
            raise ValueError("reverse=True is a single direction, got bidirectional=True too")
        self._layer_names = []
        features = self.input_size
        for layer in range(self.num_layers):
            endings = [f"_l{layer}{suffix}" for suffix in SUFFIXES[: self._directions()]]
            self._layer_names.append(self._create_parameters(features, endings, arguments))
            features = self._directions() * (self.proj_size or self.hidden_size)
        self.reset_parameters()

    def forward(
        self, input: Any, hx: Any = None, *, lengths: Lengths | None = None, reset: Any = None
    ) -> tuple[Any, Any]:
        """Takes a dense, jagged or packed input, and returns the output in that form and h_n."""
        output, finals = self._run(input, [hx], lengths, reset)
        return output, finals[0]

    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    def _options(self) -> dict[str, Any]:
        options = self._cell.options_of(self, 2 if self.bidirectional else 1)
        if self.bidirectional or self.reverse:
            options["direction"] = BIDIRECTIONAL if self.bidirectional else BACKWARD
        return options

    def _run(
        self, input: Any, states: list[Any], lengths: Lengths | None, reset: Any
    ) -> tuple[Any, list[Tensor]]:
        if isinstance(input, Tensor) and input.dim() == 2 and not input.is_nested:
            return self._run_unbatched(input, states, lengths, reset)
        batch = Batch(input, lengths, reset, self.batch_first, True)
        batch.check_features(self.input_size)
        if states[0] is not None:
            leading = (self.num_layers * self._directions(), batch.count())
            self._check_states(states, "hx", leading, "layers * directions, batch, size")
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
        weights = self._checked_weights(layer, values)
        return self._op(values, weights, states, **batch.layout, **self._options())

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
            leading = (self.num_layers * self._directions(),)
            self._check_states(states, "hx", leading, "layers * directions, size")
            states = [state.unsqueeze(1) for state in states]
        if reset is not None:
            check_argument(reset, "reset", [input.shape[0]], "time")
            reset = reset.unsqueeze(dim)
        output, finals = self._run(input.unsqueeze(dim), states, lengths, reset)
        return output.squeeze(dim), [state.squeeze(1) for state in finals]
