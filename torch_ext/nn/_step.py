"""What the modules for a single step share."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from torch_ext._checks import CallError, check_features, check_tensor
from torch_ext._ops.step import StepOp
from torch_ext.nn._declared import DeclaredLayer


class RecurrentCell(DeclaredLayer):
    _step: ClassVar[StepOp]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_cell" in vars(cls):
            cls._step = StepOp(cls._op)

    def _create_parameters(self, device: Any, dtype: Any) -> None:
        self._layer_names = [self._add_layer(self.input_size, [""], device=device, dtype=dtype)]
        if not self.bias:
            self.register_parameter("bias_ih", None)
            self.register_parameter("bias_hh", None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """Takes [B, I], or [I] with unbatched states, and returns the next state in hx's form."""
        if not isinstance(input, Tensor) or input.is_nested or input.dim() != 2:
            return self._forward_unbatched(input, hx)
        batch, features = input.shape
        check_features(features, self.input_size)
        states = self._states(hx, "hx")
        if hx is not None:
            self._check_states(states, "hx", (batch,), "batch, size")
        finals = self._advance(input, states)
        return finals[0] if len(finals) == 1 else tuple(finals)

    def _forward_unbatched(self, input: Tensor, hx: Any) -> Any:
        check_tensor(input, "input")
        if input.is_nested or input.dim() != 1:
            got = "a nested tensor" if input.is_nested else list(input.shape)
            raise CallError(f"input must have shape [batch, features] or [features], got {got}")
        check_features(input.shape[0], self.input_size)
        states = self._states(hx, "hx")
        if hx is not None:
            self._check_states(states, "hx", (), "size")
            states = [state.unsqueeze(0) for state in states]
        finals = [state.squeeze(0) for state in self._advance(input.unsqueeze(0), states)]
        return finals[0] if len(finals) == 1 else tuple(finals)

    def _advance(self, input: Tensor, states: list[Any]) -> Sequence[Tensor]:
        options = self._options()
        if "zoneout" in options:
            self._add_zoneout_mask(options, input.shape[:1], 1, input.device)
        return self._step(input, self._checked_weights(0, input), states, **options)

    def _options(self) -> dict[str, Any]:
        return self._cell.options_of(self, 1)
