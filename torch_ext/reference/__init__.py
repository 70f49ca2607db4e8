"""Each op in plain PyTorch, with the arguments of its namesake in `torch.ops.torch_ext`.

These define what the kernels must compute and supply second derivatives. They are never a fallback.
"""

from torch_ext.reference.gru import gru
from torch_ext.reference.lstm import lstm
from torch_ext.reference.movement import broadcast_to, mask_pack, mask_unpack, sum_to
from torch_ext.reference.svdf import svdf

__all__ = ["broadcast_to", "gru", "lstm", "mask_pack", "mask_unpack", "sum_to", "svdf"]
