from collections.abc import Sequence
from typing import Any

import torch

from torch_ext import cells
from torch_ext._activations import ActivationLike
from torch_ext.nn._stack import RecurrentStack
from torch_ext.nn._step import RecurrentCell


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
    _cell = cells.GRU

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
        super().__init__(locals())


class GRUCell(RecurrentCell):
    """torch.nn.GRUCell's arguments, parameters and results, with the cell options of `GRU`."""

    _cell = cells.GRU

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
        super().__init__(locals())
