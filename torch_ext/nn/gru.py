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
    ) -> None:
        super().__init__(locals())
