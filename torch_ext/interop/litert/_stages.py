"""Reads a user's stack of layers as it computes in eval mode, without changing it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from torch_ext import _compat
from torch_ext._activations import ActivationLike
from torch_ext.interop._layers import evaluating, located, refuse_hooks
from torch_ext.nn import LSTM, SVDF

_SKIPPED = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout)
_ACTIVATIONS = (
    *(nn.ELU, nn.GELU, nn.Hardswish, nn.Hardtanh, nn.LeakyReLU, nn.LogSoftmax, nn.PReLU),
    *(nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.SiLU, nn.Softmax, nn.Tanh),
)
# By exact type, since a subclass may compute something else.
_TYPES = (SVDF, LSTM, nn.LSTM, nn.Linear, nn.BatchNorm1d, *_ACTIVATIONS, *_SKIPPED)
_TORCH_OPTIONS = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "bidirectional")
# The options that the writers look at, and those with no effect in eval mode.
_KNOWN_OPTIONS = {
    *_TORCH_OPTIONS,
    *("units", "memory_size", "rank", "activation", "proj_size", "reverse", "peephole", "coupled"),
    *("layer_norm", "layer_norm_eps", "proj_bias", "activations", "clip", "cell_clip", "proj_clip"),
    *("dropout", "recurrent_dropout", "zoneout"),
}


@dataclass
class Stage:
    """A layer with its weights in float32 on the CPU. Where TFLite takes a bias, there is one."""

    name: str
    type: type
    layer: Any
    weights: dict[str, Tensor] = field(default_factory=dict)
    activation: str = "identity"  # that the operator applies to its result


def read_stages(layers: Any) -> list[Stage]:
    stages = []
    for name, layer in _flatten(layers, ""):
        if type_before_parametrizations(layer) not in _SKIPPED:
            with located(f"layer {name!r}"), evaluating(layer):
                stages.append(_stage(name, layer))
    return stages


def sizes(stage: Stage) -> tuple[int, int] | None:
    """The features that it takes and gives, unless any number will do."""
    layer = stage.layer
    if stage.type is SVDF:
        return layer.input_size, layer.units
    if stage.type is LSTM:
        return layer.input_size, (1 + layer.bidirectional) * (layer.proj_size or layer.hidden_size)
    if stage.type is nn.Linear:
        return layer.in_features, layer.out_features
    count = len(stage.weights.get("weight", ()))
    return (count, count) if count > 1 or stage.type is nn.BatchNorm1d else None


def activation_name(activation: ActivationLike) -> str:
    return activation if isinstance(activation, str) else activation.name


def clamp_name(layer: Any) -> str | None:
    """The activation's name, for a layer that is one of TFLite's three clamps."""
    if isinstance(layer, nn.Hardtanh):
        return {(-1, 1): "relu1", (0, 6): "relu6"}.get((layer.min_val, layer.max_val))  # type: ignore[arg-type]
    return "relu" if isinstance(layer, nn.ReLU) else None


def _flatten(item: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(item, nn.Module) and type_before_parametrizations(item) in _TYPES:
        _refuse_own_code(item, name or "0")
        yield name or "0", item
    elif isinstance(item, Iterable) and not isinstance(item, (str, Tensor)):
        if isinstance(item, nn.Module):
            _refuse_own_code(item, name)
        container = item
        if isinstance(item, (nn.Sequential, nn.ModuleDict)):  # a shared module counts each time
            members = item.named_modules(remove_duplicate=False)
            container = {key: child for key, child in members if key and "." not in key}
        for key, child in (
            container.items() if isinstance(container, Mapping) else enumerate(container)
        ):
            yield from _flatten(child, f"{name}.{key}" if name else str(key))
    else:
        mode = getattr(item, "mode", None)
        cause = f"TFLite has no {mode} operator: " if mode == "GRU" else ""
        raise TypeError(
            f"{cause}layers must be torch_ext.nn's SVDF or LSTM, or torch.nn's "
            f"{', '.join(each.__name__ for each in _TYPES[2:])}; got "
            f"{type(item).__module__}.{type(item).__name__}{name and f' as layer {name!r}'}"
        )


def _refuse_own_code(module: nn.Module, name: str) -> None:
    """A file holds only the layers, so whatever else a call runs would be lost."""
    kind: Any = type_before_parametrizations(module)
    label = kind.__name__ + (name and f" (layer {name!r})")
    is_plain = kind in _TYPES or (
        kind.forward in (nn.Module.forward, nn.Sequential.forward)
        and kind.__call__ is nn.Module.__call__
    )
    if not is_plain or "forward" in vars(module):
        advice = "Remove it" if is_plain else "If it only runs them in order, pass them as a list"
        raise ValueError(
            f"{label} has a forward of its own, but the file would hold only its layers. {advice}"
        )
    refuse_hooks(module, label)


def _stage(name: str, layer: Any) -> Stage:
    kind = type_before_parametrizations(layer)
    if kind in (SVDF, LSTM):
        _refuse_unknown_options(layer)
    if kind is SVDF:
        weights = _copies(layer, "weights_feature", "weights_time", "bias")
        weights.setdefault("bias", torch.zeros(layer.units, device="cpu"))
        return Stage(name, kind, layer, weights, activation_name(layer.activation or "identity"))
    if kind in (LSTM, nn.LSTM):
        return _lstm(name, layer)
    if kind is nn.BatchNorm1d:
        return Stage(name, kind, layer, _scale_and_shift(layer))
    weights = _copies(layer, "weight", "bias")
    if kind is nn.Linear:
        weights.setdefault("bias", torch.zeros(layer.out_features, device="cpu"))
    return Stage(name, kind, layer, weights)


def _refuse_unknown_options(layer: SVDF | LSTM) -> None:
    for name, default in layer._SETTINGS.items():
        if name not in _KNOWN_OPTIONS and (value := getattr(layer, name)) != default:
            raise ValueError(
                f"{name} must be {default!r}, as TFLite has no such option; got {value!r}"
            )


def _copies(layer: Any, *names: str) -> dict[str, Tensor]:
    fresh = _compat.hooked_weights(layer)  # The attributes date from the layer's last call.
    found = {name: fresh.get(name, getattr(layer, name, None)) for name in names}
    return {name: w.detach().to("cpu", torch.float32) for name, w in found.items() if w is not None}


def _lstm(name: str, layer: Any) -> Stage:
    ours = layer
    if isinstance(layer, nn.LSTM):
        options = {option: getattr(layer, option) for option in _TORCH_OPTIONS}
        ours = LSTM(**options, proj_size=layer.proj_size, device="meta")
    weights = _copies(layer, *(each for names in ours._layer_names for each in names if each))
    for key in [key for key in weights if key.startswith("weight_hh")]:
        first, second = (key.replace("weight_hh", stem) for stem in ("bias_ih", "bias_hh"))
        zeros = torch.zeros(len(weights[key]), device="cpu")
        weights[first] = weights.get(first, zeros) + weights.pop(second, zeros)
    return Stage(name, LSTM, ours, weights)


def _scale_and_shift(layer: nn.BatchNorm1d) -> dict[str, Tensor]:
    if layer.running_var is None:
        raise ValueError("track_running_stats must be True, as a file has no batch to measure")
    own = _copies(layer, "weight", "bias", "running_mean", "running_var")
    scale = own.get("weight", 1) * (own["running_var"] + layer.eps).rsqrt()
    return {"weight": scale, "bias": own.get("bias", 0) - scale * own["running_mean"]}
