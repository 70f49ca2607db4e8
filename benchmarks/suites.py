"""The CPU benchmarks. Each yields its races; the first job of a race is ours."""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

import torch_ext
from benchmarks import decoder, inference, recipes, switch
from benchmarks.loops import python_loop
from benchmarks.timing import Race
from benchmarks.workloads import CELLS, VARIANTS, Shape, Shapes, layers, our_layer, packed, training


def dense_training(shapes: Shapes) -> Iterator[Race]:
    for cell in CELLS:
        for name, shape in shapes.items():
            if shape.steps > 1:
                input = shape.input()
                jobs = {key: training(layer, input) for key, layer in layers(cell, shape).items()}
                yield Race(f"{cell} training", name, jobs, 3 * shape.flops(cell))


def ragged_training(shapes: Shapes) -> Iterator[Race]:
    for cell in CELLS:
        for name, shape in shapes.items():
            if shape.batch > 1:
                input = packed(shape.input(), shape)
                jobs = {key: training(layer, input) for key, layer in layers(cell, shape).items()}
                live = len(input.data) / (shape.steps * shape.batch)
                yield Race(f"{cell} ragged training", name, jobs, 3 * live * shape.flops(cell))


def variants(shapes: Shapes) -> Iterator[Race]:
    for cell, options in VARIANTS.items():
        for name in ("tagger", "speech"):
            if shape := shapes.get(name):
                input, layer = shape.input(), our_layer(cell, shape, **options)
                ours, flops = {"torch_ext": training(layer, input)}, 3 * shape.flops(cell)
                plain = {"plain cell": training(our_layer(cell, shape), input)}
                yield Race(f"{cell} variant, plain cell", name, ours | plain, flops, None)
                loop = training(layer, input, lambda x, layer=layer: python_loop(layer, x))
                yield Race(f"{cell} variant, loop", name, ours | {"loop": loop}, flops, 1e-3)


def bfloat16_training(shapes: Shapes) -> Iterator[Race]:
    """Against our own float32."""
    for cell in CELLS:
        for name, shape in shapes.items():
            if shape.hidden >= 256 and shape.steps > 1:
                input, layer = shape.input(), our_layer(cell, shape)
                jobs = {
                    "module": training(copy.deepcopy(layer).bfloat16(), input.bfloat16()),
                    "autocast": training(layer, input, torch.autocast("cpu")(layer.forward)),
                    "float32": training(layer, input),
                }
                groups = {
                    f"{cell} bfloat16 training": ["module", "float32"],
                    f"{cell} autocast training": ["autocast", "float32"],
                }
                yield Race(groups, name, jobs, 3 * shape.flops(cell), rounded=list(jobs)[:2])


def _convolved(layer: torch_ext.nn.SVDF, input: Tensor) -> tuple[Tensor]:
    features = functional.linear(input, layer.weights_feature).transpose(1, 2)
    taps = layer.weights_time.view(layer.units, layer.rank, layer.memory_size)
    padded = functional.pad(features, (layer.memory_size - 1, 0))
    return (functional.conv1d(padded, taps, layer.bias, groups=layer.units).relu().transpose(1, 2),)


def svdf(_: Shapes) -> Iterator[Race]:
    # T, B, I, units, memory, rank
    sizes = [(100, 1, 40, 128, 8, 1), (100, 32, 40, 96, 8, 1), (200, 16, 128, 128, 32, 2)]
    for steps, batch, features, *arguments in sizes:
        name = ", ".join(map(str, (steps, batch, features, *arguments)))
        layer = torch_ext.nn.SVDF(features, *arguments, batch_first=True)
        input = torch.randn(batch, steps, features)
        runs = {"torch_ext": layer, "conv1d": lambda x, layer=layer: _convolved(layer, x)}
        jobs = {key: lambda run=run, x=input: run(x)[0] for key, run in runs.items()}
        yield Race("SVDF inference", name, jobs, trains=False)
        jobs = {key: training(layer, input, run) for key, run in runs.items()}
        yield Race("SVDF training", name, jobs, tolerance=1e-3)


def _indexed(tensor: Tensor, mask: Tensor) -> Tensor:
    offsets = functional.pad(mask.sum(1).cumsum(0), (1, 0))
    return torch.nested.nested_tensor_from_jagged(tensor[mask], offsets)


def masking(_: Shapes) -> Iterator[Race]:
    runs = {"torch_ext": torch_ext.nested_tensor_from_tensor_mask, "x[mask]": _indexed}
    for batch, steps, features in [(32, 128, 64), (64, 1000, 16), (32, 320, 256)]:
        tensor = torch.randn(batch, steps, features)
        mask = torch.arange(steps) < Shape(steps, batch, 0, 0).ragged_lengths()[:, None]
        jobs = {key: lambda f=run, a=(tensor, mask): f(*a)._values for key, run in runs.items()}
        yield Race("Mask to jagged", f"{batch}, {steps}, {features}", jobs, trains=False)


def broadcasting(_: Shapes) -> Iterator[Race]:
    runs = {
        "torch_ext": torch_ext.broadcast_to,
        "expand": lambda input, shape: input.expand(shape).contiguous(),
    }
    for small, large in [
        ((1, 512), (512, 512)),
        ((512, 1), (512, 512)),
        ((64, 1, 128), (64, 128, 128)),
        ((1, 256, 1), (64, 256, 256)),
    ]:
        input, grad = torch.randn(small, requires_grad=True), torch.randn(large)
        name = f"{list(small)} to {list(large)}"
        jobs = {key: lambda f=run, a=(input, large): f(*a) for key, run in runs.items()}
        yield Race("Broadcast", name, jobs, trains=False)
        jobs = {
            key: lambda f=job, a=(input, grad): torch.autograd.grad(f(), *a)
            for key, job in jobs.items()
        }
        yield Race("Broadcast and backward", name, jobs)


def scaling(shapes: Shapes) -> Iterator[Race]:
    """Ours against itself: on ten times the steps, and with gradients that vanish."""
    shape = Shape(200, 16, 64, 128)
    for cell in CELLS:
        layer, input = our_layer(cell, shape), shape._replace(steps=2000).input()
        jobs = {"torch_ext": training(layer, input[:200]), "T = 2000": training(layer, input)}
        yield Race("Ten times T", cell, jobs, tolerance=None)
        last = training(layer, input, lambda x, layer=layer: (layer(x)[0][-1],))
        jobs = {"torch_ext": last, "loss on every step": training(layer, input)}
        yield Race("Loss on the last step", cell, jobs, tolerance=None)


SUITES: dict[str, Callable[[Shapes], Iterator[Race]]] = {
    "inference": inference.sequences,
    "stream": inference.streams,
    "training": dense_training,
    "ragged": ragged_training,
    "variants": variants,
    "recipes": recipes.races,
    "decoder": decoder.races,
    "enable": switch.layers,
    "enable-cells": switch.cells,
    "svdf": svdf,
    "masking": masking,
    "broadcast": broadcasting,
    "scaling": scaling,
    "bfloat16": inference.bfloat16_modules,
    "bfloat16-training": bfloat16_training,
}
