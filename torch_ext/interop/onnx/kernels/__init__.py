"""The operators that onnx2pytorch lacks, gets wrong, or runs only with weights of its own.

Each kernel takes the node's attributes, then a callable for each subgraph, then its inputs. Two
more attributes are `opset` and `outputs`, their number.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch_ext.interop.onnx.kernels import _control, _layers, _movement, _quantised, _spectra

KERNELS: dict[str, Callable[..., Any]] = {
    **_control.KERNELS,
    **_layers.KERNELS,
    **_movement.KERNELS,
    **_quantised.KERNELS,
    **_spectra.KERNELS,
}
# The attributes of which the kernels take only some values.
_CHOICES: dict[str, dict[str, tuple[Any, ...]]] = {
    "BatchNormalization": {"training_mode": (0,), "spatial": (1,), "outputs": (1,)},
    "DequantizeLinear": {"block_size": (0,)},
    "QuantizeLinear": {"block_size": (0,), "output_dtype": (0, *_quantised.TYPES)},
    "Resize": {
        "mode": ("nearest", "linear"),
        "antialias": (0,),
        "keep_aspect_ratio_policy": ("stretch",),
        "coordinate_transformation_mode": tuple(_movement.COORDINATES),
    },
}


def run(kind: str, attributes: Mapping[str, Any], *arguments: Any) -> Any:
    return KERNELS[kind](attributes, *arguments)


def check(kind: str, attributes: Mapping[str, Any]) -> None:
    if kind == "Scan" and attributes["opset"] < 9:
        raise NotImplementedError("before opset 9")
    for name, choices in _CHOICES.get(kind, {}).items():
        if attributes.get(name, choices[0]) not in choices:
            raise NotImplementedError(f"with {name} = {attributes[name]}")
