"""NNAPI's operand type rules, with errors that name an operand by index and name."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

ACTIVATIONS = {0: "identity", 1: "relu", 2: "relu1", 3: "relu6", 4: "tanh", 6: "sigmoid"}


class Operands:
    """Operand 0 is the input, whose dtype and device the other tensors must share."""

    def __init__(self, values: Sequence[Any], names: Sequence[str], input_rank: int) -> None:
        if not isinstance(values, (list, tuple)):
            raise TypeError(f"operands must be a list, got {type(values).__name__}")
        if len(values) != len(names):
            raise ValueError(f"operands must have {len(names)} entries, got {len(values)}")
        self.values, self.names = values, names
        if isinstance(values[0], Tensor) and values[0].dtype not in (torch.float32, torch.float16):
            self.refuse(0, f"must be float32 or float16, got {values[0].dtype}")
        self.input = self.tensor(0, *[None] * input_rank)

    def label(self, index: int) -> str:
        return f"operand {index} ({self.names[index]})"

    def refuse(self, index: int, problem: str) -> NoReturn:
        raise ValueError(f"{self.label(index)} {problem}")

    def given(self, index: int) -> bool:
        return self.values[index] is not None

    def tensor(self, index: int, *shape: int | None) -> Tensor:
        """A required tensor; None stands for any size."""
        value, input = self.values[index], self.values[0]
        if not isinstance(value, Tensor) or value.is_nested:
            self.refuse(index, f"must be a dense tensor, got {_describe(value)}")
        if value.dtype != input.dtype or value.device != input.device:
            self.refuse(
                index,
                f"must be {input.dtype} on {input.device}, like the input, "
                f"got {value.dtype} on {value.device}",
            )
        if value.dim() != len(shape) or any(
            want is not None and want != got for want, got in zip(shape, value.shape, strict=True)
        ):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            self.refuse(index, f"must have shape [{expected}], got {list(value.shape)}")
        return value

    def optional(self, index: int, *shape: int | None) -> Tensor | None:
        return self.tensor(index, *shape) if self.given(index) else None

    def integer(self, index: int) -> int:
        return int(self._scalar(index, torch.int32, (int,)))

    def flag(self, index: int) -> bool:
        return bool(self._scalar(index, torch.bool, (bool,)))

    def limit(self, index: int) -> float:
        value = float(self._scalar(index, self.input.dtype, (float, int)))
        if not value >= 0:
            self.refuse(index, f"must be zero or positive, got {value}")
        return value

    def activation(self, index: int) -> str:
        code = self.integer(index)
        if code not in ACTIVATIONS:
            self.refuse(index, f"must be one of the codes {list(ACTIVATIONS)}, got {code}")
        return ACTIVATIONS[code]

    def _scalar(self, index: int, dtype: torch.dtype, python_types: tuple[type, ...]) -> Any:
        value = self.values[index]
        if type(value) in python_types:
            return value
        if isinstance(value, np.generic):
            value = torch.as_tensor(value)
        if isinstance(value, Tensor) and value.dtype == dtype and value.numel() == 1:
            return value.item()
        self.refuse(
            index,
            f"must be a Python {python_types[0].__name__} or a {dtype} scalar, "
            f"got {_describe(value)}",
        )


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return "None" if value is None else type(value).__name__
    return "a nested tensor" if value.is_nested else f"{value.dtype} of shape {list(value.shape)}"
