"""The native ops, with the rules that PyTorch needs for them."""

from torch_ext import reference
from torch_ext._ops import shapes
from torch_ext._ops.sequence import SequenceOp
from torch_ext.reference.sequences import BACKWARD, BIDIRECTIONAL, FORWARD

gru = SequenceOp("gru", shapes.gru, reference.gru, state_batch_dim=1)
lstm = SequenceOp("lstm", shapes.lstm, reference.lstm, state_batch_dim=1)
svdf = SequenceOp("svdf", shapes.svdf, reference.svdf, state_batch_dim=0)

__all__ = ["BACKWARD", "BIDIRECTIONAL", "FORWARD", "SequenceOp", "gru", "lstm", "svdf"]
