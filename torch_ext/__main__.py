"""Prints what is installed and which kernels are in use."""

import platform
from importlib.metadata import version

import torch

from torch_ext._ops import library

print(f"torch_ext        {version('torch_ext')}")
print(f"torch            {torch.__version__}")
print(f"Python           {platform.python_version()}")
print(f"CPU kernels      {library.INSTRUCTION_SET}, {torch.get_num_threads()} threads")
print(f"CUDA kernels     {library.CUDA_PROBLEM or 'loaded'}")
print(f"CUDA devices     {torch.cuda.device_count()}")
