"""Turns torch.nn's recurrent modules into ours, and back.

A layer stays the same object and changes its class, so whatever holds it follows.
"""

import copy
import functools
import inspect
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
from torch_ext._holders import change_in, held_by
from torch_ext.nn._layer import Layer

_OURS: dict[type, Any] = {
    getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__ if hasattr(torch.nn, name)
}
_THEIRS: dict[type, Any] = {ours: theirs for theirs, ours in _OURS.items()}

# For each layer, a blank one of its new class on the meta device.
Blanks = dict[Module, Module]


def convert(model: Module) -> Module:
    """Turns every recurrent layer and cell of torch.nn in `model` into ours, and returns it.

    The layers stay the same objects, with their Parameters, hooks and parametrizations, so an
    existing optimizer keeps working. If `model` is itself such a layer, it is left alone and a
    replacement is returned. It warns about each layer that stays on torch's kernels.
    """
    blanks, left = plan_conversion(model)
    for name, reason in left:
        warnings.warn(f"convert left {name} as it is: {reason}", stacklevel=2)
    return change_classes(_with_stand_in_if_bare(model, blanks), blanks)


def revert(model: Module) -> Module:
    """The inverse of `convert`: turns our layers and cells into torch.nn's, in place.

    They keep their Parameter objects, hooks and parametrizations. If a layer has an option that
    torch.nn cannot express, a ValueError names it and the model stays as it was.
    """
    blanks, left = _plan(model, {**_THEIRS, Layer: None}, _to_theirs)
    if left:
        raise ValueError("; ".join(f"cannot revert {name}: {reason}" for name, reason in left))
    return change_classes(_with_stand_in_if_bare(model, blanks), blanks)


def plan_conversion(
    model: Module, unreported: Collection[Module] = ()
) -> tuple[Blanks, list[tuple[str, str]]]:
    return _plan(model, _OURS, _to_ours, unreported)


def _plan(
    model: Module,
    kinds: Collection[type],
    blank_for: Callable[[Any, type], Module | str],
    unreported: Collection[Module] = (),
) -> tuple[Blanks, list[tuple[str, str]]]:
    """A blank for each module of those kinds, and why any has none. Changes nothing."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    blanks, left, names = {}, [], {kind.__name__ for kind in kinds}
    for path, module in model.named_modules():
        kind = parametrize.type_before_parametrizations(module)
        scripted = isinstance(module, torch.jit.ScriptModule)
        name = module.original_name if scripted else kind.__name__
        result: Module | str
        if scripted and name in names:
            result = "it is scripted or traced"
        elif isinstance(module, tuple(kinds)):
            result = blank_for(module, kind)
        else:
            continue
        if not isinstance(result, str):
            blanks[module] = result
        elif module not in unreported:
            left.append((name, f"{result} (at {path!r})" if path else result))
    return blanks, left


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
        result = _blank(module, _OURS[kind], shared)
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
    return _blank(module, _THEIRS[kind], shared)


@functools.cache
def _settings(ours: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The defaults of the settings that torch.nn's namesake keeps too, and of the others."""
    known, defaults = vars(_THEIRS[ours](1, 1, device="meta")), ours._SETTINGS
    shared = {name: default for name, default in defaults.items() if name in known}
    return shared, {name: default for name, default in defaults.items() if name not in known}


def _is_neutral(module: Any, name: str, default: Any) -> bool:
    """Whether a setting is its default, perhaps spelled out."""
    value, usual = getattr(module, name), module._cell.activations
    if name == "activations" and value is not None:
        return encode(value, len(usual), 2) == encode(usual, len(usual), 2)
    parts = value if isinstance(value, (tuple, list)) else [value]
    return all(part == default or not (part or default) for part in parts)


def _blank(module: Any, kind: Any, defaults: Mapping[str, Any]) -> Any:
    settings = {n: getattr(module, n) for n in defaults if getattr(module, n) != defaults[n]}
    settings.pop("dropout", None)  # the layer keeps its own, and this spares a warning
    return kind(**settings, device="meta")


def _with_stand_in_if_bare(model: Module, blanks: Blanks) -> Module:
    """A model that is itself a layer gets a stand-in, which shares its Parameters and hooks."""
    # What replaced a method would go on calling the layer that it was made for.
    if model not in blanks or any(_hides_a_method(model, name) for name in vars(model)):
        return model
    result = object.__new__(type(model))
    for name, value in _compat.uncompiled_attributes(model).items():
        if type(value) is MethodType and value.__self__ is model:
            value = MethodType(value.__func__, result)
        # The tables of hooks are shared, because their handles point at them.
        own = isinstance(value, (dict, set)) and "hook" not in name
        vars(result)[name] = copy.copy(value) if own else value
    for hook in _compat.load_hooks(result):
        hook.module = weakref.ref(result)
    blanks[result] = blanks.pop(model)
    return result


def _hides_a_method(module: Module, name: str) -> bool:
    """A hook that was removed may leave the class's own method on the instance."""
    method = getattr(type(module), name, None)
    return inspect.isfunction(method) and vars(module)[name] != MethodType(method, module)


def change_classes(model: Module, blanks: Blanks) -> Module:
    before = {id(layer): type(layer) for layer in blanks}
    for layer, blank in blanks.items():
        _become(layer, blank)

    def rebound(value: Any) -> Any:
        """A bound method holds a function of the old class."""
        if type(value) is not MethodType or id(layer := value.__self__) not in before:
            return value
        name = getattr(value.__func__, "__name__", "")
        if value.__func__ is not getattr(before[id(layer)], name, None):
            return value
        return MethodType(getattr(type(layer), name, value.__func__), layer)

    for holder in held_by(model)[0] if blanks else ():
        change_in(holder, rebound)
    return model


def _become(layer: Any, blank: Module) -> None:
    kind, old = type(blank), parametrize.type_before_parametrizations(layer)
    dropped = [*_settings(old)[1], "_layer_names"] if old in _THEIRS else _compat.CUDNN_BOOKKEEPING
    for name in ("mode", *dropped):
        vars(layer).pop(name, None)
    vars(layer).update(vars(blank) | vars(layer))
    if parametrize.is_parametrized(layer):
        # Parametrized weights are properties of a class made for that one module.
        kind = type(type(layer).__name__, (kind,), dict(vars(type(layer))))
    layer.__class__ = kind
    if isinstance(layer, torch.nn.RNNBase):
        _compat.init_flat_weights(layer)
