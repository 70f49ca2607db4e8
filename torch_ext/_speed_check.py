"""Times a training step of each layer on a device beside the other ways to compute it."""

import copy
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ext import _check_cell, nn
from torch_ext._self_check import PRECISIONS, settings

_SHAPES = [(100, 32, 32), (200, 16, 256), (50, 64, 512)]  # steps, batch, features and units
_REPEATS = 7


class Race(NamedTuple):
    name: str
    ours: torch.nn.Module  # like its peer, it returns a tuple that starts with the output
    peer: torch.nn.Module
    shape: tuple[int, ...]  # of the input


def _races() -> Iterator[Race]:
    for cell in ("GRU", "LSTM"):
        for shape in _SHAPES:
            ours, theirs = (getattr(home, cell)(shape[2], shape[2]) for home in (nn, torch.nn))
            yield Race(f"{cell} {shape}, cuDNN", ours, theirs, shape)
    for shape in _SHAPES:
        fused, looped = (
            make(shape[2], shape[2]) for make in (_check_cell.Fused, _check_cell.Looped)
        )
        yield Race(f"Recurrent {shape}, loop", fused, looped, shape)


def _seconds(layer: torch.nn.Module, x: Tensor) -> float:
    layer, times = copy.deepcopy(layer).to(x), []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        torch.autograd.grad(layer(x)[0].sum(), [x, *layer.parameters()])
        torch.get_device_module(x.device).synchronize(x.device)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def report(device: torch.device) -> None:
    precisions = {name: own for name, own in PRECISIONS.items() if name != "float64"}
    print(f"\n{'Training, their time over ours':36}", *(f"{name:15}" for name in precisions))
    for race in _races():
        cells = []
        for precision in precisions.values():
            x = torch.randn(race.shape, device=device, dtype=precision.dtype, requires_grad=True)
            with settings("auto", precision):
                ours, theirs = _seconds(race.ours, x), _seconds(race.peer, x)
            cells.append(f"{theirs / ours:.1f} ({1e3 * ours:.2f} ms)")
        print(f"{race.name:36}", *(f"{cell:15}" for cell in cells), flush=True)
