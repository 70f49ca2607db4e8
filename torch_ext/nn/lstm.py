from collections.abc import Sequence
from typing import Any

import torch

from torch_ext import _ops
from torch_ext._activations import ActivationLike, encode, encode_limit
from torch_ext._batch import Lengths
from torch_ext._checks import describe_state
from torch_ext._lstm import State
from torch_ext.nn._stack import RecurrentStack


class LSTM(RecurrentStack):
    """torch.nn.LSTM's arguments, parameters and results, with the options of `torch_ext.lstm`.

    Args:
        proj_size: as in torch.nn, but it may also reach or exceed `hidden_size`.
        reverse: run the single direction from the end of each sequence.
        peephole: let the gates see the cell state, through `weight_peephole_l{k}`.
        coupled: use one minus the forget gate as the input gate, which then has no weights.
        layer_norm: normalise each gate's sum, with the gain `weight_ln_l{k}`.
        proj_bias: add `bias_hr_l{k}` to the projection.
        activations: for the gates, the candidate and the cell's output; one set, or one per
            direction.
        clip, cell_clip, proj_clip: bound the gates' arguments, the cell state and the projection.
    """

    mode = "LSTM"
    _op = _ops.lstm

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        reverse: bool = False,
        peephole: bool = False,
        coupled: bool = False,
        layer_norm: bool = False,
        proj_bias: bool = False,
        activations: Sequence[ActivationLike] | None = None,
        clip: float | None = None,
        cell_clip: float | None = None,
        proj_clip: float | None = None,
    ) -> None:
        shared = (input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(*shared, proj_size, reverse, activations, clip)
        if (proj_bias or proj_clip) and not proj_size:
            raise ValueError("proj_bias and proj_clip need a proj_size, got 0")
        self.peephole = bool(peephole)
        self.coupled = bool(coupled)
        self.layer_norm = bool(layer_norm)
        self.proj_bias = bool(proj_bias)
        self.cell_clip = cell_clip
        self.proj_clip = proj_clip
        self._create_parameters(device, dtype)

    def forward(
        self,
        input: Any,
        hx: State | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Any = None,
    ) -> tuple[Any, State]:
        """Takes a dense, jagged or packed input; returns the output in that form and (h_n, c_n)."""
        if hx is not None and (not isinstance(hx, (tuple, list)) or len(hx) != 2 or hx[0] is None):
            raise TypeError(f"hx must be a pair of tensors (h, c), got {describe_state(hx)}")
        output, (h, c) = self._run(input, [None, None] if hx is None else list(hx), lengths, reset)
        return output, (h, c)

    def _shapes(self, input_size: int) -> dict[str, tuple[int, ...] | None]:
        cells = self.hidden_size
        rows = (3 if self.coupled else 4) * cells
        bias = (rows,) if self.bias else None
        plain: dict[str, tuple[int, ...] | None] = {
            "weight_ih": (rows, input_size),
            "weight_hh": (rows, self.proj_size or cells),
            "bias_ih": bias,
            "bias_hh": bias,
        }
        extra = {
            "weight_peephole": (rows - cells,) if self.peephole else None,
            "weight_hr": (self.proj_size, cells) if self.proj_size else None,
            "bias_hr": (self.proj_size,) if self.proj_bias else None,
            "weight_ln": (rows,) if self.layer_norm else None,
        }
        return {**plain, **extra} if any(extra.values()) else plain

    def _state_sizes(self) -> Sequence[tuple[str, int, int]]:
        count, cells = self.num_layers * self._directions(), self.hidden_size
        return [("hx[0]", count, self.proj_size or cells), ("hx[1]", count, cells)]

    def _options(self) -> tuple[Any, ...]:
        return (
            self._direction_code(),
            self.coupled,
            encode(self.activations, 3, self._directions()),
            encode_limit(self.clip, "clip"),
            encode_limit(self.cell_clip, "cell_clip"),
            encode_limit(self.proj_clip, "proj_clip"),
        )
