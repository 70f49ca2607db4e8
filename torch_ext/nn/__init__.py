"""Modules. GRU and LSTM are drop-in replacements for torch.nn's."""

from torch_ext.nn.gru import GRU
from torch_ext.nn.lstm import LSTM
from torch_ext.nn.svdf import SVDF

__all__ = ["GRU", "LSTM", "SVDF"]
