"""Compares every operator and CUDA driver on a device with the CPU in float64."""

import copy
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

import torch_ext
from torch_ext import nn

DRIVERS = ("resident", "persistent", "stepwise")
# Of the error's norm, relative to the result's. Half types round their operands at every step.
BOUNDS = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_STEPS, _FEATURES, _LENGTHS = 4, 6, [3, 4, 1, 4, 2, 4, 1, 3, 2]
# The second size takes the resident driver several blocks.
_SIZES = {"resident": (20, 136), "persistent": (20,), "stepwise": (20,)}
# In float32, this LSTM fills the registers and takes more shared memory than a launch gets unasked.
_LARGE = 600

_CELLS: dict[str, Callable[..., torch.nn.Module]] = {
    "RNN": nn.RNN,
    "GRU": nn.GRU,
    "GRU, two stages": partial(nn.GRU, linear_before_reset=False),
    "LSTM": nn.LSTM,
    "LSTM, options": partial(nn.LSTM, proj_size=12, peephole=True, layer_norm=True),
}

Run = Callable[[Any, Tensor], list[Tensor]]


def _dense(layer: Any, x: Tensor) -> list[Tensor]:
    return [layer(x)[0]]


def _every_form(layer: Any, x: Tensor) -> list[Tensor]:
    lengths = torch.tensor(_LENGTHS, device=x.device)
    mask = torch.arange(_STEPS, device=x.device) < lengths[:, None]
    jagged = torch_ext.nested_tensor_from_tensor_mask(x, mask)
    packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    return [
        *_dense(layer, x),
        layer(x, lengths=lengths, reset=mask.roll(1, 0) != mask)[0],
        torch_ext.unmask(layer(jagged)[0], mask),
        layer(packed)[0].data,
    ]


def _movement(_: Any, x: Tensor) -> list[Tensor]:
    mask = torch.arange(x[..., 0].numel(), device=x.device).view(x.shape[:2]) % 3 > 0
    nested = torch_ext.nested_tensor_from_tensor_mask(x, mask)
    assert nested is not None
    return [torch_ext.unmask(nested, mask), torch_ext.broadcast_to(x[:, :1], [2, *x.shape])]


def _results(layer: torch.nn.Module, run: Run, x: Tensor, device: Any, dtype: Any) -> list[Tensor]:
    """Those of inference and of training, and the gradients."""
    layer, x = copy.deepcopy(layer).to(device, dtype), x.to(device, dtype).requires_grad_()
    with torch.no_grad():
        inferred = run(layer, x)
    outputs = run(layer, x)
    loss = torch.stack([(output.double() + 0.3).sin().sum() for output in outputs]).sum()
    gradients = torch.autograd.grad(loss, [x, *layer.parameters()])
    return [result.detach().cpu().double() for result in (*inferred, *outputs, *gradients)]


def _error(layer: torch.nn.Module, run: Run, device: torch.device, dtype: torch.dtype) -> float:
    layer, x = (
        copy.deepcopy(layer).to(dtype),
        torch.randn(len(_LENGTHS), _STEPS, _FEATURES).to(dtype),
    )
    got = _results(layer, run, x.clone(), device, dtype)
    with patch.dict(os.environ, TORCH_EXT_CUDA_DRIVER="auto"):
        want = _results(layer, run, x.clone(), "cpu", torch.float64)
    errors = [(a - b).norm() / b.norm() for a, b in zip(got, want, strict=True)]
    return torch.stack(errors).max().item()


def _checks() -> Iterator[tuple[str, str, torch.nn.Module, Run]]:
    for driver in DRIVERS:
        for name, make in _CELLS.items():
            for size in _SIZES[driver]:
                layer = make(_FEATURES, size, batch_first=True, bidirectional=True)
                yield f"{name}, H = {size}, {driver}", driver, layer, _every_form
    large = nn.LSTM(_FEATURES, _LARGE, batch_first=True)
    yield f"LSTM, H = {_LARGE}, resident", "resident", large, _dense
    svdf = nn.SVDF(_FEATURES, 10, 3, rank=2, activation="tanh", batch_first=True)
    yield "SVDF", "auto", svdf, _every_form
    yield "Masking and broadcasting", "auto", torch.nn.Identity(), _movement


def report(device: torch.device) -> bool:
    """Prints a table of the largest errors, and returns whether all are within their bounds."""
    torch.manual_seed(0)
    print(
        f"\n{'Relative error':36}", *(f"{str(dtype).removeprefix('torch.'):15}" for dtype in BOUNDS)
    )
    failures = 0
    for name, driver, layer, run in _checks():
        cells, problems = [], set()
        for dtype, bound in BOUNDS.items():
            try:
                with patch.dict(os.environ, TORCH_EXT_CUDA_DRIVER=driver):
                    error = _error(layer, run, device, dtype)
                cells.append(f"{error:.1e}" + ("" if error <= bound else " FAILED"))
            except RuntimeError as problem:
                cannot_run = f"TORCH_EXT_CUDA_DRIVER={driver} needs" in str(problem)
                cells.append("not available" if cannot_run else "error FAILED")
                problems |= set() if cannot_run else {str(problem).splitlines()[0]}
        failures += sum(cell.endswith("FAILED") for cell in cells)
        print(f"{name:36}", *(f"{cell:15}" for cell in cells), *problems, flush=True)
    print(f"{failures} checks FAILED" if failures else "All checks passed")
    return not failures
