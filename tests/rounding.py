"""The reference with the operands of its matrix products rounded, as narrow kernels round them.

A kernel cannot match it bit for bit: once one value rounds the other way, the two runs part. What
it shows is how far such rounding takes the results from the exact ones.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default}
# Two runs' largest errors are draws from one distribution, whose tail this covers.
MARGIN = 3


def rounded(matrix, dtype, depth_dim):
    if dtype != torch.int8:
        return matrix.to(dtype).to(matrix.dtype)
    if matrix.numel() == 0:
        return matrix
    step = matrix.abs().amax(depth_dim, keepdim=True) / 127
    return (matrix / step).nan_to_num(0).round() * step


class rounded_operands(TorchDispatchMode):
    """It reaches the backward pass too, if that runs inside it."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in PRODUCTS:
            *others, left, right = args
            args = (*others, rounded(left, self.dtype, -1), rounded(right, self.dtype, -2))
        return op(*args, **(kwargs or {}))


def allowance(exact, with_rounding):
    """What rounded operands may add to a result's largest error."""
    return MARGIN * (with_rounding - exact).abs().max().item() if exact.numel() else 0.0
