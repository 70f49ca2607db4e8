"""What the readers and writers of both formats do with modules."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._checks import has_shape
from torch_ext._compat import hooks_besides_weights
from torch_ext.interop._stored_inputs import _supply
from torch_ext.nn._stack import SUFFIXES

Layer = TypeVar("Layer", bound=Module)


@contextmanager
def located(place: str) -> Iterator[None]:
    """Says in which file or layer a ValueError arose."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


@contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """In training mode, a parametrization may drop weights or update itself."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def refuse_hooks(module: Module, label: str) -> None:
    """One may set weights or change results. What `from_onnx` stored is each writer's concern."""
    if hooks := [each for each in hooks_besides_weights(module) if each is not _supply]:
        raise ValueError(
            f"{label} runs the forward hook {getattr(hooks[0], '__name__', hooks[0])!r}, which the "
            "file cannot hold. Remove it for the export"
        )


def unused_name(name: str, taken: Mapping[str, object]) -> str:
    """Neither format demands that names differ."""
    if name not in taken:
        return name
    # Counting up to the first free number would take quadratic time for many equal names.
    used, free = 1, 2
    while f"{name}_{free}" in taken:
        used, free = free, 2 * free
    while free - used > 1:
        middle = (used + free) // 2
        used, free = (middle, free) if f"{name}_{middle}" in taken else (used, middle)
    return f"{name}_{free}"


def check_shape(tensor: Tensor, name: str, shape: Sequence[int | str]) -> None:
    if not has_shape(tensor, shape):
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{expected}], got {list(tensor.shape)}")


def with_weights(layer: Layer, weights: Mapping[str, Tensor]) -> Layer:
    """Fills a layer made on the meta device, where it drew no random numbers."""
    layer.load_state_dict({name: w.clone() for name, w in weights.items()}, assign=True)
    return layer


def first_layer_weights(directions: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Each direction's weights by stem, such as weight_ih, under their parameter names."""
    return {
        f"{stem}_l0{suffix}": weight
        for suffix, weights in zip(SUFFIXES, directions, strict=False)
        for stem, weight in weights.items()
    }
