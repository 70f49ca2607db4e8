"""What the modules for a single step share."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from torch_ext._checks import CallError, check_features, check_tensor
from torch_ext._ops.step import StepOp
from torch_ext.nn._recurrent import Recurrent


class RecurrentCell(Recurrent):
    _step: ClassVar[StepOp]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_cell" in vars(cls):
            cls._step = StepOp(cls._op)

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__(arguments)
        self._layer_names = [self._create_parameters(self.input_size, [""], arguments)]
        if not self.bias:
            self.register_parameter("bias_ih", None)
            self.register_parameter("bias_hh", None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """Takes [B, I], or [I] with unbatched states, and returns the next state in hx's form."""
        check_tensor(input, "input")
        shape = input.shape
        if input.is_nested or not 1 <= len(shape) <= 2:
            raise CallError(
                f"input must have shape [batch, features] or [features], got {list(shape)}"
            )
        check_features(shape[-1], self.input_size)
        states, batched = self._states(hx, "hx"), len(shape) == 2
        if hx is not None:
            self._check_states(states, "hx", shape[:-1], "batch, size" if batched else "size")
        if not batched:
            input, states = input[None], [None if s is None else s[None] for s in states]
        weights = self._checked_weights(0, input)
        options = self._options()
        if "zoneout" in options:
            self._add_zoneout_mask(options, (1, input.shape[0]), 1, input.device)
        states = list(self._step(input, weights, states, **options))
        if not batched:
            states = [state[0] for state in states]
        return states[0] if len(states) == 1 else tuple(states)

    def _options(self) -> dict[str, Any]:
        return self._cell.options_of(self, 1)
