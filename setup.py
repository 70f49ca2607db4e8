"""Builds one library per backend: the same ops, linked to that backend's kernels.

torch's own BuildExtension is not used, because it cannot compile a source once per instruction set
and it refuses a CUDA toolkit that differs from torch's, which the stable ABI allows.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path("csrc")
TORCH = Path(torch.__file__).parent
CXX = shlex.split(os.environ.get("CXX", "c++"))
CXX_FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", f"-I{CSRC}"]
CXX_FLAGS += shlex.split(os.environ.get("CXXFLAGS", ""))
LINK_FLAGS = [*shlex.split(os.environ.get("LDFLAGS", "")), f"-L{TORCH / 'lib'}", "-ltorch_cpu"]
OPS_FLAGS = ["-std=c++20", "-DTORCH_TARGET_VERSION=0x020a000000000000", f"-I{TORCH / 'include'}"]
KERNEL_FLAGS = ["-ffp-contract=fast", "-fno-math-errno"]
NVCC_FLAGS = ["-std=c++17", "-O3", f"-I{CSRC}", "--extended-lambda", "-Xptxas=-v"]
NVCC_FLAGS += ["-Xcompiler=-fPIC,-fvisibility=hidden"]

INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if shutil.which(CXX[0]) and subprocess.check_output([*CXX, "-dumpmachine"]).startswith(b"x86_64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
    INSTRUCTION_SETS["avx512"] = [f"-mavx512{part}" for part in ("f", "dq", "vl", "bw")]
    INSTRUCTION_SETS["avx512"] += INSTRUCTION_SETS["avx2"]

CPU_CHOICE = os.environ.get("TORCH_EXT_CPU", "").replace(",", " ").split() or [*INSTRUCTION_SETS]
if not INSTRUCTION_SETS.keys() >= set(CPU_CHOICE):
    sys.exit(f"TORCH_EXT_CPU must name some of {[*INSTRUCTION_SETS]}, got {CPU_CHOICE}")

CUDA_CHOICE = os.environ.get("TORCH_EXT_CUDA", "auto")
if CUDA_CHOICE not in ("auto", "0", "1"):
    sys.exit(f"TORCH_EXT_CUDA must be 1 (require), 0 (skip) or auto, got {CUDA_CHOICE!r}")


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return shutil.which("nvcc", path=home and f"{home}/bin") or shutil.which("nvcc")


def wants_cuda() -> bool:
    possible = torch.version.cuda is not None and find_nvcc() is not None
    if CUDA_CHOICE == "1" and not possible:
        sys.exit(
            "TORCH_EXT_CUDA=1 needs nvcc and a CUDA build of torch, "
            f"got nvcc={find_nvcc()} and torch {torch.__version__}"
        )
    return possible and CUDA_CHOICE != "0"


def architecture_flags() -> list[str]:
    names = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if not names:
        # The PTX serves newer GPUs only if their driver is as new as the toolkit.
        known = subprocess.check_output([str(find_nvcc()), "--list-gpu-code"], text=True).split()
        visible = set(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
        names = [
            f"{a}.{b}" for a, b in sorted(visible) if a not in (8, 9) and f"sm_{a}{b}" in known
        ]
        names += ["8.0", "9.0+PTX"]
    flags = []
    for name in names:
        if not re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", name):
            raise ValueError(f"TORCH_CUDA_ARCH_LIST must be like '8.0;9.0+PTX', got {name!r}")
        number = name.removesuffix("+PTX").replace(".", "")
        kinds = ["compute"] * name.endswith("+PTX") + ["sm"]
        flags += [f"-gencode=arch=compute_{number},code={kind}_{number}" for kind in kinds]
    return flags


class BuildLibraries(build_ext):
    def build_extensions(self) -> None:
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
            self.pool = pool
            super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        backend = extension.name.rpartition("_")[2]
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        if backend != "cuda":
            self.build_cpu(backend, target)
            return
        try:
            self.build_cuda(target)
        except (subprocess.CalledProcessError, ValueError) as error:
            if CUDA_CHOICE == "1":
                raise
            target.unlink(missing_ok=True)
            self.warn(f"installing without CUDA kernels, which failed to build: {error}")

    def build_cpu(self, instruction_set: str, target: Path) -> None:
        command = CXX + CXX_FLAGS + KERNEL_FLAGS + INSTRUCTION_SETS[instruction_set]
        slow = [CSRC / f"cpu/{name}.cpp" for name in ("cells", "gemm", "svdf")]
        rest = sorted(set(CSRC.glob("cpu/*.cpp")) - set(slow))
        programs = self.joined("programs", sorted(CSRC.glob("cpu/program/*.cpp")))
        sources = [self.joined("kernels", rest), programs, *slow]
        kernels = self.compile(command, sources, instruction_set)
        link = [*CXX, "-shared", *kernels, *self.ops("cpu"), *LINK_FLAGS]
        subprocess.run([*link, "-o", target], check=True)

    def build_cuda(self, target: Path) -> None:
        # nvcc links too: it knows where its toolkit is, and its runtime is static.
        nvcc = [str(find_nvcc()), *architecture_flags()]
        kernels = self.compile(nvcc + NVCC_FLAGS, sorted(CSRC.glob("cuda/**/*.cu")), "cuda")
        link = [*nvcc, "-shared", *kernels, *self.ops("cuda"), f"-L{TORCH / 'lib'}"]
        subprocess.run([*link, "-ltorch_cpu", "-ltorch_cuda", "-o", target], check=True)

    def ops(self, device: str) -> list[str]:
        shared = sorted(set(CSRC.glob("ops/*.cpp")) - set(CSRC.glob("ops/device_*.cpp")))
        own = [CSRC / f"ops/device_{device}.cpp", *sorted(CSRC.glob(f"ops/{device}/*.cpp"))]
        plans = self.joined("plans", sorted(CSRC.glob("program/*.cpp")))
        sources = [self.joined("ops", shared), self.joined(f"ops_{device}", own), plans]
        return self.compile(CXX + CXX_FLAGS + OPS_FLAGS, sources, "ops")

    def joined(self, name: str, sources: list[Path]) -> Path:
        """One source that includes these, whose headers take longer to compile than they do."""
        path = Path(self.build_temp, f"{name}.cpp")
        text = "".join(f'#include "{each.relative_to(CSRC).as_posix()}"\n' for each in sources)
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return path

    def compile(self, command: list[str], sources: list[Path], group: str) -> list[str]:
        """Compiles what is out of date. The compiler's report is kept beside each object."""
        folder = Path(self.build_temp, group)
        folder.mkdir(parents=True, exist_ok=True)

        def compile_one(source: Path) -> str:
            output, log = folder / f"{source.stem}.o", folder / f"{source.stem}.log"
            line = [*command, "-c", str(source), "-o", str(output), "-MMD"]
            if not is_current(output, log, shlex.join(line)):
                print(f"compiling {source} ({group})", flush=True)
                output.unlink(missing_ok=True)
                result = subprocess.run(line, stderr=subprocess.PIPE, text=True)
                log.write_text(f"{shlex.join(line)}\n{result.stderr}")
                if result.returncode:
                    print(result.stderr, file=sys.stderr)
                result.check_returncode()
            return str(output)

        return list(self.pool.map(compile_one, sources))


def is_current(output: Path, log: Path, command: str) -> bool:
    if not (output.exists() and log.exists() and log.read_text().startswith(f"{command}\n")):
        return False
    rule = output.with_suffix(".d").read_text().replace("\\\n", " ")
    inputs = map(Path, shlex.split(rule.partition(":")[2]))
    return all(path.exists() and path.stat().st_mtime <= output.stat().st_mtime for path in inputs)


backends = [*CPU_CHOICE, *(["cuda"] if wants_cuda() else [])]
# The libraries call nothing in Python, but free-threaded builds have no abi3 tag to give them.
abi3 = not sysconfig.get_config_var("Py_GIL_DISABLED")
setup(
    ext_modules=[
        Extension(f"torch_ext._kernels_{name}", [], py_limited_api=abi3, optional=name == "cuda")
        for name in backends
    ],
    cmdclass={"build_ext": BuildLibraries},
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if abi3 else {},
)
