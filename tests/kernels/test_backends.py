"""A process loads one CPU library, so the kernel tests rerun in a subprocess for each other one."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from torch_ext import _library as library

pytestmark = pytest.mark.backends
TESTS = Path(__file__).parent.parent
CAPABILITIES = {"portable": "default", "avx2": "avx2", "avx512": "avx512"}

STEP_PROGRAMS = [
    f"{TESTS}/recurrent/test_{each}"
    for each in (
        "gallery.py::test_float64_with_every_option",
        "layer.py::test_each_form_equals_the_dense_one",
        "layer.py::test_padding_is_never_read",
        "layer.py::test_nothing_to_do",
        "programs.py::test_fuzzed_programs_run_or_are_refused",
        "random_cells.py",
    )
]


def rerun(marks, kernels, subject="*", also=(), **environment):
    files = [*sorted(TESTS.glob(f"kernels/test_{subject}_kernels.py")), *also]
    command = [sys.executable, "-m", "pytest", "-x", "-p", "no:cacheprovider", "-m", marks, *files]
    # glibc then fills fresh memory with huge numbers, which exposes reads of it.
    environment = {**os.environ, "MALLOC_PERTURB_": "128", **environment}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    assert f"CPU kernels: {kernels}\n" in result.stdout
    return result.stdout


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


@pytest.mark.skipif(library.INSTRUCTION_SET != "avx512", reason="the others cover this")
def test_avx2_without_avx_vnni():
    options = ["-k", "int8 and every_tile or saturates"]
    environment = {"ATEN_CPU_CAPABILITY": "avx2", "TORCH_EXT_DOT_PRODUCTS": "0"}
    rerun("kernels", "avx2", "frozen", options, **environment)


@pytest.fixture(scope="module")
def amx_model(tmp_path_factory):
    if library.INSTRUCTION_SET != "avx512" or library.dot_products() != ["bfloat16", "int8"]:
        pytest.skip("the model needs AVX-512 with BF16, and no real AMX")
    if "cpuid_fault" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("the model has to intercept CPUID")
    model = tmp_path_factory.mktemp("amx") / "model.so"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-shared", "-fPIC"]
    subprocess.run([*compiler, TESTS / "kernels/amx_model.cpp", "-o", model], check=True)
    return str(model)


@pytest.mark.parametrize("permission", ["grant", "refuse"])
def test_amx_on_a_model(permission, amx_model):
    chosen = "67 and bands or long_bfloat16"
    if permission == "grant":
        chosen += (
            " or bands or spoils or saturates or lstm and (bfloat16_operands or teams and int8)"
        )
    # Python's own handler of faults would displace the model's.
    options = ["-p", "no:faulthandler", "-k", chosen]
    environment = {"LD_PRELOAD": amx_model, "AMX_MODEL": permission}
    output = rerun("kernels and not cuda", "avx512", "[fs]*", options, **environment)
    assert "CPU dot products: bfloat16, int8, AMX" in output
    products = int(re.search(r"AMX model: (\d+) products", output)[1])
    assert (products > 0) == (permission == "grant")


@pytest.fixture(scope="module")
def cuda_host():
    if platform.system() != "Linux":
        pytest.skip("the CUDA kernels build for the host on Linux only")
    make = ["make", "-s", f"-j{os.cpu_count()}", f"PYTHON={sys.executable}", "SANITIZER=none"]
    # Under the lock, since each process of a parallel run comes here.
    subprocess.run(["flock", "Makefile", *make], cwd=TESTS / "cuda_host", check=True)
    return str(TESTS.parent / "build/cuda_host/none/cuda_host.so")


@pytest.mark.parametrize(("driver", "subject"), [("auto", "*"), ("stepwise", "sequence")])
def test_cuda_kernels_on_the_host(driver, subject, cuda_host):
    rerun(
        "kernels and not cuda",
        "cuda_host",
        subject,
        STEP_PROGRAMS,
        TORCH_EXT_RANDOM_CELLS="12",
        TORCH_EXT_FUZZ="40",
        _TORCH_EXT_CPU_LIBRARY=cuda_host,
        TORCH_EXT_CUDA_DRIVER=driver,
    )


@pytest.mark.cuda
def test_stepwise_driver_on_the_gpu():
    also = [TESTS / "recurrent"]
    rerun(
        "kernels and cuda",
        library.INSTRUCTION_SET,
        "sequence",
        also,
        TORCH_EXT_CUDA_DRIVER="stepwise",
    )
