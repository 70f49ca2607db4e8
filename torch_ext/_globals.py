"""What a model's code reads from global variables."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

_LIBRARIES = {"torch", "torch_ext", "numpy", *sys.stdlib_module_names}


def global_members(function: Any) -> dict[str, Any]:
    """The modules and tensors among the global variables that a function reads."""
    return _read(function, lambda value: issubclass(type(value), (torch.nn.Module, torch.Tensor)))


def read_by_code(value: Any) -> list[Any]:
    """A user's function gives all the globals that it reads, and a module the methods it runs."""
    if type(value) is FunctionType and is_users_function(value):
        return list(_read(value, lambda _: True).values())
    if not issubclass(type(value), torch.nn.Module):
        return []
    methods, names = [], ["forward", "__call__"]
    for name in names:
        for kind in type(value).__mro__:
            method = vars(kind).get(name)
            method = method.fget if type(method) is property else method
            if type(method) is FunctionType and is_users_function(inner := inspect.unwrap(method)):
                methods.append(inner)
                names += names_in(inner) - {*names}
    return methods


def is_users_class(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] not in _LIBRARIES


def names_in(function: FunctionType) -> set[str]:
    """The globals and attributes that it names, in its comprehensions and inner functions too."""
    return {name for code in _with_inner(function) for name in code.co_names}


def is_users_function(function: Any) -> bool:
    return (
        type(function) is FunctionType
        and str(function.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES
    )


def _read(function: Any, is_wanted: Callable[[Any], bool]) -> dict[str, Any]:
    known, found = function.__globals__, dict[str, Any]()
    for code in _with_inner(function):
        # Attributes are among these names too, but most code has none and need not be read.
        if names := {name for name in code.co_names if name in known and is_wanted(known[name])}:
            loads = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
            found |= {name: known[name] for name in names & loads}
    return found


def _with_inner(function: Any) -> Iterator[CodeType]:
    codes = [function.__code__]
    for code in codes:
        yield code
        codes += [each for each in code.co_consts if type(each) is CodeType]
