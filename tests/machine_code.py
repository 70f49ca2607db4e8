"""Checks what nvcc made of the CUDA kernels, which takes no GPU.

No kernel may spill registers. Each resident one must keep all its values out of local memory. Its
time loops must have the tensor-core instruction of every operand type, read ahead with asynchronous
copies, and have no other load from global memory than those of the exchange between blocks.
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


def time_loops(code):
    """The instructions of the innermost loops that have both a product and an asynchronous copy."""
    instructions = [(int(at, 16), name, rest) for at, name, rest in INSTRUCTION.findall(code)]
    jumps = [(int(rest.split()[-1], 16), at) for at, name, rest in instructions if name == "BRA"]
    loops = {}
    for first, last in jumps:
        names = [name for at, name, _ in instructions if first <= at <= last]
        kinds = {name.partition(".")[0] for name in names}
        # Rare paths lie after the kernel's end, and jump back from there.
        if {"HMMA", "LDGSTS"} <= kinds and "EXIT" not in kinds:
            loops[first, last] = names
    return [
        name
        for (first, last), names in loops.items()
        if sum(first <= inner[0] and inner[1] <= last for inner in loops) == 1
        for name in names
    ]


def time_loop_problems():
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
            counts = Counter(time_loops(code))
            print(f"{name:30}", *(f"{counts[product]:4} {product}" for product in PRODUCTS))
            if not all(counts[product] for product in PRODUCTS):
                yield f"{name} lacks a tensor-core instruction in its time loop"
            if any(re.fullmatch(r"LDG?\b(?!.*STRONG).*", instruction) for instruction in counts):
                yield f"{name} waits for global memory in its time loop"


if __name__ == "__main__":
    sys.exit("\n".join([*memory_problems(), *time_loop_problems()]) or print("No spills"))
