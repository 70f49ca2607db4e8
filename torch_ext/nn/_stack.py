"""What the modules for whole sequences share: torch.nn's layers, dropout and input forms."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from torch_ext._batch import Batch, Lengths
from torch_ext._checks import (
    KindError,
    check_argument,
    checked_flag,
    checked_probability,
    checked_size,
    is_number,
)
from torch_ext._compat import transforms_active
from torch_ext._ops import SequenceOp
from torch_ext._ops.layers import run_layers
from torch_ext.cells.operator import BACKWARD, BIDIRECTIONAL
from torch_ext.nn._declared import SIZES, DeclaredLayer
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
        options = self._cell.options_of(self, 2 if self.bidirectional else 1)
        if self.bidirectional or self.reverse:
            options["direction"] = BIDIRECTIONAL if self.bidirectional else BACKWARD
        return options

    def _run(
        self,
        input: Any,
        hx: Any,
        lengths: Lengths | None,
        reset: Any,
        reset_state: Any,
        **last: Any,
    ) -> Sequence[Any]:
        """The op's results for the whole stack. `last` has further options for its last layer."""
        if (
            lengths is reset is reset_state is None
            and self.num_layers == 1
            and type(self._op) is SequenceOp  # and not a frozen layer's
            and type(input) is Tensor
            and input.dim() == 3
            and not (self.training and (self.recurrent_dropout or self.zoneout))
            and not (is_compiling() or transforms_active())
        ):
            # The usual call, kept short: the op checks it, and our checks only word a refusal.
            named = self._options() | last if last else self._options()
            if self.batch_first:
                named["batch_first"] = True
            states, weights = self._states(hx, "hx"), self._weights(self._layer_names[0])
            try:
                return self._op.eager(input, weights, states, named)
            except (AttributeError, RuntimeError, TypeError) as error:
                refusal = error
            self._op_states(hx, "hx", self._batch(input, None, None))
            self._checked_weights(0, input)
            raise refusal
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
        run, dropout = partial(self._run_layer, batch, last), self.dropout if self.training else 0
        results = run_layers(run, self.num_layers, batch.values, states, dropout)
        is_state = self._cell.is_state
        if single:
            return [each.squeeze(1 if is_state(i) else dim) for i, each in enumerate(results)]
        if batch.packed or batch.jagged:
            return [
                batch.unsort(r, 1) if is_state(i) else batch.wrap(r) for i, r in enumerate(results)
            ]
        return results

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

    def _run_layer(
        self, batch: Batch, last: dict[str, Any], layer: int, values: Tensor, states: list[Any]
    ) -> Sequence[Tensor]:
        weights, options = self._checked_weights(layer, values), self._options()
        if self.recurrent_dropout and self.training:
            rate = checked_probability(self.recurrent_dropout, "recurrent_dropout")
            shape = (self._directions(), batch.size(), self.proj_size or self.hidden_size)
            options["recurrent_dropout"] = rate
            options["dropout_mask"] = dropout_mask(rate, shape, values.device)
        if "zoneout" in options:
            self._add_zoneout_mask(options, values.shape[:-1], self._directions(), values.device)
        if layer == self.num_layers - 1:
            options.update(last)
        return self._op(values, weights, states, **batch.layout, **options)
