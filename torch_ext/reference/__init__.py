"""Each op in plain PyTorch, with the arguments of its namesake in `torch.ops.torch_ext`.

These define what the kernels must compute and supply second derivatives. They are never a fallback.
Each cell of `torch_ext.cells` has a function here under its name, such as `gru`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_ext.cells import CELLS
from torch_ext.reference.movement import broadcast_to, mask_pack, mask_unpack, sum_to
from torch_ext.reference.recurrence import function_of
from torch_ext.reference.svdf import svdf

__all__ = ["broadcast_to", "mask_pack", "mask_unpack", "recurrent", "sum_to", "svdf"]
__all__.extend(CELLS)


def recurrent(*args: Any, **named: Any) -> list[Tensor]:
    """`torch.ops.torch_ext.recurrent` in plain PyTorch."""
    from torch_ext.program import reference  # which is built on this package

    return reference.recurrent(*args, **named)


def __getattr__(name: str) -> Callable[..., list[Tensor]]:
    if name not in CELLS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, function_of(CELLS[name]))
