"""Checks a stack of layers, and writes it to a TFLite file."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch.nn import Linear, Module, ModuleDict, Sequential
from torch.nn.utils.parametrize import type_before_parametrizations

from torch_ext._checks import checked_size
from torch_ext.interop._layers import located
from torch_ext.interop.litert import _operators as operators
from torch_ext.interop.litert._graph import Graph
from torch_ext.nn import LSTM, SVDF

# By exact type, since a subclass may compute something else.
_WRITERS: dict[type, Callable[..., int]] = {
    SVDF: operators.svdf,
    LSTM: operators.lstm,
    Linear: operators.linear,
}


def write_stack(layers: Any, path: Path, batch_size: int, steps: int) -> None:
    stack = list(_flatten(layers, ""))
    leading = _leading_dims([layer for _, layer in stack], checked_size(batch_size, "batch_size"))
    graph = Graph(checked_size(steps, "steps"))
    if steps != 1 and len(leading) == 1:
        raise ValueError(f"steps must be 1, as a stack with an SVDF takes one frame; got {steps}")
    x = input = graph.tensor("input", [*leading, _input_size(stack[0][1])])
    for name, layer in stack:
        with located(f"layer {name!r}"):
            features = graph.shape(x)[-1]
            if _input_size(layer) != features:
                raise ValueError(
                    f"it takes {_input_size(layer)} features, but the layer before gives {features}"
                )
            x = _WRITERS[type_before_parametrizations(layer)](graph, name, layer, x)
    _replace(path, graph.serialise(input, x))


def _flatten(item: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(item, Module) and type_before_parametrizations(item) in _WRITERS:
        yield name or "0", item
    elif isinstance(item, Iterable) and not isinstance(item, str):
        container = item._modules if isinstance(item, (Sequential, ModuleDict)) else item
        for key, child in (
            container.items() if isinstance(container, Mapping) else enumerate(container)
        ):
            yield from _flatten(child, f"{name}.{key}" if name else str(key))
    else:
        raise TypeError(
            "layers must be torch_ext.nn.SVDF, torch_ext.nn.LSTM or torch.nn.Linear modules; got "
            f"{type(item).__module__}.{type(item).__name__}{name and f' as layer {name!r}'}"
        )


def _input_size(layer: Any) -> int:
    return layer.in_features if isinstance(layer, Linear) else layer.input_size


def _leading_dims(layers: list[Any], batch_size: int) -> list[int]:
    """The input's dims before its features, with -1 for the steps."""
    layouts = {layer.batch_first for layer in layers if not isinstance(layer, Linear)}
    if not layouts:
        raise ValueError("layers has no recurrent layer: it needs an SVDF or an LSTM")
    if any(isinstance(layer, SVDF) for layer in layers):
        return [batch_size]  # TFLite's SVDF has no sequence form.
    if len(layouts) > 1:
        raise ValueError("the LSTMs in layers must agree on batch_first, got both True and False")
    return [batch_size, -1] if layouts.pop() else [-1, batch_size]


def _replace(path: Path, data: bytes) -> None:
    """Leaves an existing file intact unless the new one is complete."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"path must lie in an existing folder, got {path}")
    with TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        draft.replace(path)
