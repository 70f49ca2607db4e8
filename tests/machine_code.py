"""Checks what nvcc made of the CUDA kernels, which takes no GPU.

No kernel may spill registers. Each resident one must keep all its values out of local memory, and
have the tensor-core instruction of every operand type inside its time loop.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESIDENT = re.compile(r"8resident6KernelINS_\d+(\w+?)IfEE\w*?(Forward|Backward)LoopIfEELb([01])")
PRODUCTS = ("HMMA.16816.F32", "HMMA.16816.F32.BF16", "HMMA.1688.F32.TF32")
REPORT = re.compile(r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores")
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([\w.]+)([^;]*);")


def memory_problems():
    logs = "".join(path.read_text() for path in ROOT.glob("build/temp*/cuda/*.log"))
    reports = REPORT.findall(logs)
    if not reports:
        yield "the build folder has no report of the CUDA compiler"
    for kernel, stack, spills in reports:
        if int(spills) or (int(stack) and RESIDENT.search(kernel)):
            yield f"{kernel} has {stack} bytes of local memory, and spills {spills}"


def products_in_the_time_loop(code):
    """Within two loops that have a barrier: the one over the jobs, and the one over the steps."""
    instructions = [(int(at, 16), name, rest) for at, name, rest in INSTRUCTION.findall(code)]
    barriers = [at for at, name, _ in instructions if name.startswith("BAR.SYNC")]
    jumps = [(int(rest.split()[-1], 16), at) for at, name, rest in instructions if name == "BRA"]
    loops = {first: last for first, last in jumps if any(first <= at < last for at in barriers)}
    return Counter(
        name
        for at, name, _ in instructions
        if name in PRODUCTS and sum(first <= at < last for first, last in loops.items()) >= 2
    )


def tensor_core_problems():
    packages = Path(sysconfig.get_path("purelib"), "nvidia").glob("*/bin")
    path = os.pathsep.join([*map(str, packages), os.environ["PATH"]])
    library = next(ROOT.glob("torch_ext/_kernels_cuda.*so"))
    tool = shutil.which("cuobjdump", path=path) or sys.exit("cuobjdump is not installed")

    def dump(*arguments):
        environment = {**os.environ, "PATH": path}
        command = [tool, *arguments, library]  # it warns of each object that lacks a kernel
        return subprocess.check_output(command, text=True, env=environment, stderr=subprocess.PIPE)

    kernels = sorted({name for name in dump("-symbols").split() if RESIDENT.search(name)})
    kernels = [name for name in kernels if name.startswith("_ZN9torch_ext4cuda3run")]
    if not kernels:
        yield "the library has no resident kernel"
    for section in dump("-sass", "-fun", ",".join(kernels)).split("code for sm_")[1:]:
        architecture = int(re.match(r"\d+", section)[0])
        for code in section.split("Function : ")[1:] if architecture >= 80 else ():
            cell, way, plain = RESIDENT.search(code).groups()
            name = f"sm_{architecture} {cell} {way.lower()}, {'plain' if int(plain) else 'any'}"
            counts = products_in_the_time_loop(code)
            print(f"{name:30}", *(f"{counts[product]:4} {product}" for product in PRODUCTS))
            if not all(counts[product] for product in PRODUCTS):
                yield f"{name} lacks a tensor-core instruction in its time loop"


if __name__ == "__main__":
    sys.exit("\n".join([*memory_problems(), *tensor_core_problems()]) or print("No spills"))
