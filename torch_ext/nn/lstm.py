from collections.abc import Sequence
from typing import Any

import torch

from torch_ext import _ops, cells
from torch_ext._activations import ActivationLike
from torch_ext._batch import Lengths
from torch_ext._checks import checked_flag, checked_probability, checked_size
from torch_ext.cells.layer_norm import checked_form
from torch_ext.functional.lstm import State
from torch_ext.nn._declared import SIZES
from torch_ext.nn._stack import STACK_SETTINGS, RecurrentStack
from torch_ext.nn._step import RecurrentCell

_GATES: dict[str, Any] = dict.fromkeys(("peephole", "coupled", "layer_norm", "proj_bias"), False)
_GATES |= dict.fromkeys(("activations", "clip", "cell_clip", "proj_clip"))
_TRAINING = {"zoneout": 0.0, "layer_norm_eps": None}


def _set_checked(
    layer: Any,
    proj_size: int,
    proj_bias: bool,
    peephole: bool,
    coupled: bool,
    layer_norm: bool | str,
) -> None:
    """The settings that decide which parameters a layer or a cell has."""
    layer.proj_size = checked_size(proj_size, "proj_size", 0)
    layer.proj_bias = checked_flag(proj_bias, "proj_bias")
    layer.peephole = checked_flag(peephole, "peephole")
    layer.coupled = checked_flag(coupled, "coupled")
    layer.layer_norm = checked_form(layer_norm, [True, "ba"])


class LSTM(RecurrentStack):
    """torch.nn.LSTM's arguments, parameters and results, with the options of `torch_ext.lstm`.

    Args:
        proj_size: as in torch.nn, but it may also reach or exceed `hidden_size`.
        reverse: run the single direction from the end of each sequence.
        peephole: let the gates see the cell state, through `weight_peephole_l{k}`.
        coupled: use one minus the forget gate as the input gate, which then has no weights.
        layer_norm: True normalises each gate's sum, with the gain `weight_ln_l{k}`. "ba" normalises
            the input's product, the recurrent one and the cell's output, with `weight_ln_ih_l{k}`,
            `weight_ln_hh_l{k}`, `weight_ln_c_l{k}` and `bias_ln_c_l{k}`.
        proj_bias: add `bias_hr_l{k}` to the projection.
        activations: for the gates, the candidate and the cell's output; one set, or one per
            direction.
        clip, cell_clip, proj_clip: bound the gates' arguments, the cell state and the projection.
        recurrent_dropout: in training, drops units of h from the recurrent product, with one mask
            for each sequence, layer and direction.
        zoneout: the probability that a unit keeps its old value at a step. In eval mode, the
            share of the old value. A pair gives h's and c's.
        layer_norm_eps: is added to the variance; by default 1e-8 for True, and 1e-5 for "ba".
    """

    coupled: bool
    mode = "LSTM"
    _cell, _op = cells.LSTM, _ops.BY_NAME["lstm"]
    _SETTINGS = {**STACK_SETTINGS, "proj_size": 0, "reverse": False, **_GATES}
    _SETTINGS |= {"recurrent_dropout": 0.0, **_TRAINING}

    get_expected_cell_size = torch.nn.LSTM.get_expected_cell_size
    check_forward_args = torch.nn.LSTM.check_forward_args
    permute_hidden = torch.nn.LSTM.permute_hidden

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
        layer_norm: bool | str = False,
        proj_bias: bool = False,
        activations: Sequence[ActivationLike] | None = None,
        clip: float | None = None,
        cell_clip: float | None = None,
        proj_clip: float | None = None,
        recurrent_dropout: float = 0.0,
        zoneout: float | Sequence[float] = 0.0,
        layer_norm_eps: float | None = None,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, reverse
        )
        self.recurrent_dropout = checked_probability(recurrent_dropout, "recurrent_dropout")
        _set_checked(self, proj_size, proj_bias, peephole, coupled, layer_norm)
        self.activations, self.zoneout = activations, zoneout
        self.clip, self.cell_clip, self.proj_clip = clip, cell_clip, proj_clip
        self.layer_norm_eps = layer_norm_eps
        self._create_parameters(device, dtype)

    def forward(
        self,
        input: Any,
        hx: State | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Any = None,
        reset_state: State | None = None,
        return_cells: bool = False,
    ) -> Any:
        """Takes a dense, jagged or packed input; returns the output in that form and (h_n, c_n).

        Args:
            lengths: of a dense batch's sequences. Later steps are never read and give zeros.
            reset: bool or 0/1, like the input without its features. True cuts before that step.
            reset_state: shaped like hx; where the state goes at a cut. Zeros by default.
            return_cells: adds a third result, the last layer's c at every step, in the output's
                form.
        """
        if return_cells is not False and checked_flag(return_cells, "return_cells"):
            last = {"return_cells": True}
            output, h, c, every = self._run(input, hx, lengths, reset, reset_state, last)
            return output, (h, c), every
        output, h, c = self._run(input, hx, lengths, reset, reset_state)
        return output, (h, c)


class LSTMCell(RecurrentCell):
    """torch.nn.LSTMCell's arguments, parameters and results, with the cell options of `LSTM`."""

    _cell, _op = cells.LSTM, _ops.BY_NAME["lstm"]
    _SETTINGS = {**SIZES, "bias": True, "proj_size": 0, **_GATES, **_TRAINING}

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
        layer_norm: bool | str = False,
        proj_bias: bool = False,
        activations: Sequence[ActivationLike] | None = None,
        clip: float | None = None,
        cell_clip: float | None = None,
        proj_clip: float | None = None,
        zoneout: float | Sequence[float] = 0.0,
        layer_norm_eps: float | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        _set_checked(self, proj_size, proj_bias, peephole, coupled, layer_norm)
        self.activations, self.zoneout = activations, zoneout
        self.clip, self.cell_clip, self.proj_clip = clip, cell_clip, proj_clip
        self.layer_norm_eps = layer_norm_eps
        self._create_parameters(device, dtype)
