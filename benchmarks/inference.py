"""The races of GRU and LSTM inference: unfrozen, frozen in each dtype, and streaming."""

import copy
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Module

import torch_ext
from benchmarks import machine, runtimes
from benchmarks.timing import Job, Race
from benchmarks.workloads import CELLS, Shape, Shapes, layers


def _output(layer: Module, input: Tensor) -> Job:
    return lambda: layer(input)[0]


def _dynamic_int8(layer: Module) -> Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated
        return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(layer), {type(layer)})[0]


def _race(cell: str, name: str, shape: Shape) -> Race:
    """One race serves four groups, which share the float32 peers."""
    input, (ours, theirs) = shape.input(), layers(cell, shape).values()
    floats = {
        "torch.nn": _output(theirs, input),
        "ONNX Runtime": runtimes.onnx_runtime(theirs, input),
        "OpenVINO": runtimes.open_vino(theirs, input),
    }
    narrow: dict[str, dict[str, Job]] = {"float32": {}, "bfloat16": {}, "int8": {}}
    if machine.multiplies_bfloat16():
        halved = copy.deepcopy(theirs).bfloat16()
        narrow["bfloat16"]["torch.nn bfloat16"] = _output(halved, input.bfloat16())
        narrow["bfloat16"]["OpenVINO bfloat16"] = runtimes.open_vino(theirs, input, "bf16")
    narrow["int8"]["torch.nn int8"] = _output(_dynamic_int8(theirs), input)
    if cell == "LSTM":  # it has no int8 GRU
        narrow["int8"]["ONNX Runtime int8"] = runtimes.onnx_runtime(theirs, input, int8=True)

    jobs = {"torch_ext": _output(ours, input), **floats}
    groups, rounded = {f"{cell} inference": list(jobs)}, []
    for dtype, peers in narrow.items():
        own = f"frozen {dtype}"
        jobs |= {own: _output(torch_ext.freeze(ours, getattr(torch, dtype)), input), **peers}
        groups[f"{cell} {own}"] = [own, *floats, *peers]
        rounded += [] if dtype == "float32" else [own, *peers]
    return Race(groups, name, jobs, shape.flops(cell), trains=False, rounded=rounded)


def sequences(shapes: Shapes) -> Iterator[Race]:
    for cell in CELLS:
        for name, shape in shapes.items():
            yield _race(cell, name, shape)


def streams(_: Shapes) -> Iterator[Race]:
    for cell in CELLS:
        for features, hidden in [(40, 48), (40, 96), (64, 128), (80, 200)]:
            frame = torch.randn(1, features)
            ours, theirs = layers(cell, Shape(1, 1, features, hidden)).values()
            stream = torch_ext.freeze(ours).stream()
            jobs = {
                "torch_ext": lambda stream=stream, frame=frame: stream(frame),
                "ONNX Runtime": runtimes.onnx_runtime_stream(theirs, frame),
            }
            yield Race(f"{cell} stream", f"I {features}, H {hidden}", jobs, trains=False)


def bfloat16_modules(shapes: Shapes) -> Iterator[Race]:
    for cell in CELLS:
        for name, shape in shapes.items():
            input = shape.input(dtype=torch.bfloat16)
            both = layers(cell, shape, dtype=torch.bfloat16)
            jobs = {key: _output(layer, input) for key, layer in both.items()}
            yield Race(f"{cell} bfloat16 inference", name, jobs, shape.flops(cell), 0.05, False)
