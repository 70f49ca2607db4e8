from collections.abc import Sequence
from typing import Any

import torch

from torch_ext import cells
from torch_ext._activations import ActivationLike
from torch_ext._batch import Lengths
from torch_ext._lstm import State
from torch_ext.nn._stack import RecurrentStack
from torch_ext.nn._step import RecurrentCell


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
    _cell = cells.LSTM

    get_expected_cell_size = torch.nn.LSTM.get_expected_cell_size
    check_forward_args = torch.nn.LSTM.check_forward_args
    permute_hidden = torch.nn.LSTM.permute_hidden

    peephole: bool
    coupled: bool
    proj_bias: bool
    cell_clip: float | None
    proj_clip: float | None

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
        super().__init__(locals())

    def forward(
        self,
        input: Any,
        hx: State | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Any = None,
    ) -> tuple[Any, State]:
        """Takes a dense, jagged or packed input; returns the output in that form and (h_n, c_n)."""
        output, (h, c) = self._run(input, self._states(hx, "hx"), lengths, reset)
        return output, (h, c)


class LSTMCell(RecurrentCell):
    """torch.nn.LSTMCell's arguments, parameters and results, with the cell options of `LSTM`."""

    _cell = cells.LSTM

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        proj_size: int = 0,
        peephole: bool = False,
        coupled: bool = False,
        layer_norm: bool = False,
        proj_bias: bool = False,
        activations: Sequence[ActivationLike] | None = None,
        clip: float | None = None,
        cell_clip: float | None = None,
        proj_clip: float | None = None,
    ) -> None:
        super().__init__(locals())
