"""The little of protobuf's encoding that lets large tensors pass by the library uncopied."""

from collections.abc import Mapping
from typing import Any

Piece = Any  # bytes, or another buffer of single bytes
_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def read_varint(data: Any, at: int) -> tuple[int, int]:
    """The number, and the place after it."""
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def field(number: int, pieces: list[Piece]) -> list[Piece]:
    """A field that holds bytes or a message."""
    return [_varint(number << 3 | _SIZED) + _varint(sum(map(len, pieces))), *pieces]


def spliced(message: bytes, mark: bytes, contents: Mapping[bytes, list[Piece]]) -> list[Piece]:
    """Replaces each inner message that is a key of `contents`. Only those keys hold the mark."""
    if message in contents:
        return contents[message]
    pieces, at, copied = [], 0, 0
    while at < len(message):
        start = at
        key, at = read_varint(message, at)
        if key & 7 == _VARINT:
            _, at = read_varint(message, at)
        elif key & 7 != _SIZED:
            at += _FIXED_SIZES.get(key & 7, 0)
        else:
            size, at = read_varint(message, at)
            inner, at = message[at : at + size], at + size
            if mark in inner:
                pieces += [message[copied:start], *field(key >> 3, spliced(inner, mark, contents))]
                copied = at
    return [*pieces, message[copied:]]
