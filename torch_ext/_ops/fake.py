"""Registers the kernels that stand in for the native ones on fake and meta tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MAY_STAY_ON_THE_HOST = ("lengths", "offsets", "batch_sizes")


def register_fake(op: Any, fake: Callable[..., Any]) -> None:
    """One meta argument sends a call here, whose results would pass for real ones if unchecked."""
    names = [argument.name for argument in op._schema.arguments]
    data = "input" if "input" in names else names[0]

    def checked(*args: Any) -> Any:
        device = args[names.index(data)].device
        for name, value in zip(names, args, strict=False):  # trailing defaults are left off
            for tensor in value if isinstance(value, (list, tuple)) else [value]:
                if not isinstance(tensor, Tensor) or tensor.device == device:
                    continue
                if tensor.device.type != "cpu" or name not in _MAY_STAY_ON_THE_HOST:
                    raise RuntimeError(
                        f"{name} must be on {device}, like the {data}, got {tensor.device}"
                    )
        return fake(*args)

    torch.library.register_fake(op, checked)
