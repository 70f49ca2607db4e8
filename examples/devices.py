"""The examples' --device flag."""

import argparse

import torch


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=present, default="cpu", help="cpu (the default) or cuda")


def present(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    names = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if name not in names:
        note = "" if gpus else ", as PyTorch finds no CUDA device here"
        raise argparse.ArgumentTypeError(f"must be {' or '.join(names)}{note}; got {name!r}")
    return torch.device(name)
