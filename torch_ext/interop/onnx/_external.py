"""Tensors whose data lies in files beside the model."""

import mmap
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import onnx

from torch_ext.interop.onnx._protos import FIRST_BYTE
from torch_ext.interop.onnx._wire import read_varint

_LOCATION = re.compile(rb"\n\x08location\x12")  # how the entry that names a data file begins


class Extent(NamedTuple):
    path: Path
    offset: int
    length: int

    def read(self) -> Any:
        return numpy.fromfile(self.path, "uint8", self.length, offset=self.offset)


def extent(tensor: Any, folder: Path) -> Extent | None:
    """Where its data lies, unless that is in the model itself."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return None
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = os.fsdecode(entries.get("location", ""))
    path = (folder / location).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise ValueError(f"external data must lie in the model's folder, got {location!r}")
    size = path.stat().st_size if path.is_file() else -1
    offset = int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if min(offset, length) < 0 or offset + length > size:
        raise ValueError(
            f"the external data file is missing or truncated ({tensor.name!r} needs bytes of "
            f"{location!r} from {offset} on)"
        )
    return Extent(path, offset, length)


def other_models(path: Path) -> list[Path]:
    """The files whose external data could lie beside this one."""
    above = (each for folder in path.parents[1:] for each in folder.glob("*.onnx"))
    return [each for each in (*path.parent.iterdir(), *above) if each.resolve() != path]


def data_files_of(path: Path) -> set[Path]:
    """Searches a file instead of parsing it, since it may be large, damaged or of any kind."""
    found = set()
    with suppress(OSError, ValueError, IndexError):
        if path.is_file():
            with (
                path.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            ):
                for match in _LOCATION.finditer(data) if data[:1] == FIRST_BYTE else ():
                    size, at = read_varint(data, match.end())
                    found.add(os.fsdecode(data[at : at + size]))
    return {(path.parent / name).resolve() for name in found if "\0" not in name}
