"""Swaps torch.nn's recurrent modules for ours, and back."""

import copy
import functools
import operator
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping
from types import MethodType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from torch_ext import _compat, nn
from torch_ext._activations import encode
from torch_ext.cells import CELLS
from torch_ext.nn._layer import Layer

_OURS: dict[type, Any] = {
    getattr(torch.nn, name): getattr(nn, name)
    for cell in CELLS.values()
    for name in (cell.module, f"{cell.module}Cell")
}
_THEIRS: dict[type, Any] = {ours: theirs for theirs, ours in _OURS.items()}


def convert(model: Module) -> Module:
    """Replaces every recurrent layer and cell of torch.nn in `model`, in place, and returns it.

    The replacements hold the same Parameter objects, so an existing optimizer keeps working, and
    the same hooks and parametrizations. If `model` is itself such a layer, its replacement is
    returned. It warns about each layer that it has to leave, and if it replaced none.
    """
    result, count = convert_and_count(model, "convert")
    if not count:
        name = type(model).__name__
        message = f"convert changed nothing: {name} has no layer of torch.nn that it can replace"
        warnings.warn(message, stacklevel=2)
    return result


def convert_and_count(model: Module, caller: str) -> tuple[Module, int]:
    replacements, left = _plan(model, _OURS, _to_ours)
    for name, reason in left:
        warnings.warn(f"{caller} left {name} as it is: {reason}", stacklevel=3)
    return _swap(model, replacements), len(replacements)


def revert(model: Module) -> Module:
    """The inverse of `convert`: replaces our layers and cells with torch.nn's, in place.

    They hold the same Parameter objects, hooks and parametrizations. If a layer has an option that
    torch.nn cannot express, a ValueError names it and the model stays as it was.
    """
    replacements, left = _plan(model, {**_THEIRS, Layer: None}, _to_theirs)
    if left:
        raise ValueError("; ".join(f"cannot revert {name}: {reason}" for name, reason in left))
    return _swap(model, replacements)


def _plan(
    model: Module, kinds: Collection[type], replace: Callable[[Any, type], Module | str]
) -> tuple[dict[Module, Module], list[tuple[str, str]]]:
    """The replacement of each module of those kinds, and why any has none. Changes nothing."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    replacements, left, names = {}, [], {kind.__name__ for kind in kinds}
    for path, module in model.named_modules():
        kind = parametrize.type_before_parametrizations(module)
        scripted = isinstance(module, torch.jit.ScriptModule)
        name = module.original_name if scripted else kind.__name__
        result: Module | str
        if scripted and name in names:
            result = "it is scripted or traced"
        elif isinstance(module, tuple(kinds)):
            result = _why_bound(module, model) or replace(module, kind)
        else:
            continue
        if isinstance(result, str):
            left.append((name, f"{result} (at {path!r})" if path else result))
        else:
            replacements[module] = result
    return replacements, left


def _why_bound(module: Any, model: Module) -> str | None:
    """A wrapper goes on calling the module that it was made for, which `eval()` would not reach."""
    if _compat.is_compiled(module, model):
        return "it is already compiled"
    for name in _own_methods(module):
        if vars(module)[name] != getattr(type(module), name).__get__(module):
            return f"its {name} was replaced on the instance"
    return None


def _own_methods(module: Module) -> list[str]:
    """The methods that the instance hides. A hook that was removed may leave the original there."""
    methods = (name for name in vars(module) if callable(getattr(type(module), name, None)))
    return [name for name in methods if hasattr(getattr(type(module), name), "__get__")]


def _to_ours(module: Any, kind: type) -> Module | str:
    if kind not in _OURS:
        return "a subclass may differ"
    if any(parameter.is_complex() for parameter in module.parameters()):
        return "the kernels have no complex types"
    shared, extra = _settings(_OURS[kind])
    for name, default in extra.items():
        if getattr(module, name, default) is not default:
            return f"its attribute {name} would be taken for our option of that name"
    try:
        result = _rebuilt(module, _OURS[kind], shared, _compat.CUDNN_BOOKKEEPING)
    except (TypeError, ValueError) as error:  # torch.nn checks some of its arguments less
        return str(error)
    if isinstance(module, torch.nn.RNNBase) and module.mode != result.mode:
        return f"it runs as mode={module.mode!r}, but its settings say {result.mode!r}"
    return result


def _to_theirs(module: Any, kind: type) -> Module | str:
    if hasattr(module, "frozen_dtype"):
        return "it is frozen, and has no parameters"
    if kind not in _THEIRS:
        subclass = isinstance(module, tuple(_THEIRS))
        return "a subclass may differ" if subclass else "torch.nn has no such layer"
    shared, extra = _settings(kind)
    if used := [name for name, default in extra.items() if not _is_neutral(module, name, default)]:
        return "torch.nn has no " + ", ".join(f"{name}={getattr(module, name)!r}" for name in used)
    if module.proj_size >= module.hidden_size:
        return f"torch.nn needs proj_size below hidden_size, got proj_size={module.proj_size}"
    result = _rebuilt(module, _THEIRS[kind], shared, [*extra, "_layer_names"])
    if isinstance(result, torch.nn.RNNBase):
        _compat.init_flat_weights(result)
    return result


@functools.cache
def _settings(ours: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The defaults of the settings that torch.nn's namesake keeps too, and of the others."""
    known, defaults = vars(_THEIRS[ours](1, 1, device="meta")), ours._defaults()
    shared = {name: default for name, default in defaults.items() if name in known}
    return shared, {name: default for name, default in defaults.items() if name not in known}


def _is_neutral(module: Any, name: str, default: Any) -> bool:
    """Whether a setting is its default, perhaps spelled out."""
    value, usual = getattr(module, name), module._cell.activations
    if name == "activations" and value is not None:
        return encode(value, len(usual), 2) == encode(usual, len(usual), 2)
    parts = value if isinstance(value, (tuple, list)) else [value]
    return all(part == default or not (part or default) for part in parts)


def _rebuilt(module: Any, kind: Any, defaults: Mapping[str, Any], dropped: Collection[str]) -> Any:
    settings = {n: getattr(module, n) for n in defaults if getattr(module, n) != defaults[n]}
    settings.pop("dropout", None)  # it comes with the other attributes, which spares a warning
    result = kind(**settings, device="meta")
    for name in vars(module).keys() - {"mode", *dropped, *_own_methods(module)}:
        value = vars(module)[name]
        # The tables of hooks are shared, because their handles point at them.
        own = isinstance(value, (dict, set)) and "hook" not in name
        vars(result)[name] = copy.copy(value) if own else value
    if parametrize.is_parametrized(module):
        # Parametrized weights are properties of a class made for that one module.
        result.__class__ = type(type(module).__name__, (kind,), dict(vars(type(module))))
    return result


def _swap(model: Module, replacements: Mapping[Module, Module]) -> Module:
    # By id and type, since a model may hold anything, such as a proxy whose object is gone.
    by_id, seen = {id(old): new for old, new in replacements.items()}, set()

    def redirected(value: Any) -> Any:
        """Not children alone: an old layer that a list still held would run on, beyond `eval()`."""
        kind = type(value)
        if kind is MethodType and id(value.__self__) in by_id:
            return getattr(by_id[id(value.__self__)], value.__name__, value)
        if kind is tuple:
            items = tuple(map(redirected, value))
            return value if all(map(operator.is_, items, value)) else items
        if issubclass(kind, (dict, list)) and id(value) not in seen:
            seen.add(id(value))
            for key, item in [*(dict.items(value) if issubclass(kind, dict) else enumerate(value))]:
                if (new := redirected(item)) is not item:
                    value[key] = new
        return by_id.get(id(value), value)

    for module in [*(m for m in model.modules() if m not in replacements), *replacements.values()]:
        redirected(vars(module))
    for result in replacements.values():
        for hook in _compat.load_hooks(result):
            hook.module = weakref.ref(result)
    return replacements.get(model, model)
