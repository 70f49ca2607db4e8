from collections.abc import Sequence
from typing import Any

import torch

from torch_ext import _ops, cells
from torch_ext._activations import ActivationLike
from torch_ext._checks import checked_flag, checked_probability
from torch_ext.cells.layer_norm import checked_form
from torch_ext.nn._declared import SIZES
from torch_ext.nn._stack import STACK_SETTINGS, RecurrentStack
from torch_ext.nn._step import RecurrentCell

_GATES = {"linear_before_reset": True, "activations": None, "clip": None}
_TRAINING = {"zoneout": 0.0, "layer_norm": False, "layer_norm_eps": None}


class GRU(RecurrentStack):
    """torch.nn.GRU's arguments, parameters and results, with the options of `torch_ext.gru`.

    Args:
        reverse: run the single direction from the end of each sequence.
        linear_before_reset: True is torch's cell; False is the default of ONNX and DirectML.
        activations: for the gates and the candidate; one pair, or one per direction.
        clip: bounds the argument of each activation.
        recurrent_dropout: in training, drops units of h from the recurrent product, with one mask
            for each sequence, layer and direction.
        zoneout: the probability that a unit keeps its old value at a step. In eval mode, the
            share of the old value.
        layer_norm: "ba" normalises the input's and the recurrent product, with the gains
            `weight_ln_ih_l{k}` and `weight_ln_hh_l{k}`.
        layer_norm_eps: is added to the variance; 1e-5 by default.
    """

    mode = "GRU"
    _cell, _op = cells.GRU, _ops.BY_NAME["gru"]
    _SETTINGS = {**STACK_SETTINGS, "reverse": False, **_GATES}
    _SETTINGS |= {"recurrent_dropout": 0.0, **_TRAINING}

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
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        layer_norm: bool | str = False,
        layer_norm_eps: float | None = None,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, reverse
        )
        self.recurrent_dropout = checked_probability(recurrent_dropout, "recurrent_dropout")
        self.linear_before_reset = checked_flag(linear_before_reset, "linear_before_reset")
        self.activations, self.clip, self.zoneout = activations, clip, zoneout
        self.layer_norm, self.layer_norm_eps = checked_form(layer_norm, ["ba"]), layer_norm_eps
        self._create_parameters(device, dtype)


class GRUCell(RecurrentCell):
    """torch.nn.GRUCell's arguments, parameters and results, with the cell options of `GRU`."""

    _cell, _op = cells.GRU, _ops.BY_NAME["gru"]
    _SETTINGS = {**SIZES, "bias": True, **_GATES, **_TRAINING}

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        linear_before_reset: bool = True,
        activations: Sequence[ActivationLike] | None = None,
        clip: float | None = None,
        zoneout: float = 0.0,
        layer_norm: bool | str = False,
        layer_norm_eps: float | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self.linear_before_reset = checked_flag(linear_before_reset, "linear_before_reset")
        self.activations, self.clip, self.zoneout = activations, clip, zoneout
        self.layer_norm, self.layer_norm_eps = checked_form(layer_norm, ["ba"]), layer_norm_eps
        self._create_parameters(device, dtype)
