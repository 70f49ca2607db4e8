"""Compares every operator and CUDA driver on a device with float64."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

import torch_ext
from torch_ext import _check_cell, nn

DRIVERS = ("resident", "persistent", "stepwise")
_RECURRENT_DRIVERS = DRIVERS[1:]
_STEPS, _FEATURES, _LENGTHS = 4, 6, [3, 4, 1, 4, 2, 4, 1, 3, 2]
# The second size takes the resident driver several blocks.
_SIZES = {"resident": (20, 136), "persistent": (20,), "stepwise": (20,)}
# A race between blocks needs many steps, and every processor busy. With the operand types, these
# sizes and batches put a cell in one block, in a cluster and in blocks that share global memory.
_LONG_STEPS, _LONG_SIZES, _REPEATS = 200, {48: 300, 200: 136, 600: 24}, 5


class Precision(NamedTuple):
    dtype: torch.dtype
    bound: float  # of the error's norm, relative to the result's
    tf32: bool = False


# Narrow types round their operands at every step.
PRECISIONS = {
    "float64": Precision(torch.float64, 1e-10),
    "float32": Precision(torch.float32, 1e-5),
    "tf32": Precision(torch.float32, 4e-3, tf32=True),
    "float16": Precision(torch.float16, 4e-3),
    "bfloat16": Precision(torch.bfloat16, 3e-2),
}

Run = Callable[[Any, Tensor], list[Tensor]]


class Case(NamedTuple):
    name: str
    layer: torch.nn.Module
    run: Run  # gives the layer's results on an input
    driver: str = "auto"
    shape: tuple[int, ...] = (len(_LENGTHS), _STEPS, _FEATURES)  # of the input
    # A long case must repeat its bits. It would take the CPU minutes, so its float64 comes from the
    # device's own stepwise driver, in which no block waits for another.
    long: bool = False


_CELLS: dict[str, Callable[..., torch.nn.Module]] = {
    "RNN": nn.RNN,
    "GRU": nn.GRU,
    "GRU, two stages": partial(nn.GRU, linear_before_reset=False),
    "LSTM": nn.LSTM,
    "LSTM, options": partial(nn.LSTM, proj_size=12, peephole=True, layer_norm=True),
}
_LONG_CELLS: dict[str, Callable[..., torch.nn.Module]] = {
    "GRU": nn.GRU,
    "LSTM": nn.LSTM,
    # A small epsilon would make the recurrence chaotic, and any rounding a failure.
    "LSTM, options": partial(_CELLS["LSTM, options"], layer_norm_eps=1.0),
    "Recurrent": _check_cell.Fused,
}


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


def _cases() -> Iterator[Case]:
    for driver in DRIVERS:
        for name, make in _CELLS.items():
            for size in _SIZES[driver]:
                layer = make(_FEATURES, size, batch_first=True, bidirectional=True)
                yield Case(f"{name}, H = {size}, {driver}", layer, _every_form, driver)
    svdf = nn.SVDF(_FEATURES, 10, 3, rank=2, activation="tanh", batch_first=True)
    yield Case("SVDF", svdf, _every_form)
    yield Case("Masking and broadcasting", torch.nn.Identity(), _movement)
    for driver in _RECURRENT_DRIVERS:
        fused = _check_cell.Fused(_FEATURES, 20, batch_first=True, reverse=True)
        yield Case(f"Recurrent, {driver}", fused, _every_form, driver)
    for name, make in _LONG_CELLS.items():
        for size, batch in _LONG_SIZES.items():
            layer, shape = make(_FEATURES, size), (_LONG_STEPS, batch, _FEATURES)
            title = f"{name}, H = {size}, {_LONG_STEPS} steps"
            yield Case(title, layer, _dense, "resident", shape, long=True)


@contextmanager
def settings(driver: str, precision: Precision) -> Iterator[None]:
    """Forces a driver, and allows or forbids TF32, to cuDNN too."""
    matmul: Any = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    try:
        matmul.fp32_precision = "tf32" if precision.tf32 else "ieee"
        # Not cudnn.rnn.fp32_precision, which older torch loses once one of its layers is on a GPU.
        with (
            torch.backends.cudnn.flags(enabled=True, allow_tf32=precision.tf32),
            patch.dict(os.environ, TORCH_EXT_CUDA_DRIVER=driver),
        ):
            yield
    finally:
        matmul.fp32_precision = before


def _results(layer: torch.nn.Module, run: Run, x: Tensor, device: Any, dtype: Any) -> list[Tensor]:
    """Those of inference and of training, and the gradients."""
    layer, x = copy.deepcopy(layer).to(device, dtype), x.detach().to(device, dtype).requires_grad_()
    with torch.no_grad():
        inferred = run(layer, x)
    outputs = run(layer, x)
    loss = torch.stack([(output.double() + 0.3).sin().sum() for output in outputs]).sum()
    gradients = torch.autograd.grad(loss, [x, *layer.parameters()])
    return [result.detach() for result in (*inferred, *outputs, *gradients)]


def _verdict(case: Case, device: torch.device, precision: Precision) -> str:
    dtype = precision.dtype
    layer, x = copy.deepcopy(case.layer).to(dtype), torch.randn(case.shape).to(dtype)
    results = partial(_results, layer, case.run, x)
    with settings(case.driver, precision):
        got = results(device, dtype)
        for _ in range(_REPEATS - 1 if case.long else 0):
            if not all(map(torch.equal, got, results(device, dtype))):
                return "varies FAILED"
    with settings("stepwise" if case.long else "auto", PRECISIONS["float64"]):
        want = results(device if case.long else "cpu", torch.float64)
    errors = [(a.to(b) - b).norm() / b.norm() for a, b in zip(got, want, strict=True)]
    error = torch.stack(errors).max().item()
    return f"{error:.1e}" + ("" if error <= precision.bound else " FAILED")


def report(device: torch.device) -> bool:
    """Prints a table of the largest errors, and returns whether all are within their bounds."""
    torch.manual_seed(0)
    print(f"\n{'Relative error':36}", *(f"{name:15}" for name in PRECISIONS))
    failures = 0
    for case in _cases():
        cells, problems = [], set()
        for precision in PRECISIONS.values():
            try:
                cells.append(_verdict(case, device, precision))
            except RuntimeError as problem:
                cannot_run = f"TORCH_EXT_CUDA_DRIVER={case.driver} needs" in str(problem)
                cells.append("not available" if cannot_run else "error FAILED")
                problems |= set() if cannot_run else {str(problem).splitlines()[0]}
        failures += sum(cell.endswith("FAILED") for cell in cells)
        print(f"{case.name:36}", *(f"{cell:15}" for cell in cells), *problems, flush=True)
    print(f"{failures} checks FAILED" if failures else "All checks passed")
    return not failures
