"""Fourier transforms. A last dim of 1 holds a real number, and one of 2 a complex number."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Attributes = Mapping[str, Any]


def _numbers(x: Tensor) -> Tensor:
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(*x.unbind(-1))


def _dft(a: Attributes, x: Tensor, length: Tensor | None = None, axis: Any = None) -> Tensor:
    """Theirs gets some of the standard's own cases wrong."""
    default = a.get("axis", 1) if a["opset"] < 20 else -2
    dim = int(default if axis is None else axis) % x.dim()
    fft = torch.fft
    functions = (fft.ifft, fft.irfft) if a.get("inverse") else (fft.fft, fft.rfft)
    y = functions[a.get("onesided", 0)](_numbers(x), None if length is None else int(length), dim)
    return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y[..., None]


def _stft(
    a: Attributes, x: Tensor, step: Tensor, window: Tensor | None = None, length: Any = None
) -> Tensor:
    """Theirs does not take a signal [B, T], which is what PyTorch writes."""
    signal = x if x.dim() == 2 else _numbers(x)
    frames = signal.unfold(1, int(length) if window is None else len(window), int(step))
    transform = torch.fft.rfft if a.get("onesided", 1) else torch.fft.fft
    return torch.view_as_real(transform(frames if window is None else frames * window))


KERNELS: dict[str, Callable[..., Any]] = {"DFT": _dft, "STFT": _stft}
