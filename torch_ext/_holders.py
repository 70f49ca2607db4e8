"""Finds and replaces what a model holds besides its children, at any depth of its attributes."""

import contextlib
import gc
import logging
import operator
from collections.abc import Callable
from functools import partial
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext._globals import global_members, read_by_code

# What these refer to is the rest of the program, or of the training.
_OUTSIDE = (type, ModuleType, FrameType, logging.Logger, torch.optim.Optimizer)


def held_by(root: Any, through_code: bool = False) -> tuple[list[Any], dict[int, list[int]]]:
    """Every object that `root` leads to, and for each one's id the ids of those that hold it."""
    found, holders = [root], {id(root): list[int]()}
    for holder in found:
        parts = parts_of(holder) + (read_by_code(holder) if through_code else [])
        for part in filter(gc.is_tracked, parts):
            if id(part) not in holders:
                found.append(part)
            holders.setdefault(id(part), []).append(id(holder))
    return found, holders


def parts_of(value: Any) -> list[Any]:
    # By type, since isinstance fails on a proxy whose object is gone.
    kind = type(value)
    if issubclass(kind, _OUTSIDE):
        return []
    if issubclass(kind, Tensor):
        return list(vars(value).values())
    if kind is FunctionType:
        own = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        return own + list(global_members(value).values())
    return gc.get_referents(value)


def memory_of(value: Any) -> int:
    """The same number for all tensors that share their elements, and else an object's id."""
    is_dense = type(value) in (Tensor, torch.nn.Parameter) and _compat.has_storage(value)
    return (is_dense and value.untyped_storage().data_ptr()) or id(value)


def changed(value: Any, change: Callable[[Any], Any]) -> Any:
    """change(value), or a tuple of its items so changed."""
    if type(value) is not tuple:
        return change(value)
    items = tuple(changed(item, change) for item in value)
    return value if all(map(operator.is_, items, value)) else items


def change_in(holder: Any, change: Callable[[Any], Any]) -> None:
    """Applies `change` to its own items, attributes or arguments, in place."""
    kind = type(holder)
    if issubclass(kind, (dict, list)):
        for key, item in [*(dict.items(holder) if issubclass(kind, dict) else enumerate(holder))]:
            if (new := changed(item, change)) is not item:
                holder[key] = new
    elif kind is CellType and holder != CellType():
        holder.cell_contents = changed(holder.cell_contents, change)
    elif kind is partial:
        change_in(holder.keywords, change)
        function, args = changed((holder.func, holder.args), change)
        partial.__setstate__(holder, (function, args, holder.keywords, vars(holder)))  # type: ignore[attr-defined]
    if kind.__dictoffset__ and not issubclass(kind, _OUTSIDE):
        with contextlib.suppress(AttributeError):  # some built-in types hide theirs
            change_in(object.__getattribute__(holder, "__dict__"), change)
