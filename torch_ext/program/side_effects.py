"""Finds what a call of a cell changes in the cell, and puts it back."""

import copy
import random
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch

from torch_ext import _compat
from torch_ext._globals import is_users_class

_MISSING: Any = object()
_CONTAINERS = (dict, list, set, deque)
_PLAIN = (bool, int, float, str)


class Attribute(NamedTuple):
    """Of the cell's submodule with that name."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}".lstrip(".")

    def read(self, cell: torch.nn.Module) -> Any:
        return self._table(cell).get(self.name, _MISSING)

    def write(self, cell: torch.nn.Module, value: Any) -> None:
        if value is _MISSING:
            self._table(cell).pop(self.name, None)
        else:
            self._table(cell)[self.name] = value

    def _table(self, cell: torch.nn.Module) -> dict[str, Any]:
        module = cell.get_submodule(self.module)
        return next((each for each in _tables(module) if self.name in each), vars(module))


def _tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    tables = vars(module), _compat.own_buffers(module), _compat.own_parameters(module)
    return [table for table in tables if isinstance(table, dict)]  # TorchScript's are not


def _contents(value: Any) -> Any:
    """The mutable part of a container, or of an object that holds settings or counts."""
    if isinstance(value, _CONTAINERS):
        return value
    is_plain = isinstance(value, (SimpleNamespace, Namespace)) or is_users_class(type(value))
    is_plain = is_plain and not isinstance(value, (type, torch.Tensor, torch.nn.Module))
    return getattr(value, "__dict__", None) if is_plain else None


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, _PLAIN) and bool(old == new))


def _is_alike(old: Any, new: Any) -> bool:
    """Tensors and other objects pass for each other, since recording follows their use."""
    if isinstance(old, _PLAIN) or isinstance(new, _PLAIN):
        return _is_same(old, new)
    if isinstance(old, (tuple, *_CONTAINERS)) and type(old) is type(new):
        return len(old) == len(new) and all(map(_is_alike, _items(old), _items(new)))
    return True


def _generators() -> Any:
    _, key, *rest = numpy.random.get_state()
    return random.getstate(), key.tobytes(), rest


class Snapshot:
    def __init__(self, cell: torch.nn.Module) -> None:
        self._generators = _generators()
        self._tables: list[tuple[str, dict[str, Any], dict[str, Any]]] = []
        self._containers: list[tuple[Attribute, Any, Any]] = []
        for path, module in cell.named_modules():
            tables = _tables(module)
            self._tables += [(path, table, dict(table)) for table in tables]
            for name, value in vars(module).items():
                contents = _contents(value)
                if contents is not None and not any(contents is table for table in tables):
                    self._containers.append((Attribute(path, name), contents, copy.copy(contents)))

    def drew_in_python(self) -> bool:
        return bool(_generators() != self._generators)

    def _assignments(self) -> Iterator[tuple[Attribute, Any, Any]]:
        for path, table, before in self._tables:
            for name in table.keys() | before.keys():
                old, new = before.get(name, _MISSING), table.get(name, _MISSING)
                if not _is_same(old, new):
                    yield Attribute(path, name), old, new

    def _edits(self) -> Iterator[tuple[Attribute, Any, Any]]:
        for attribute, now, before in self._containers:
            if len(now) != len(before) or not all(map(_is_same, _items(now), _items(before))):
                yield attribute, before, now

    def assigned(self) -> list[Attribute]:
        return [attribute for attribute, _, _ in self._assignments()]

    def first_state(self) -> Attribute | None:
        """An attribute that was edited in place, or whose numbers or length have moved on."""
        moved = (name for name, old, new in self._assignments() if not _is_alike(old, new))
        return next(moved, None) or next((name for name, _, _ in self._edits()), None)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: Any) -> None:
        """Puts the cell back as it was."""
        pairs = [(table, before) for _, table, before in self._tables] if self.assigned() else []
        for container, before in pairs + [(now, before) for _, before, now in self._edits()]:
            container.clear()
            (container.update if isinstance(container, (dict, set)) else container.extend)(before)
