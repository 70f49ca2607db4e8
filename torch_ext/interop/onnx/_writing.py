"""Saves a copy of an ONNX file with new values, so that no failure leaves a model broken."""

import functools
import itertools
import operator
import os
import stat
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy
import onnx
from onnx import TensorProto, helper

from torch_ext.interop._files import replace
from torch_ext.interop.onnx._external import data_files_of, other_models
from torch_ext.interop.onnx._file import MAX_BYTES, VALUE_FIELDS, File
from torch_ext.interop.onnx._protos import numbers_in, tensors_in
from torch_ext.interop.onnx._wire import Piece, field, spliced

_ALIGNMENT = 64
Arrays = Mapping[int, Any]  # new values, by `number_of`


def write(file: File, arrays: Arrays, path: Path) -> None:
    """External tensors stay external, in one file named after the new model.

    Only the model's own file can be replaced in one step. So data never goes to a file that a
    model uses: if the old destination uses it, the new one moves in under a spare name first.
    """
    path = path.resolve()
    if path in file.data_files:
        raise ValueError(f"destination must leave the source's data alone, got {path}")
    if not file.data_files:
        replace(path, _model(file, arrays, ""), "destination")
        return
    own, names = data_files_of(path), _data_names(file, path)
    modes = [stat.S_IMODE(each.stat().st_mode) for each in own or [path] if each.exists()]
    mode = functools.reduce(operator.and_, modes) if modes else None
    stages = [final := next(names)]
    if final in own:
        stages.insert(0, next(name for name in names if name not in own))
    try:
        for data_file in stages:
            model = _model(file, arrays, data_file.name)
            replace(data_file, _data(file, arrays), "destination", mode)
            replace(path, model, "destination")
    finally:
        for unused in set(stages) - data_files_of(path):
            unused.unlink(missing_ok=True)


def _data_names(file: File, path: Path) -> Iterator[Path]:
    """Those that no model uses, unless it is the one at `path`."""

    @functools.cache
    def taken() -> set[Path]:
        used = set() if file.path.resolve() == path else file.data_files
        return used.union(*map(data_files_of, other_models(path)))

    for number in itertools.count():
        name = path.with_name(f"{path.name}.{number}.data" if number else f"{path.name}.data")
        if not os.path.lexists(name) or (
            name.is_file() and not name.is_symlink() and name not in taken()
        ):
            yield name


def _bytes(array: Any) -> Piece:
    return numpy.ascontiguousarray(array).reshape(-1).view("uint8")


def _layout(file: File, arrays: Arrays) -> dict[int, tuple[int, int]]:
    """Each external tensor's offset and length."""
    places, end = {}, 0
    for number, extent in enumerate(file.extents):
        if extent:
            length = arrays[number].nbytes if number in arrays else extent.length
            places[number] = (end + -end % _ALIGNMENT, length)
            end = sum(places[number])
    return places


def _data(file: File, arrays: Arrays) -> Iterator[Piece]:
    end = 0
    for number, (offset, length) in _layout(file, arrays).items():
        yield bytes(offset - end)
        extent: Any = file.extents[number]
        yield _bytes(arrays[number]) if number in arrays else extent.read()
        end = offset + length


def _model(file: File, arrays: Arrays, location: str) -> list[Piece]:
    model, layout = onnx.load_model_from_string(file.outline), _layout(file, arrays)
    mark, contents = uuid.uuid4().hex, {}
    for number, attribute in enumerate(numbers_in(model), len(file.extents)):
        if number in arrays:
            new = helper.make_attribute(attribute.name, arrays[number].tolist())
            attribute.ClearField("floats")
            attribute.ClearField("ints")
            attribute.MergeFrom(new)
    for number, tensor in enumerate(tensors_in(model)):
        if number in layout:
            tensor.ClearField("external_data")
            entries = zip(
                ("location", "offset", "length"), (location, *layout[number]), strict=True
            )
            for key, value in entries:
                tensor.external_data.add(key=key, value=str(value))
        elif content := _content(file, arrays, number, tensor):
            tensor.CopyFrom(TensorProto(name=f"{mark}{number}"))
            contents[tensor.SerializeToString()] = content
    pieces = spliced(model.SerializeToString(), mark.encode(), contents)
    if (size := sum(map(len, pieces))) > MAX_BYTES:
        raise ValueError(f"destination must be under 2 GiB, but would have {size:,} bytes")
    return pieces


def _content(file: File, arrays: Arrays, number: int, tensor: Any) -> list[Piece]:
    """The whole tensor, unless the outline has it right already."""
    if number not in arrays and number not in file.raw:
        return [file.typed[number]] if number in file.typed else []
    for name in VALUE_FIELDS:
        tensor.ClearField(name)
    data = _bytes(arrays[number]) if number in arrays else file.raw[number]
    return [tensor.SerializeToString(), *field(TensorProto.RAW_DATA_FIELD_NUMBER, [data])]
