"""Notices a change to anything that a frozen cell's step can read, without calling the cell."""

import gc
from collections import deque
from collections.abc import Iterator
from operator import getitem, is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import Module

from torch_ext import _compat
from torch_ext._compat import version
from torch_ext._globals import is_users_class, is_users_function, names_in
from torch_ext._holders import parts_of
from torch_ext.frozen._base import FrozenLayer

_CONTAINERS = (dict, list, set, deque, CellType)
_TORCH_S_ATTRIBUTES = vars(Module()).keys()


class Watch:
    """A stream asks at every frame, so it looks only where a change could come from.

    A frozen module counts each assignment to it, and its weights change only through their buffers.
    All else is compared with what it was: containers by their items, and arrays by their values.
    """

    def __init__(self, layer: Module) -> None:
        self._holders: list[Any] = _compat.forward_hook_tables(layer)[2:]
        self._attributes: list[dict[str, Any]] = []  # of the frozen modules
        self._buffers: list[Tensor] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._arrays: list[tuple[numpy.ndarray, bytes]] = []
        self._tables: list[Any] = []  # with the names of global variables and class attributes
        self._names: list[str] = []
        self._unread: dict[type, set[str]] = {}  # other classes' attributes that no code names yet
        self._named = {"forward", "__call__"}
        seen: dict[int, Any] = {}
        found = [layer]
        while found:
            for value in found:
                if id(value) not in seen:
                    seen[id(value)] = value
                    found += self._add(value)
            found = list(self._add_class_attributes())
        self._items, self._versions = self._read(), list(map(version, self._buffers))
        # An equal number will do, but not an equal container, whose later changes we would miss.
        watched = {*map(id, self._holders), *(id(x) for x, _ in (*self._tensors, *self._arrays))}
        self._places = [place for place, item in enumerate(self._items) if id(item) in watched]
        self._assignments = FrozenLayer._assignments[0]
        self._assigned = gc.get_referents(*self._attributes)

    def holds(self) -> bool:
        before = self._items
        try:
            if (items := self._read()) != before:
                return False
        except (KeyError, RuntimeError, ValueError):  # a name is gone, or an array was replaced
            return False
        for place in self._places:
            if items[place] is not before[place]:
                return False
        if (count := FrozenLayer._assignments[0]) != self._assignments:
            items = gc.get_referents(*self._attributes)
            if len(items) != len(self._assigned) or not all(map(is_, items, self._assigned)):
                return False
            self._assignments = count
        for tensor, values in self._tensors:
            if tensor.dtype != values.dtype or not _has_values(tensor, values):
                return False
        for array, memory in self._arrays:
            if array.tobytes() != memory:
                return False
        return list(map(version, self._buffers)) == self._versions

    def _read(self) -> list[Any]:
        items = gc.get_referents(*self._holders)
        items += map(getitem, self._tables, self._names)
        return items

    def _add(self, value: Any) -> Iterator[Any]:
        """Gives what it leads to."""
        kind = type(value)
        if issubclass(kind, Module):
            yield from self._add_module(value)
        elif issubclass(kind, Tensor):
            if not value.is_meta and value.layout == torch.strided and not value.is_nested:
                self._tensors.append((value, value.detach().clone()))
        elif issubclass(kind, numpy.ndarray):
            self._arrays.append((value, value.tobytes()))
        elif kind is FunctionType:
            if is_users_function(value):
                self._named |= (names := names_in(value))
                yield from self._add_names(value.__globals__, names)
                yield from (value.__closure__, value.__defaults__, value.__kwdefaults__)
            yield getattr(value, "__wrapped__", None)
        elif issubclass(kind, type):
            for base in filter(is_users_class, value.__mro__):
                self._unread.setdefault(base, set(vars(base)))
        elif (parts := parts_of(value)) or issubclass(kind, _CONTAINERS):
            if kind not in (tuple, frozenset, MethodType):
                self._holders.append(value)
            yield from parts  # an object's class is among them

    def _add_class_attributes(self) -> Iterator[Any]:
        for kind, unread in self._unread.items():
            yield from self._add_names(vars(kind), unread & self._named)
            unread -= self._named

    def _add_module(self, module: Module) -> Iterator[Any]:
        own, parameters = vars(module), _compat.own_parameters(module)
        buffers, children = _compat.own_buffers(module), _compat.own_children(module)
        self._holders += [parameters, buffers, children]
        yield from (*children.values(), *_compat.forward_hook_tables(module)[:2])
        apart, bookkeeping = [], {*_TORCH_S_ATTRIBUTES, "_layer_names"}
        if isinstance(module, FrozenLayer):
            self._attributes.append(own)
            apart, bookkeeping = module._kept_apart(), bookkeeping | module._BOOKKEEPING
            for memory in (buffers[name] for name in apart if name in buffers):
                if memory.is_inference():  # it has no version
                    yield memory
                else:
                    self._buffers.append(memory)
            yield from (tied for tied, _ in module._tied.values())
        else:
            self._holders.append(own)
        yield from (each for name, each in own.items() if name not in bookkeeping)
        yield from (each for name, each in (parameters | buffers).items() if name not in apart)
        for kind in filter(is_users_class, type(module).__mro__):
            yield from self._add_names(vars(kind), [n for n in vars(kind) if n[:2] != "__"])

    def _add_names(self, table: Any, names: Any) -> Iterator[Any]:
        for name in names:
            if name in table and not isinstance(table[name], ModuleType):
                self._tables.append(table)
                self._names.append(name)
                yield table[name]


def _has_values(tensor: Tensor, values: Tensor) -> bool:
    if torch.equal(tensor, values):
        return True
    return tensor.shape == values.shape and torch.allclose(tensor, values, 0, 0, equal_nan=True)
