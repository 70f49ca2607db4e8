from collections.abc import Sequence
from typing import Any

import torch

from torch_ext import _ops, cells
from torch_ext._activations import ActivationLike
from torch_ext._checks import checked_probability
from torch_ext.cells.rnn import NONLINEARITIES
from torch_ext.nn._declared import SIZES
from torch_ext.nn._stack import STACK_SETTINGS, RecurrentStack
from torch_ext.nn._step import RecurrentCell


class RNN(RecurrentStack):
    """torch.nn.RNN's arguments, parameters and results: h' = f(W x + b_ih + R h + b_hh).

    Args:
        reverse: run the single direction from the end of each sequence.
        activations: another f than `nonlinearity` offers, in a list; one, or one per direction.
        clip: bounds the argument of f.
        recurrent_dropout: in training, drops units of h from the recurrent product, with one mask
            for each sequence, layer and direction.
        zoneout: the probability that a unit keeps its old value at a step. In eval mode, the
            share of the old value.
    """

    _cell, _op = cells.RNN, _ops.BY_NAME["rnn"]
    _SETTINGS = {**SIZES, "num_layers": 1, "nonlinearity": "tanh", **STACK_SETTINGS}
    _SETTINGS |= {"reverse": False, "activations": None, "clip": None}
    _SETTINGS |= {"recurrent_dropout": 0.0, "zoneout": 0.0}

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        reverse: bool = False,
        activations: Sequence[ActivationLike] | None = None,
        clip: float | None = None,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, reverse
        )
        self.recurrent_dropout = checked_probability(recurrent_dropout, "recurrent_dropout")
        self.nonlinearity, self.activations = nonlinearity, activations
        self.clip, self.zoneout = clip, zoneout
        self._create_parameters(device, dtype)
        _prefer_nonlinearity(self)

    @property
    def mode(self) -> str:  # type: ignore[override]
        return f"RNN_{self.nonlinearity.upper()}"


class RNNCell(RecurrentCell):
    """torch.nn.RNNCell's arguments, parameters and results, with the cell options of `RNN`."""

    _cell, _op = cells.RNN, _ops.BY_NAME["rnn"]
    _SETTINGS = {**SIZES, "bias": True, "nonlinearity": "tanh"}
    _SETTINGS |= {"activations": None, "clip": None, "zoneout": 0.0}

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activations: Sequence[ActivationLike] | None = None,
        clip: float | None = None,
        zoneout: float = 0.0,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self.nonlinearity, self.activations = nonlinearity, activations
        self.clip, self.zoneout = clip, zoneout
        self._create_parameters(device, dtype)
        _prefer_nonlinearity(self)


def _prefer_nonlinearity(layer: Any) -> None:
    """Where torch.nn has a word for the activation, as for most imported layers, keeps that."""
    names = {getattr(each, "name", each) for each in layer.activations or ()}
    if len(names) == 1 and names.issubset(NONLINEARITIES):
        layer.nonlinearity, layer.activations = names.pop(), None
