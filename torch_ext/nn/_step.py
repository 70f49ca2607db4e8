"""What the modules for a single step share."""

from typing import Any

from torch import Tensor

from torch_ext._checks import CallError, check_features, check_tensor
from torch_ext.nn._declared import DeclaredLayer
from torch_ext.nn._layer import is_plain


class RecurrentCell(DeclaredLayer):
    def _create_parameters(self, device: Any, dtype: Any) -> None:
        self._layer_names = [self._add_layer(self.input_size, [""], device=device, dtype=dtype)]
        if not self.bias:
            self.register_parameter("bias_ih", None)
            self.register_parameter("bias_hh", None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """Takes [B, I], or [I] with unbatched states, and returns the next state in hx's form."""
        states = self._states(hx, "hx")
        if not (self.training and self.zoneout) and is_plain(input, 2):
            finals = self._run_plain(input, states)
            return finals[0] if len(finals) == 1 else tuple(finals)
        call, layers = self._prepared()
        self._check_plain(input, states, layers)
        if single := input.dim() == 1:
            input, states = input[None], states if hx is None else [s[None] for s in states]
        zoneout = self.training and call.options.get("zoneout")
        masks = {"zoneout_mask": self._zoneout_mask(zoneout, input, 1)} if zoneout else {}
        finals = call.run(input, layers, states, lambda layer, values: masks)
        finals = [state.squeeze(0) for state in finals] if single else finals
        return finals[0] if len(finals) == 1 else tuple(finals)

    def _check_plain(self, input: Tensor, states: list[Any], layers: list[Any]) -> None:
        check_tensor(input, "input")
        if input.is_nested or input.dim() not in (1, 2):
            got = "a nested tensor" if input.is_nested else list(input.shape)
            raise CallError(f"input must have shape [batch, features] or [features], got {got}")
        check_features(input.shape[-1], self.input_size)
        if states[0] is not None:
            meaning = "batch, size" if input.dim() == 2 else "size"
            self._check_states(states, "hx", tuple(input.shape[:-1]), meaning)
        self._check_dtype(input, layers)

    def _options(self) -> dict[str, Any]:
        return self._cell.options_of(self, 1)
