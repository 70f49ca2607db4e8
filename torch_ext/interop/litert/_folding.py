"""Merges batch norms and activations into their neighbours, where that is exact."""

from collections.abc import Sequence

from torch import nn

from torch_ext.interop.litert._stages import Stage, clamp_name
from torch_ext.nn import LSTM, SVDF
from torch_ext.nn._stack import SUFFIXES


def fold(stages: Sequence[Stage]) -> list[Stage]:
    kept: list[Stage] = []
    for stage in stages:
        if kept and _absorbs_next(kept[-1], stage):
            continue
        if kept and _absorbs_previous(stage, kept[-1]):
            kept.pop()
        kept.append(stage)
    return kept


def _absorbs_next(stage: Stage, after: Stage) -> bool:
    if stage.type not in (SVDF, nn.Linear, nn.BatchNorm1d) or stage.activation != "identity":
        return False
    if clamp := clamp_name(after.layer):
        stage.activation = clamp
        return True
    if after.type is not nn.BatchNorm1d:
        return False
    scale, shift = after.weights["weight"], after.weights["bias"]
    stem = "weights_time" if stage.type is SVDF else "weight"
    weight = stage.weights[stem]
    # An SVDF unit's filters are adjacent rows.
    stage.weights[stem] = (weight.reshape(len(scale), -1) * scale[:, None]).reshape(weight.shape)
    stage.weights["bias"] = stage.weights["bias"] * scale + shift
    return True


def _absorbs_previous(stage: Stage, before: Stage) -> bool:
    """Not an SVDF, whose memory starts at zero, nor a layer norm, which comes before the bias."""
    if before.type is not nn.BatchNorm1d or before.activation != "identity":
        return False
    if stage.type is nn.Linear:
        endings = [""]
    elif stage.type is LSTM and not stage.layer.layer_norm:
        endings = [f"_ih_l0{suffix}" for suffix in SUFFIXES[: 1 + stage.layer.bidirectional]]
    else:
        return False
    for ending in endings:
        weight, bias = stage.weights[f"weight{ending}"], stage.weights[f"bias{ending}"]
        stage.weights[f"weight{ending}"] = weight * before.weights["weight"]
        stage.weights[f"bias{ending}"] = bias + weight @ before.weights["bias"]
    return True
