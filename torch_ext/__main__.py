"""Prints what is installed and which kernels are in use."""

import platform

import torch

from torch_ext import __version__
from torch_ext._ops import library

print(f"torch_ext        {__version__}")
print(f"torch            {torch.__version__}")
print(f"Python           {platform.python_version()}")
print(f"CPU kernels      {library.INSTRUCTION_SET}, {torch.get_num_threads()} threads")
print(f"CPU dot products {', '.join(library.dot_products()) or 'none'}")
print(f"CUDA kernels     {library.CUDA_PROBLEM or 'loaded'}")
print(f"CUDA devices     {torch.cuda.device_count()}")
