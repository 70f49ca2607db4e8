"""Reads a recording whole or not at all. By itself, soundfile shortens a truncated one."""

import io
import sys
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

try:
    import soundfile
except ImportError:
    sys.exit("reading audio needs soundfile: run `pip install '.[audio]'` in the source folder")

# A program that writes to a pipe cannot know the size, and puts in about 2 GiB or 4 GiB.
UNKNOWN_SIZE = 0x7FFF0000


def read_samples(path: Path) -> tuple[Tensor, int]:
    """The samples [T, channels], and their rate."""
    data = path.read_bytes()
    is_wav = data[:4] in (b"RIFF", b"RIFX", b"RF64")
    try:
        with soundfile.SoundFile(io.BytesIO(checked(data, path) if is_wav else data)) as file:
            samples = torch.from_numpy(file.read(file.frames, "float32", always_2d=True))
            # Under this suffix there may be another format, whose sizes soundfile compares.
            if not is_wav and (len(samples) < file.frames or "(should be" in file.extra_info):
                raise ValueError(f"{path} is truncated: it holds less than its header declares")
            return samples, file.samplerate
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path} cannot be read as audio: {error.error_string}") from error


def checked(data: bytes, path: Path) -> bytes:
    """Only the samples count: programs often get the outer size wrong, or cut the tags short."""
    order: Literal["big", "little"] = "big" if data.startswith(b"RIFX") else "little"

    def number(start: int, width: int = 4) -> int:
        return int.from_bytes(data[start : start + width], order)

    start = 20  # of a chunk's content, which follows its name and its size
    while start <= len(data) and data[start - 8 : start - 4] != b"data":
        start += number(start - 4) + number(start - 4) % 2 + 8
    if start > len(data):
        return data  # soundfile refuses a file without samples.
    is_wide = data.startswith(b"RF64")
    declared, present = number(28, 8) if is_wide else number(start - 4), len(data) - start
    if present < declared and (is_wide or declared < UNKNOWN_SIZE):
        raise ValueError(
            f"{path} is truncated: its header declares {declared:,} bytes of samples, but it "
            f"holds {present:,}"
        )
    if declared == 0 and 8 + number(4) <= start:  # The recorder never filled in the sizes.
        return data[: start - 4] + present.to_bytes(4, order) + data[start:]
    return data
