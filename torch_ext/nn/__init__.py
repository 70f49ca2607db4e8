"""Modules. Those with a namesake in torch.nn are drop-in replacements for it."""

from torch_ext.nn.gru import GRU, GRUCell
from torch_ext.nn.lstm import LSTM, LSTMCell
from torch_ext.nn.recurrent import Recurrent, StepError
from torch_ext.nn.rnn import RNN, RNNCell
from torch_ext.nn.svdf import SVDF

__all__ = ["GRU", "LSTM", "RNN", "SVDF", "GRUCell", "LSTMCell", "RNNCell", "Recurrent", "StepError"]
