"""A process loads one CPU library, so the kernel tests rerun in a subprocess for each other one."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from torch_ext import _library as library

pytestmark = pytest.mark.backends
TESTS = Path(__file__).parent.parent
CAPABILITIES = {"portable": "default", "avx2": "avx2", "avx512": "avx512"}


def rerun(marks, kernels, subject="*", also=(), **environment):
    files = [*sorted(TESTS.glob(f"kernels/test_{subject}_kernels.py")), *also]
    command = [sys.executable, "-m", "pytest", "-x", "-p", "no:cacheprovider", "-m", marks, *files]
    # glibc then fills fresh memory with huge numbers, which exposes reads of it.
    environment = {**os.environ, "MALLOC_PERTURB_": "128", **environment}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    assert f"CPU kernels: {kernels}\n" in result.stdout


@pytest.mark.parametrize("name", ["portable", "avx2"])
def test_narrower_instruction_set(name):
    names = list(CAPABILITIES)
    if names.index(name) >= names.index(library.INSTRUCTION_SET):
        pytest.skip(f"this process runs {library.INSTRUCTION_SET}")
    also = [TESTS / f"recurrent/test_{each}.py" for each in ("gallery", "elementwise", "noise")]
    rerun("kernels and not cuda", name, also=also, ATEN_CPU_CAPABILITY=CAPABILITIES[name])


@pytest.mark.skipif(not library.dot_products(), reason="this process has none")
def test_without_the_dot_products():
    rerun("kernels", library.INSTRUCTION_SET, "frozen", TORCH_EXT_DOT_PRODUCTS="0")


@pytest.fixture(scope="module")
def cuda_host():
    if platform.system() != "Linux":
        pytest.skip("the CUDA kernels build for the host on Linux only")
    make = ["make", "-s", f"-j{os.cpu_count()}", f"PYTHON={sys.executable}", "SANITIZER=none"]
    subprocess.run(make, cwd=TESTS / "cuda_host", check=True)
    return str(TESTS.parent / "build/cuda_host/none/cuda_host.so")


@pytest.mark.parametrize(("driver", "subject"), [("auto", "*"), ("stepwise", "sequence")])
def test_cuda_kernels_on_the_host(driver, subject, cuda_host):
    rerun(
        "kernels and not cuda",
        "cuda_host",
        subject,
        _TORCH_EXT_CPU_LIBRARY=cuda_host,
        TORCH_EXT_CUDA_DRIVER=driver,
    )


@pytest.mark.cuda
def test_stepwise_driver_on_the_gpu():
    rerun("kernels and cuda", library.INSTRUCTION_SET, "sequence", TORCH_EXT_CUDA_DRIVER="stepwise")
