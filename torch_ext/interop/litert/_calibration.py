"""Runs the calibration through a file that `to_tflite` has built, in floats or in integers."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torch_ext.interop.litert import _binding
from torch_ext.interop.litert._conventions import UNIDIRECTIONAL
from torch_ext.interop.litert._file import File, Operator, Slot
from torch_ext.interop.litert._import import RECURRENT, read_layer

Ranges = dict[Slot, tuple[float, float]]  # Each includes zero.
_BATCH, _BATCH_STEPS, _SVDF_STEPS = 64, 2**16, 16  # the most that run at once


class Batch(NamedTuple):
    values: Tensor  # [T, B, I], padded
    lengths: Tensor


def batches(calibration: Any, features: int, batch_first: bool) -> list[Batch]:
    """Of sequences of like length."""
    groups: list[list[Tensor]] = []
    for x in sorted(_sequences(calibration, features, batch_first), key=len, reverse=True):
        longest = len(groups[-1][0]) if groups else math.inf
        if 2 * len(x) < longest or len(groups[-1]) >= min(_BATCH, _BATCH_STEPS // longest):
            groups.append([])
        groups[-1].append(x)
    return [Batch(pad_sequence(group), torch.tensor(list(map(len, group)))) for group in groups]


def _sequences(calibration: Any, features: int, batch_first: bool) -> Iterator[Tensor]:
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
    return x.detach().to("cpu", torch.float32, copy=True)  # An iterator may reuse its tensor.


def measure(file: File, batches: Iterable[Batch]) -> Ranges:
    ranges: Ranges = {}
    for values in run(file, batches):
        for slot, value in values.items():
            if not value.isfinite().all():
                raise ValueError(
                    f"{slot.name!r} must stay finite on the calibration, got NaN or infinity"
                )
            low, high = ranges.get(slot, (0.0, 0.0))
            ranges[slot] = (min(low, value.min().item()), max(high, value.max().item()))
    return ranges


def run(file: File, batches: Iterable[Batch]) -> Iterator[dict[Slot, Tensor]]:
    """Each batch's tensors. Whatever its shape in the file, each is [steps, features]."""
    (graph,) = file.graphs
    functions = [_function(op) for op in graph.operators]
    constants = {slot: slot.read(slot.name) for slot in graph.tensors if slot.is_constant}
    for slot, value in constants.items():
        if not value.isfinite().all():
            raise ValueError(f"{slot.name!r} must be finite for int8, got NaN or infinity")
    (input,) = graph.inputs
    for x, lengths in batches:
        values = {input: input.grid.round(x) if input.grid else x}
        for op, function in zip(graph.operators, functions, strict=True):
            inputs = (values.get(slot, constants.get(slot)) for slot in op.inputs if slot)
            values |= function(lengths, *inputs)
        is_step = torch.arange(len(x))[:, None] < lengths
        yield {slot: value[is_step] for slot, value in values.items()}


def _function(op: Operator) -> Callable[..., dict[Slot, Tensor]]:
    """From the operator's inputs to its output, and in floats to a state with its own range."""
    layer: Any = read_layer(op) if op.kind in RECURRENT else None
    bound: Any = _binding.kernel(op) if layer is None else _binding.cell(op)

    def svdf(_: Tensor, x: Tensor, weights_feature: Tensor, *__: Any) -> dict[Slot, Tensor]:
        if not op.output.is_quantised:
            return {op.output: layer(x)[0], op.input(4): x @ weights_feature.T}
        outputs, state = [], None
        for frames in x.split(_SVDF_STEPS):
            output, state = bound.run(layer, frames, state)
            outputs.append(output)
        return {op.output: torch.cat(outputs)}

    def lstm(_: Tensor, x: Tensor, *__: Any) -> dict[Slot, Tensor]:
        if op.output.is_quantised:
            return {op.output: bound.run(layer, x, None, None)[0]}
        layer.batch_first = False
        output, _, cells = layer(x, return_cells=True)
        return {op.output: output, op.input(UNIDIRECTIONAL[0].states[1]): cells}

    def ordinary(lengths: Tensor, x: Tensor, *others: Tensor) -> dict[Slot, Tensor]:
        if op.kind == "RESHAPE":
            return {op.output: x}
        if op.kind == "REVERSE_V2":
            steps = (lengths - 1 - torch.arange(len(x))[:, None]).clamp(min=0)
            return {op.output: x[steps, torch.arange(len(lengths))]}
        (y,) = bound(*_lifted(op, x, *others))
        return {op.output: y.reshape(*x.shape[:2], -1)}

    return ordinary if layer is None else svdf if op.kind == "SVDF" else lstm


def _lifted(op: Operator, *inputs: Tensor) -> list[Tensor]:
    """With as many dims as in the file, and the steps of all sequences in one."""
    lifted = []
    for slot, x in zip(filter(None, op.inputs), inputs, strict=True):
        rows = (*[1] * (len(slot.shape) - 2), -1, x.shape[-1])
        lifted.append(x if slot.is_constant else x.reshape(rows))
    return lifted
