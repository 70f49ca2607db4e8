"""The native ops, with the rules that PyTorch needs for them."""

from torch_ext import reference
from torch_ext._ops.sequence import SequenceOp
from torch_ext.cells import OPERATORS

BY_NAME = {name: SequenceOp(each, getattr(reference, name)) for name, each in OPERATORS.items()}
gru, lstm, svdf = BY_NAME["gru"], BY_NAME["lstm"], BY_NAME["svdf"]
