"""Tensors whose data lies in files beside the model."""

from pathlib import Path
from typing import Any, NamedTuple

import onnx

_ALIGNMENT = 64


class Extent(NamedTuple):
    path: Path
    offset: int
    length: int

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.length)


def extent(tensor: Any, folder: Path) -> Extent | None:
    """Where its data lies, unless that is in the model itself."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return None
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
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


def embed(tensor: Any, data: bytes) -> None:
    tensor.raw_data = data
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def move_out(tensor: Any, location: str, content: bytearray) -> None:
    """Appends its data to the content of the file at `location`."""
    content += bytes(-len(content) % _ALIGNMENT)
    data = tensor.raw_data
    for key, value in {"location": location, "offset": len(content), "length": len(data)}.items():
        tensor.external_data.add(key=key, value=str(value))
    content += data
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
