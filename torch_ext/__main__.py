"""Prints what is installed and which kernels are in use."""

import argparse
import platform
import sys
from pathlib import Path

import torch

from torch_ext import __version__, _self_check, _speed_check
from torch_ext import _library as library

parser = argparse.ArgumentParser(prog="python -m torch_ext", description=__doc__)
parser.add_argument(
    "--check", action="store_true", help="compare every operator and driver on the GPU with the CPU"
)
parser.add_argument(
    "--cmake-prefix-path", action="store_true", help="print only CMAKE_PREFIX_PATH, for a C++ build"
)
parser.add_argument(
    "--speed", action="store_true", help="with --check, also time them beside cuDNN and the loop"
)
arguments = parser.parse_args()
if arguments.speed and not arguments.check:
    parser.error("--speed goes with --check")

if arguments.cmake_prefix_path:
    print(Path(__file__).parent / "cpp", Path(torch.__file__).parent, sep=";")
    sys.exit()

print(f"torch_ext        {__version__}")
print(f"torch            {torch.__version__}")
print(f"Python           {platform.python_version()}")
print(f"CPU kernels      {library.INSTRUCTION_SET}, {torch.get_num_threads()} threads")
print(f"CPU dot products {', '.join(library.dot_products()) or 'none'}")
print(f"CUDA kernels     {library.CUDA_PROBLEM or 'loaded'}")
print(f"CUDA devices     {torch.cuda.device_count()}")

if arguments.check:
    if library.CUDA_PROBLEM or not torch.cuda.is_available():
        cause = f"they are {library.CUDA_PROBLEM}" if library.CUDA_PROBLEM else "torch sees no GPU"
        sys.exit(f"--check compares the CUDA kernels with the CPU's, but {cause}")
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    print(
        f"GPU              {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs"
    )
    print(f"CUDA of torch    {torch.version.cuda}")
    print(f"Platform         {platform.platform()}")
    passed = _self_check.report(torch.device("cuda"))
    if arguments.speed:
        _speed_check.report(torch.device("cuda"))
    sys.exit(not passed)
