"""Measures the range of each tensor of a float file that `to_tflite` has built."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from torch_ext.interop.litert import kernels
from torch_ext.interop.litert._conventions import UNIDIRECTIONAL
from torch_ext.interop.litert._file import File, Operator, Slot
from torch_ext.interop.litert._import import RECURRENT, read_layer

Ranges = dict[Slot, tuple[float, float]]  # Each includes zero.


def sequences(calibration: Any, features: int, batch_first: bool) -> Iterator[Tensor]:
    """One [T, I] at a time."""
    if not isinstance(calibration, Iterable) or isinstance(calibration, str):
        raise TypeError(f"calibration must be an iterable of tensors, got {type(calibration)}")
    if isinstance(calibration, (Tensor, numpy.ndarray)) and calibration.ndim <= 3:
        calibration = [calibration]  # Its first dim may be time.
    found = False
    for index, item in enumerate(calibration):
        x = _checked(item, f"calibration[{index}]", features, batch_first)
        for sequence in [x] if x.dim() == 2 else x.unbind(0 if batch_first else 1):
            if len(sequence):
                found = True
                yield sequence
    if not found:
        raise ValueError("calibration must hold at least one step, got none")


def _checked(item: Any, name: str, features: int, batch_first: bool) -> Tensor:
    x = torch.tensor(item) if isinstance(item, numpy.ndarray) else item
    if not isinstance(x, Tensor) or x.is_nested or not x.is_floating_point():
        got = (
            f"{'a nested tensor of ' * x.is_nested}{x.dtype}" if isinstance(x, Tensor) else type(x)
        )
        raise TypeError(f"{name} must be a dense float tensor, got {got}")
    if x.dim() not in (2, 3) or x.shape[-1] != features:
        layout = "B, T" if batch_first else "T, B"
        raise ValueError(
            f"{name} must have shape [{layout}, {features}] or [T, {features}], got {list(x.shape)}"
        )
    if not x.isfinite().all():
        raise ValueError(f"{name} must be finite, got NaN or infinity")
    return x.detach().to("cpu", torch.float32)


def measure(file: File, sequences: Iterable[Tensor]) -> Ranges:
    """Whatever its shape in the file, each tensor is [T, features] here."""
    (graph,) = file.graphs
    functions = [_function(op) for op in graph.operators]
    constants = {slot: slot.read(slot.name) for slot in graph.tensors if slot.is_constant}
    for slot, value in constants.items():
        if not value.isfinite().all():
            raise ValueError(f"{slot.name!r} must be finite for int8, got NaN or infinity")
    ranges: Ranges = {}
    for sequence in sequences:
        values = {graph.inputs[0]: sequence}
        for op, function in zip(graph.operators, functions, strict=True):
            values |= function(
                *(values.get(slot, constants.get(slot)) for slot in op.inputs if slot)
            )
        for slot, value in values.items():
            if not value.isfinite().all():
                raise ValueError(
                    f"{slot.name!r} must stay finite on the calibration, got NaN or infinity"
                )
            low, high = ranges.get(slot, (0.0, 0.0))
            ranges[slot] = (min(low, value.min().item()), max(high, value.max().item()))
    return ranges


def _function(op: Operator) -> Callable[..., dict[Slot, Tensor]]:
    """From the operator's inputs to its output, and to its state where that has its own range."""
    layer: Any = read_layer(op) if op.kind in RECURRENT else None

    def svdf(x: Tensor, weights_feature: Tensor, *_: Any) -> dict[Slot, Tensor]:
        return {op.output: layer(x)[0], op.input(4): x @ weights_feature.T}

    def lstm(x: Tensor, *_: Any) -> dict[Slot, Tensor]:
        output, _, cells = layer(x, return_cells=True)
        return {op.output: output, op.input(UNIDIRECTIONAL[0].states[1]): cells}

    def ordinary(x: Tensor, *others: Tensor) -> dict[Slot, Tensor]:
        if op.kind in ("RESHAPE", "REVERSE_V2"):
            return {op.output: x if op.kind == "RESHAPE" else x.flip(0)}
        y = kernels.run(op.kind, op.entry.builtinOptions, *_lifted(op, x, *others))
        return {op.output: y.reshape(len(x), -1)}

    return ordinary if layer is None else svdf if op.kind == "SVDF" else lstm


def _lifted(op: Operator, *inputs: Tensor) -> list[Tensor]:
    """With as many dims as in the file."""
    return [
        x.reshape((1,) * (len(slot.shape) - x.dim()) + x.shape)
        for slot, x in zip(filter(None, op.inputs), inputs, strict=True)
    ]
