"""What the machine is, and how fast it can multiply and add."""

import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path

import torch

from torch_ext import _library as library

_HERE = Path(__file__).parent


def fma_limit() -> float:
    """In float32 GFLOP/s, for the instruction set and the thread count in use."""
    flags = {"avx512": ["-march=native"], "avx2": ["-mavx2", "-mfma"]}.get(
        library.INSTRUCTION_SET, []
    )
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/fma_limit"
        compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-ffp-contract=fast", *flags]
        sources = [f"-I{_HERE.parent / 'csrc'}", str(_HERE / "fma_limit.cpp")]
        subprocess.run([*compiler, *sources, "-pthread", "-o", program], check=True)
        return float(subprocess.check_output([program, str(torch.get_num_threads())]))


def multiplies_bfloat16() -> bool:
    return "bfloat16" in library.dot_products()


def describe() -> dict[str, object]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "processor": model[1] if model else platform.processor(),
        "instruction set": library.INSTRUCTION_SET,
        "dot products": library.dot_products(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
