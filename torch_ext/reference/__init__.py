"""Each op in plain PyTorch, with the arguments of its namesake in `torch.ops.torch_ext`.

These define what the kernels must compute, and supply second derivatives. They are never a fallback.
"""

from torch_ext.reference.gru import gru
from torch_ext.reference.lstm import lstm
from torch_ext.reference.svdf import svdf

__all__ = ["gru", "lstm", "svdf"]
