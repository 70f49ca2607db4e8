"""Loads the native libraries: one for this processor, and the CUDA one where it can run."""

import ctypes
import os
from pathlib import Path
from typing import Any

import torch

from torch_ext import _compat

_FOLDER = Path(__file__).parent
_BUILD_HELP = (
    "run `pip install .` in the source folder, and import from outside it, since it hides the "
    "installed package; or run `pip install -e .` to work inside it"
)


def _find(backend: str) -> Path | None:
    return next(_FOLDER.glob(f"_kernels_{backend}.*so"), None)


def _load_cpu() -> tuple[str, ctypes.CDLL]:
    # The tests use this to put the CUDA kernels, compiled for the host, in the CPU kernels' place.
    if substitute := os.environ.get("_TORCH_EXT_CPU_LIBRARY"):
        torch.ops.load_library(substitute)
        return Path(substitute).stem, ctypes.CDLL(os.path.abspath(substitute))
    capability = torch.backends.cpu.get_cpu_capability().lower()
    name = capability if capability in ("avx512", "avx2") else "portable"
    path = _find(name)
    if path is None:
        raise ImportError(f"torch_ext's {name} kernels are not built in {_FOLDER}: {_BUILD_HELP}")
    torch.ops.load_library(str(path))
    return name, ctypes.CDLL(str(path))


def _load_cuda() -> str | None:
    """Returns why there are no CUDA kernels, if there are none."""
    path = _find("cuda")
    if path is None:
        return "not built"
    if torch.version.cuda is None:
        return "built, but this torch has no CUDA"
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        return f"built, but failed to load ({error.__cause__ or error})"
    return None


INSTRUCTION_SET, CPU_LIBRARY = _load_cpu()
CUDA_PROBLEM = _load_cuda()
RULES = torch.library.Library("torch_ext", "IMPL")


def arguments_of(op_name: str) -> dict[str, Any]:
    """Each argument's default, or None, in the order of the schema that the C++ gave the op."""
    schema = _compat.schema(getattr(torch.ops.torch_ext, op_name).default)
    return {each.name: each.default_value for each in schema.arguments}


def constant(name: str) -> int:
    """A code or a limit that csrc/ops/runtime.cpp lists."""
    value = CPU_LIBRARY.torch_ext_constant(name.encode())
    if value < 0:
        raise ImportError(f"torch_ext's kernels are out of date, and lack {name!r}: {_BUILD_HELP}")
    return value


def dot_products() -> list[str]:
    """The narrow types for which the CPU kernels have found instructions, and "AMX" for those."""
    bits = getattr(CPU_LIBRARY, "torch_ext_dot_products", int)()  # the CUDA stand-in has none
    return [name for bit, name in enumerate(("bfloat16", "int8", "AMX")) if bits >> bit & 1]


def explain_missing_cuda(op_name: str) -> None:
    """Gives an op a CUDA kernel that says how to get the real one, if that is missing."""

    def refuse(*args: object) -> None:
        raise RuntimeError(
            f"torch_ext got a CUDA tensor, but its CUDA kernels are {CUDA_PROBLEM}. With nvcc on "
            "PATH, rebuild in the source folder: TORCH_EXT_CUDA=1 pip install --no-build-isolation "
            "--force-reinstall --no-deps ."
        )

    if CUDA_PROBLEM:
        RULES.impl(op_name, refuse, "CUDA")
