"""Branches and loops. They are ours so that recurrent nodes and weights may lie inside."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Subgraph = Callable[..., list[Any]]


def _if(_: Any, otherwise: Subgraph, then: Subgraph, condition: Tensor) -> tuple[Any, ...]:
    """Subgraphs come in the order of their names."""
    return tuple(then() if condition else otherwise())


def _loop(a: Mapping[str, Any], body: Subgraph, *inputs: Any) -> tuple[Any, ...]:
    limit, given, *carried = inputs if len(inputs) > 1 else (*inputs, None)
    if (either := given if limit is None else limit) is None:
        raise RuntimeError("a loop needs a trip count or a condition, got neither")
    device = either.device
    going = torch.tensor(True, device=device) if given is None else given
    collected = []
    for index in itertools.count() if limit is None else range(int(limit)):
        if not going:  # ONNX Runtime heeds the body's condition even if the node has none.
            break
        going, *results = body(torch.tensor(index, device=device), going, *carried)
        carried, rest = results[: len(carried)], results[len(carried) :]
        collected.append(rest)
    return (*carried, *_stacked(collected, a["outputs"] - len(carried), device))


def _scan(a: Mapping[str, Any], body: Subgraph, *inputs: Tensor) -> tuple[Any, ...]:
    count = len(inputs) - a["num_scan_inputs"]
    carried, collected = list(inputs[:count]), []

    def settings(side: str) -> Any:
        names = (f"scan_{side}_axes", f"scan_{side}_directions")
        return zip(*(a.get(name, itertools.repeat(0)) for name in names), strict=False)

    sequences = [
        x.unbind(axis)[:: -1 if backward else 1]
        for x, (axis, backward) in zip(inputs[count:], settings("input"), strict=False)
    ]
    for elements in zip(*sequences, strict=True):
        results = body(*carried, *elements)
        carried = results[:count]
        collected.append(results[count:])
    stacks = _stacked(collected, a["outputs"] - count, inputs[-1].device)
    outputs = [
        (y.flip(0) if backward else y).movedim(0, axis)
        for y, (axis, backward) in zip(stacks, settings("output"), strict=False)
    ]
    return (*carried, *outputs)


def _stacked(steps: Sequence[Sequence[Tensor]], count: int, device: torch.device) -> list[Tensor]:
    if not steps:
        return [torch.empty(0, device=device)] * count
    return [torch.stack(each) for each in zip(*steps, strict=True)]


KERNELS: dict[str, Callable[..., Any]] = {"If": _if, "Loop": _loop, "Scan": _scan}
