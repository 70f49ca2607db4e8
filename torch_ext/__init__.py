"""Fast, complete recurrent operators for PyTorch."""

from torch_ext import nn, nnapi
from torch_ext._activations import Activation
from torch_ext._convert import convert
from torch_ext._gru import GRUOutput, gru
from torch_ext._lstm import LSTMOutput, LSTMWeights, lstm
from torch_ext._svdf import SVDFOutput, svdf

__all__ = [
    "Activation",
    "GRUOutput",
    "LSTMOutput",
    "LSTMWeights",
    "SVDFOutput",
    "convert",
    "gru",
    "lstm",
    "nn",
    "nnapi",
    "svdf",
]
