"""Swaps torch.nn's recurrent modules for ours."""

import copy
import warnings
import weakref
from typing import Any

import torch
from torch.nn.utils import parametrize

from torch_ext import _compat, nn
from torch_ext.cells import CELLS

_REPLACEMENTS: dict[type, Any] = {
    getattr(torch.nn, name): getattr(nn, name)
    for cell in CELLS.values()
    for name in (cell.module, f"{cell.module}Cell")
}
_CUDNN_BOOKKEEPING = ("_flat_weights", "_flat_weights_names", "_flat_weight_refs", "_all_weights")


def convert(model: torch.nn.Module) -> torch.nn.Module:
    """Replaces every recurrent layer of torch.nn in `model`, in place, and returns it.

    The replacements hold the same Parameter objects, so an existing optimizer keeps working, and
    the same hooks and parametrizations. If `model` is itself such a layer, its replacement is
    returned.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    replaced: dict[torch.nn.Module, torch.nn.Module] = {}

    def visit(module: torch.nn.Module) -> torch.nn.Module:
        if module not in replaced:
            replaced[module] = result = _replacement(module)
            for name, child in list(_compat.children(result).items()):
                if child is not None:
                    _compat.children(result)[name] = visit(child)
        return replaced[module]

    converted = visit(model)
    for module in replaced.values():
        if isinstance(module, tuple(_REPLACEMENTS)):
            name = type(module).__name__
            warnings.warn(f"convert left {name} as it is: a subclass may differ", stacklevel=2)
    return converted


def _replacement(module: Any) -> torch.nn.Module:
    original = parametrize.type_before_parametrizations(module)
    if original not in _REPLACEMENTS:
        return module
    ours = _REPLACEMENTS[original]
    # Dropout comes with the other attributes, which spares a second warning about it.
    names = [name for name in ours._defaults() if name in vars(module) and name != "dropout"]
    result = ours(**{name: getattr(module, name) for name in names}, device="meta")
    for name, value in vars(module).items():
        if name not in _CUDNN_BOOKKEEPING:
            # The tables of hooks are shared, because their handles point at them.
            own = isinstance(value, (dict, set)) and "hook" not in name
            vars(result)[name] = copy.copy(value) if own else value
    for hook in _compat.load_hooks(result):
        hook.module = weakref.ref(result)
    if parametrize.is_parametrized(module):
        # Parametrized weights are properties of a class made for that one module.
        result.__class__ = type(type(module).__name__, (type(result),), dict(vars(type(module))))
    return result
