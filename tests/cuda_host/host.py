"""Controls the host's stand-in for a GPU, in a process that has loaded it."""

import ctypes
import os
from contextlib import contextmanager

import pytest
import torch

from torch_ext import _library as library

ON_HOST = library.INSTRUCTION_SET == "cuda_host"
host_only = pytest.mark.skipif(not ON_HOST, reason="test_backends.py runs this")


def _limits(processors, cache_megabytes, shared_kilobytes, major):
    return {
        "processors": processors,
        "cache_bytes": cache_megabytes << 20,
        "shared_per_block": shared_kilobytes << 10,
        "major": major,
    }


DEVICES = {
    "H100": _limits(132, 50, 227, 9),
    "A100": _limits(108, 40, 163, 8),
    "RTX 3060": _limits(28, 3, 99, 8),
    "T4": _limits(40, 4, 64, 7),
}


def _integers(names):
    return [(name, ctypes.c_int) for name in names.split()]


# The two structs of device.h.
class Settings(ctypes.Structure):
    _fields_ = _integers(
        "processors cache_bytes shared_per_block major seed host_sees_lengths skips_waits "
        "loses_arrivals shares_device watches_asserts"
    )


class Counts(ctypes.Structure):
    _fields_ = [
        *_integers("synchronisations launches cooperative_launches cluster_launches"),
        *_integers("tensor_core_products gemm_rows"),
        ("failed_assert", ctypes.c_char_p),
    ]


def _shared(function, kind):
    getter = getattr(ctypes.CDLL(os.environ["_TORCH_EXT_CPU_LIBRARY"]), function)
    getter.restype = ctypes.POINTER(kind)
    return getter().contents


@contextmanager
def device_with(**changes):
    """Changes the settings for a while, and gives the counts from zero on."""
    settings, counts = _shared("cuda_host_settings", Settings), _shared("cuda_host_counts", Counts)
    before = {name: getattr(settings, name) for name in changes}
    ctypes.memset(ctypes.byref(counts), 0, ctypes.sizeof(counts))
    try:
        for name, value in changes.items():
            setattr(settings, name, value)
        yield counts
    finally:
        for name, value in before.items():
            setattr(settings, name, value)


def _product_in_float32(a, b, out_dtype, *, out):
    assert a.dtype == b.dtype and a.element_size() == 2 and out_dtype == out.dtype == torch.float32
    return torch.mm(a.float(), b.float(), out=out)


if ON_HOST:
    # PyTorch has this overload for CUDA alone.
    _LIBRARY = torch.library.Library("aten", "IMPL")
    _LIBRARY.impl("mm.dtype_out", _product_in_float32, "CPU")
