"""The operators that onnx2pytorch lacks, gets wrong, or runs only with weights of its own.

Each kernel takes the node's attributes, then a callable for each subgraph, then its inputs. Two
more attributes are `opset` and `outputs`, their number.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch_ext.interop.onnx.kernels import (
    _arithmetic,
    _control,
    _layers,
    _movement,
    _pools,
    _quantised,
    _spectra,
)
from torch_ext.interop.onnx.kernels._arithmetic import SCATTER_REDUCTIONS
from torch_ext.interop.onnx.kernels._movement import COORDINATES, ROUNDINGS
from torch_ext.interop.onnx.kernels._quantised import CODE_TYPES

__all__ = ["CODE_TYPES", "COORDINATES", "KERNELS", "ROUNDINGS", "SCATTER_REDUCTIONS", "run"]

KERNELS: dict[str, Callable[..., Any]] = {
    **_arithmetic.KERNELS,
    **_control.KERNELS,
    **_layers.KERNELS,
    **_movement.KERNELS,
    **_pools.KERNELS,
    **_quantised.KERNELS,
    **_spectra.KERNELS,
}


def run(kind: str, attributes: Mapping[str, Any], *arguments: Any) -> Any:
    return KERNELS[kind](attributes, *arguments)
