"""Fast, complete recurrent operators for PyTorch."""

from torch_ext import _moved, interop, nn, nnapi  # noqa: F401
from torch_ext._activations import Activation
from torch_ext._convert import convert, revert
from torch_ext._decompositions import decompositions
from torch_ext._switch import disable, enable
from torch_ext.frozen import freeze
from torch_ext.functional.broadcast import broadcast_shape, broadcast_to
from torch_ext.functional.gru import GRUOutput, gru
from torch_ext.functional.lstm import LSTMOutput, LSTMWeights, lstm
from torch_ext.functional.mask import nested_tensor_from_tensor_mask
from torch_ext.functional.svdf import SVDFOutput, svdf
from torch_ext.functional.unmask import to_tensor_mask, unmask

__version__ = "0.2.0"

__all__ = [
    "Activation",
    "GRUOutput",
    "LSTMOutput",
    "LSTMWeights",
    "SVDFOutput",
    "broadcast_shape",
    "broadcast_to",
    "convert",
    "decompositions",
    "disable",
    "enable",
    "freeze",
    "gru",
    "interop",
    "lstm",
    "nested_tensor_from_tensor_mask",
    "nn",
    "nnapi",
    "revert",
    "svdf",
    "to_tensor_mask",
    "unmask",
]
