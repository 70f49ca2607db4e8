"""Checks a stack of layers, and writes it to a TFLite file."""

from pathlib import Path
from typing import Any

import torch

from torch_ext._checks import checked_size, is_number
from torch_ext.interop._files import replace
from torch_ext.interop._layers import located
from torch_ext.interop.litert import _calibration, _fidelity, _int8, _operators
from torch_ext.interop.litert._file import File
from torch_ext.interop.litert._folding import fold
from torch_ext.interop.litert._graph import Graph
from torch_ext.interop.litert._stages import Stage, read_stages, sizes
from torch_ext.nn import LSTM, SVDF


def write_stack(
    layers: Any,
    path: Path,
    batch_size: int,
    steps: int,
    quantize: str | None,
    calibration: Any,
    target: str,
    tolerance: float,
) -> None:
    _check_choices(quantize, calibration, target, tolerance)
    stages = read_stages(layers)
    recurrent = [stage.layer for stage in stages if stage.type in (SVDF, LSTM)]
    leading = _leading_dims(recurrent, checked_size(batch_size, "batch_size"))
    graph = Graph(checked_size(steps, "steps"), target == "micro", quantize == "int8")
    if steps != 1 and len(leading) == 1:
        raise ValueError(f"steps must be 1, as a stack with an SVDF takes one frame; got {steps}")
    features = _input_size(stages)
    x = input = graph.tensor("input", [*leading, features])
    for stage in fold(stages):
        with located(f"layer {stage.name!r}"):
            x = _operators.write(graph, stage, x)
    data = graph.serialise(input, x)
    if quantize:
        batches = _calibration.batches(calibration, features, recurrent[0].batch_first)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            data = _in_int8(data, batches, tolerance)
    replace(path, data, "path")


def _in_int8(data: bytes, batches: list[_calibration.Batch], tolerance: float) -> bytes:
    file = File(data)
    ranges = _calibration.measure(file, batches)
    rounded = _int8.quantise(data, file, ranges)
    _fidelity.check(file, File(rounded), batches, ranges, tolerance)
    return rounded


def _check_choices(quantize: str | None, calibration: Any, target: str, tolerance: float) -> None:
    if not (is_number(tolerance) and tolerance > 0):
        raise ValueError(f"tolerance must be a number above 0, got {tolerance!r}")
    if quantize not in (None, "int8"):
        raise ValueError(f"quantize must be None or 'int8', got {quantize!r}")
    if target not in ("litert", "micro"):
        raise ValueError(f"target must be 'litert' or 'micro', got {target!r}")
    if quantize and calibration is None:
        raise ValueError("quantize='int8' needs calibration, some typical sequences; got None")
    if calibration is not None and not quantize:
        raise ValueError("calibration needs quantize='int8', got quantize=None")


def _input_size(stages: list[Stage]) -> int:
    """Also checks that the layers fit together."""
    sized = [(stage.name, own) for stage in stages if (own := sizes(stage))]
    for (_, (_, given)), (name, (taken, _)) in zip(sized, sized[1:], strict=False):
        if taken != given:
            raise ValueError(
                f"layer {name!r}: it takes {taken} features, but the layer before gives {given}"
            )
    return sized[0][1][0]


def _leading_dims(recurrent: list[Any], batch_size: int) -> list[int]:
    """The input's dims before its features, with -1 for the steps."""
    layouts = {layer.batch_first for layer in recurrent}
    if not layouts:
        raise ValueError("layers has no recurrent layer: it needs an SVDF or an LSTM")
    if any(isinstance(layer, SVDF) for layer in recurrent):
        return [batch_size]  # TFLite's SVDF has no sequence form.
    if len(layouts) > 1:
        raise ValueError("the LSTMs in layers must agree on batch_first, got both True and False")
    return [batch_size, -1] if layouts.pop() else [-1, batch_size]
