"""Makes a copy of a model whose layers are frozen."""

import warnings
from typing import Any

import torch
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from torch_ext import _compat
from torch_ext._convert import change_classes, plan_conversion
from torch_ext._holders import held_by, memory_of
from torch_ext.frozen._base import FrozenLayer, settings_of
from torch_ext.frozen._copy import independent_copy
from torch_ext.frozen._layer import RECURRENT, can_be_frozen, frozen_class
from torch_ext.frozen._linear import has_matrix, linears_to_pack
from torch_ext.frozen._packing import DTYPES
from torch_ext.frozen._recurrent import own_weights
from torch_ext.nn import Recurrent

_NORMS = (parametrizations.__name__, SpectralNorm.__module__)


def freeze(
    model: torch.nn.Module,
    dtype: torch.dtype = torch.float32,
    *,
    linear: torch.dtype | None = torch.float32,
) -> Any:
    """A copy of a model or a layer for inference on the CPU, in float32 and in eval mode.

    Its recurrent layers and one-step cells, ours or torch.nn's, hold their matrices packed. They
    take and give float32, have no gradient, and can `stream`.

    Args:
        dtype: of those matrices, and of all in a `Recurrent` layer: float32, bfloat16 or int8.
        linear: the same for the other `Linear` layers. None leaves them unpacked.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    choices = ", ".join(map(str, DTYPES))
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {choices}, got {dtype!r}")
    if linear is not None and linear not in DTYPES:
        raise ValueError(f"linear must be one of {choices} or None, got {linear!r}")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("model must have values to freeze, got parameters on the meta device")
    with torch.inference_mode(False), torch.no_grad():
        result = independent_copy(model)
        blanks, left = plan_conversion(result, _parts_of_steps(result))
        change_classes(result, blanks).cpu().float().eval()
        for parameter in result.parameters():  # a scripted model has no requires_grad_
            parameter.requires_grad, parameter.grad = False, None
        layers = _chosen(result, dtype, linear)
        _report(left, dtype in layers.values(), dtype)
        originals = [_freeze_layer(*each) for each in layers.items()]
        held = set(map(memory_of, held_by(result)[0]))
        for layer, own in zip(layers, originals, strict=True):
            tied = {name: (w, w.clone()) for name, w in own.items() if memory_of(w) in held}
            vars(layer)["_tied"] = tied
    return result


def _parts_of_steps(model: torch.nn.Module) -> dict[torch.nn.Module, None]:
    cells = [each.cell for each in model.modules() if isinstance(each, Recurrent)]
    return dict.fromkeys(part for cell in cells for part in cell.modules())


def _chosen(
    model: torch.nn.Module, dtype: torch.dtype, linear: torch.dtype | None
) -> dict[torch.nn.Module, torch.dtype]:
    """The modules to freeze, each with the dtype of its matrices."""
    chosen = dict.fromkeys(linears_to_pack(model, linear), linear) if linear else {}
    for part in _parts_of_steps(model):
        _fix_weights(part)
    for part in _parts_of_steps(model):  # now without the parametrizations
        if isinstance(part, torch.nn.Linear) and not has_matrix(part):
            continue
        if own_weights(part) and can_be_frozen(part) and not isinstance(part, torch.nn.RNNBase):
            chosen[part] = dtype
    return chosen | {each: dtype for each in model.modules() if isinstance(each, RECURRENT)}


def _report(left: list[tuple[str, str]], found: bool, dtype: torch.dtype) -> None:
    """A layer that is left gives the model's results in float32, which is no narrow dtype."""
    if dtype == torch.float32:
        for name, reason in left:
            warnings.warn(f"freeze left {name} as it is: {reason}", stacklevel=3)
    elif left:
        raise ValueError("; ".join(f"cannot freeze {name} in {dtype}: {why}" for name, why in left))
    elif not found:
        kinds = "a GRU, LSTM, RNN, SVDF or Recurrent layer or a cell"
        raise ValueError(f"model must have {kinds} to freeze in {dtype}")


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


def _fix_weights(layer: Any) -> None:
    """Puts the results of pruning, norms and parametrizations in their place."""
    _remove_weight_hooks(layer)
    # Not by remove_parametrizations, which would edit the class that the original shares.
    if parametrize.is_parametrized(layer):
        results = {name: getattr(layer, name) for name in layer.parametrizations}
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
        for name, result in results.items():
            _compat.own_parameters(layer)[name] = torch.nn.Parameter(result, requires_grad=False)


def _freeze_layer(layer: Any, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Returns the weights that it had."""
    _fix_weights(layer)
    unfrozen: Any = layer._unfrozen if isinstance(layer, FrozenLayer) else type(layer)
    kind = frozen_class(unfrozen)
    weights = kind._pack(layer, dtype)
    originals = {name: getattr(layer, name) for name in weights}
    for name in settings_of(unfrozen):
        if isinstance(vars(layer).get(name), list):  # which could be edited behind the stack's back
            vars(layer)[name] = tuple(vars(layer)[name])
    vars(layer)["frozen_dtype"] = dtype
    layer.__class__ = kind
    layer._hold(weights)
    layer._prepare()
    return originals
