"""Android NNAPI's calling convention: operands by position, None for an omitted one."""

from torch_ext.nnapi._lstm import bidirectional_sequence_lstm
from torch_ext.nnapi._lstm_validation import validate_bidirectional_sequence_lstm
from torch_ext.nnapi._svdf import svdf

__all__ = ["bidirectional_sequence_lstm", "svdf", "validate_bidirectional_sequence_lstm"]
