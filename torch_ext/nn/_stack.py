"""What the modules for whole sequences share: torch.nn's layers, dropout and input forms."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from torch_ext._batch import Batch, Lengths
from torch_ext._checks import (
    KindError,
    check_argument,
    checked_flag,
    checked_probability,
    checked_size,
    is_number,
)
from torch_ext.cells.operator import BACKWARD, BIDIRECTIONAL
from torch_ext.nn._declared import SIZES, DeclaredLayer
from torch_ext.nn._layer import is_plain
from torch_ext.nn._masks import dropout_mask
from torch_ext.nn._recipes import RecipeAttributes

SUFFIXES = ("", "_reverse")  # of each direction's parameter names
STACK_SETTINGS = SIZES | {"num_layers": 1, "bias": True, "batch_first": False, "dropout": 0.0}
STACK_SETTINGS |= {"bidirectional": False}


class RecurrentStack(RecipeAttributes, DeclaredLayer):
    """Not a torch.nn.RNNBase, because torch.compile refuses those by type."""

    mode: str
    recurrent_dropout: float

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool,
        batch_first: bool,
        dropout: float,
        bidirectional: bool,
        reverse: bool,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self.num_layers = checked_size(num_layers, "num_layers")
        self.batch_first = checked_flag(batch_first, "batch_first")
        self.bidirectional = checked_flag(bidirectional, "bidirectional")
        self.reverse = checked_flag(reverse, "reverse")
        if reverse and bidirectional:
            raise ValueError("reverse=True is a single direction, got bidirectional=True too")
        if not (is_number(dropout) and 0 <= dropout <= 1):
            raise KindError(f"dropout must be a probability in [0, 1], got {dropout!r}")
        self.dropout = float(dropout)
        if dropout > 0 and num_layers == 1:
            warnings.warn("dropout acts between layers, so it needs num_layers > 1", stacklevel=3)

    def _create_parameters(self, device: Any, dtype: Any) -> None:
        names, features = [], self.input_size
        for layer in range(self.num_layers):
            endings = [f"_l{layer}{suffix}" for suffix in SUFFIXES[: self._directions()]]
            names.append(self._add_layer(features, endings, device=device, dtype=dtype))
            features = self._directions() * (self.proj_size or self.hidden_size)
        self._layer_names = names
        self.reset_parameters()

    def forward(
        self,
        input: Any,
        hx: Any = None,
        *,
        lengths: Lengths | None = None,
        reset: Any = None,
        reset_state: Any = None,
    ) -> tuple[Any, Any]:
        """Takes a dense, jagged or packed input, and returns the output in that form and h_n.

        Args:
            lengths: of a dense batch's sequences. Later steps are never read and give zeros.
            reset: bool or 0/1, like the input without its features. True cuts before that step.
            reset_state: shaped like hx; where the state goes at a cut. Zeros by default.
        """
        output, h = self._run(input, hx, lengths, reset, reset_state)
        return output, h

    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    def _options(self) -> dict[str, Any]:
        options = self._cell.options_of(self, self._directions())
        if self.bidirectional or self.reverse:
            options["direction"] = BIDIRECTIONAL if self.bidirectional else BACKWARD
        if self.batch_first:
            options["batch_first"] = True
        return options

    def _run(
        self, input: Any, hx: Any, lengths: Any, reset: Any, reset_state: Any, last: Any = None
    ) -> Sequence[Any]:
        """The op's results for the whole stack. `last` has further options for its last layer."""
        training = self.training
        dropout = self.dropout if training else 0.0
        if (
            lengths is reset is reset_state is last is None
            and not (training and (self.recurrent_dropout or self.zoneout))
            and is_plain(input, 3)
        ):
            return self._run_plain(input, self._states(hx, "hx"), dropout)
        single = isinstance(input, Tensor) and input.dim() == 2 and not input.is_nested
        dim = 0 if self.batch_first else 1
        if single:
            if reset is not None:
                check_argument(reset, "reset", [input.shape[0]], "time")
                reset = reset.unsqueeze(dim)
            input = input.unsqueeze(dim)
        batch = self._batch(input, lengths, reset)
        states = self._op_states(hx, "hx", None if single else batch)
        if reset_state is not None:
            states += self._op_states(reset_state, "reset_state", None if single else batch)
        call, layers = self._prepared()
        self._check_dtype(batch.values, layers)
        varying = partial(self._varying, batch, call.options.get("zoneout"), last)
        results = call.run(batch.values, layers, states, varying, dropout)
        is_state = self._cell.is_state
        if single:
            return [each.squeeze(1 if is_state(i) else dim) for i, each in enumerate(results)]
        if batch.packed or batch.jagged:
            return [
                batch.unsort(r, 1) if is_state(i) else batch.wrap(r) for i, r in enumerate(results)
            ]
        return results

    def _check_plain(self, input: Tensor, states: list[Any], layers: list[Any]) -> None:
        hx = states if len(states) > 1 and states[0] is not None else states[0]
        self._op_states(hx, "hx", self._batch(input, None, None))
        self._check_dtype(input, layers)

    def _batch(self, input: Any, lengths: Lengths | None, reset: Any) -> Batch:
        batch = Batch(input, lengths, reset, self.batch_first, allow_packed=True)
        batch.check_features(self.input_size)
        return batch

    def _op_states(self, given: Any, name: str, batch: Batch | None) -> list[Any]:
        """With no batch, those of a single sequence."""
        states = self._states(given, name)
        if given is None:
            return states
        count = self.num_layers * self._directions()
        if batch is None:
            self._check_states(states, name, (count,), "layers * directions, size")
            return [state.unsqueeze(1) for state in states]
        self._check_states(states, name, (count, batch.count()), "layers * directions, batch, size")
        return [batch.sort(state, 1) for state in states] if batch.packed else states

    def _varying(self, batch: Batch, zoneout: Any, last: Any, layer: int, values: Tensor) -> Any:
        named = {**batch.layout, **(last if last and layer == self.num_layers - 1 else {})}
        if self.training and self.recurrent_dropout:
            rate = checked_probability(self.recurrent_dropout, "recurrent_dropout")
            shape = (self._directions(), batch.size(), self.proj_size or self.hidden_size)
            named["recurrent_dropout"] = rate
            named["dropout_mask"] = dropout_mask(rate, shape, values.device)
        if self.training and zoneout:
            named["zoneout_mask"] = self._zoneout_mask(zoneout, values, self._directions())
        return named
