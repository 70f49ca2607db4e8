from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext import _ops
from torch_ext._activations import ActivationLike, encode, encode_limit
from torch_ext._batch import Lengths
from torch_ext.nn._stack import RecurrentStack


class GRU(RecurrentStack):
    """torch.nn.GRU's arguments, parameters and results, with the options of `torch_ext.gru`.

    Args:
        reverse: run the single direction from the end of each sequence.
        linear_before_reset: True is torch's cell; False is the default of ONNX and DirectML.
        activations: for the gates and the candidate; one pair, or one per direction.
        clip: bounds the argument of each activation.
    """

    mode = "GRU"
    _op = _ops.gru

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        reverse: bool = False,
        linear_before_reset: bool = True,
        activations: Sequence[ActivationLike] | None = None,
        clip: float | None = None,
    ) -> None:
        shared = (input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(*shared, 0, reverse, activations, clip)
        self.linear_before_reset = bool(linear_before_reset)
        self._create_parameters(device, dtype)

    def forward(
        self,
        input: Any,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Any = None,
    ) -> tuple[Any, Tensor]:
        """Takes a dense, jagged or packed input, and returns the output in that form and h_n."""
        output, finals = self._run(input, [hx], lengths, reset)
        return output, finals[0]

    def _shapes(self, input_size: int) -> dict[str, tuple[int, ...] | None]:
        rows = 3 * self.hidden_size
        bias = (rows,) if self.bias else None
        return {
            "weight_ih": (rows, input_size),
            "weight_hh": (rows, self.hidden_size),
            "bias_ih": bias,
            "bias_hh": bias,
        }

    def _state_sizes(self) -> Sequence[tuple[str, int, int]]:
        return [("hx", self.num_layers * self._directions(), self.hidden_size)]

    def _options(self) -> tuple[Any, ...]:
        return (
            self._direction_code(),
            False,  # final_only
            self.linear_before_reset,
            True,  # reset_gate_first
            encode(self.activations, 2, self._directions()),
            encode_limit(self.clip, "clip"),
        )
