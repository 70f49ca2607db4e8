"""Makes a copy of a model whose layers are frozen."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from torch_ext import _compat, nn
from torch_ext._convert import convert_and_count
from torch_ext.frozen._layer import FrozenLayer, frozen_class
from torch_ext.frozen._packing import DTYPES, MAX_INT8_DEPTH, PackedMatrix
from torch_ext.nn._stack import RecurrentStack

_NORMS = (parametrizations.__name__, SpectralNorm.__module__)


def freeze(model: torch.nn.Module, dtype: torch.dtype = torch.float32) -> Any:
    """A copy of a model or a layer for inference on the CPU, in float32 and in eval mode.

    Its GRU, LSTM, RNN and SVDF layers, ours or torch.nn's, hold their matrices packed, in `dtype`:
    float32, bfloat16 or int8. They take and give float32, have no gradient, and can `stream`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(str, DTYPES))}, got {dtype!r}")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("model must have values to freeze, got parameters on the meta device")
    with torch.inference_mode(False), torch.no_grad():
        result = convert_and_count(_copy(model), "freeze")[0].cpu().float().eval()
        for parameter in result.parameters():  # a scripted model has no requires_grad_
            parameter.requires_grad, parameter.grad = False, None
        layers = [each for each in result.modules() if isinstance(each, (RecurrentStack, nn.SVDF))]
        for layer in layers:
            _freeze_layer(layer, dtype)
    if not layers:
        warnings.warn("freeze found no GRU, LSTM, RNN or SVDF layer that it can pack", stacklevel=2)
    return result


def _copy(model: torch.nn.Module) -> torch.nn.Module:
    """Pruning and weight_norm leave computed weights behind, which deepcopy refuses."""
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for held in vars(module).values()
        for value in (held if isinstance(held, list) else [held])
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, computed)


def _remove_weight_hooks(layer: torch.nn.Module) -> None:
    """Those of pruning and the norms. The user's own stay."""
    hooks = _compat.forward_pre_hooks(layer)
    for key, hook in list(hooks.items()):
        if isinstance(hook, (WeightNorm, SpectralNorm, prune.BasePruningMethod)):
            hook.remove(layer)  # leaves the weight that it computes
            del hooks[key]
    # Their hooks for state dicts look for keys that are gone, and weight_norm's cannot be pickled.
    for table in _compat.state_dict_hooks(layer):
        for key, hook in list(table.items()):
            if getattr(getattr(hook, "hook", hook), "__module__", None) in _NORMS:
                del table[key]


def _freeze_layer(layer: Any, dtype: torch.dtype) -> None:
    _remove_weight_hooks(layer)
    names = [name for own in layer._layer_names for name in own if name]
    names = [name for name in names if getattr(layer, name) is not None]
    frozen = {name: _frozen_weight(layer, name, dtype) for name in names}

    if isinstance(layer, FrozenLayer):
        unfrozen = layer._unfrozen
    else:
        unfrozen = parametrize.type_before_parametrizations(layer)
    # Not by remove_parametrizations, which would edit the class that the original shares.
    if parametrize.is_parametrized(layer):
        vars(layer).update({name: getattr(layer, name) for name in layer.parametrizations})
        del layer.parametrizations
    for name in names:
        for table in (_compat.own_parameters(layer), _compat.own_buffers(layer), vars(layer)):
            table.pop(name, None)
    for name in unfrozen._defaults():
        if isinstance(vars(layer).get(name), list):  # which could be edited behind the stack's back
            vars(layer)[name] = tuple(vars(layer)[name])
    vars(layer).update(_frozen=frozen, frozen_dtype=dtype)
    layer.__class__ = frozen_class(unfrozen)
    layer._prepare()


def _frozen_weight(layer: Any, name: str, dtype: torch.dtype) -> PackedMatrix | Tensor:
    weight = getattr(layer, name).detach().to("cpu", torch.float32)
    if weight.dim() != 2 or name == "weights_time":  # an SVDF's filter is no matrix product
        return weight.clone(memory_format=torch.contiguous_format)
    if dtype == torch.int8 and weight.shape[1] > MAX_INT8_DEPTH:
        raise ValueError(
            f"{name} may have at most {MAX_INT8_DEPTH} columns in int8, got {weight.shape[1]}"
        )
    return PackedMatrix(weight, dtype, layer.rank if isinstance(layer, nn.SVDF) else 1)
