"""Swaps torch.nn's recurrent modules for ours."""

import copy
import warnings
import weakref
from typing import Any

import torch
from torch.nn.utils import parametrize

from torch_ext import nn

_REPLACEMENTS: dict[type, Any] = {torch.nn.GRU: nn.GRU, torch.nn.LSTM: nn.LSTM}
_CUDNN_BOOKKEEPING = ("_flat_weights", "_flat_weights_names", "_flat_weight_refs", "_all_weights")


def convert(model: torch.nn.Module) -> torch.nn.Module:
    """Replaces every torch.nn.GRU and LSTM in `model`, in place, and returns it.

    The replacements hold the same Parameter objects, so an existing optimizer keeps working, and
    the same hooks and parametrizations. If `model` is itself one of the two, its replacement is
    returned.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    replaced: dict[torch.nn.Module, torch.nn.Module] = {}

    def visit(module: torch.nn.Module) -> torch.nn.Module:
        if module not in replaced:
            replaced[module] = result = _replacement(module)
            for name, child in list(result._modules.items()):
                if child is not None:
                    result._modules[name] = visit(child)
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
    result = _REPLACEMENTS[original](
        module.input_size,
        module.hidden_size,
        module.num_layers,
        module.bias,
        module.batch_first,
        bidirectional=module.bidirectional,
        device="meta",
        **({"proj_size": module.proj_size} if module.proj_size else {}),
    )
    for name, value in vars(module).items():
        if name not in _CUDNN_BOOKKEEPING:
            # The tables of hooks are shared, because their handles point at them.
            own = isinstance(value, (dict, set)) and "hook" not in name
            vars(result)[name] = copy.copy(value) if own else value
    for hook in result._load_state_dict_pre_hooks.values():
        if hook.with_module:
            hook.module = weakref.ref(result)
    if parametrize.is_parametrized(module):
        # Parametrized weights are properties of a class made for that one module.
        result.__class__ = type(type(module).__name__, (type(result),), dict(vars(type(module))))
    return result
