"""The SVDF and the LSTM with float data and 8-bit weights, which round what enters a product."""

from typing import Any

import torch
from torch import Tensor

import torch_ext
from torch_ext.interop.litert import _steps
from torch_ext.interop.litert._grid import round_rows, straight_through
from torch_ext.nn import LSTM, SVDF
from torch_ext.nn._stack import SUFFIXES


def svdf(asymmetric: bool, layer: SVDF, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    return _steps.svdf(layer, round_rows(x, asymmetric), state)


def lstm(
    asymmetric: bool, diagonal: bool, parts: int, layer: LSTM, x: Tensor, *states: Any
) -> tuple[Tensor, ...]:
    """As `_steps.lstm`, whose gradients it has. Diagonal recurrent weights take h unrounded."""
    x, time_dim = round_rows(x, asymmetric), int(layer.batch_first)
    smooth = _steps.lstm(parts, layer, x, *states)
    if x.numel() == 0:
        return smooth
    outputs, finals = [], []
    with torch.no_grad():
        for suffix, h, c in zip(SUFFIXES, states[::2], states[1::2], strict=False):
            steps = x.movedim(time_dim, 0)
            y, h, c = _run(
                asymmetric, diagonal, layer, suffix, steps.flip(0) if suffix else steps, h, c
            )
            outputs.append((y.flip(0) if suffix else y).movedim(0, time_dim))
            finals += [h, c]
    exact = (*torch.cat(outputs, -1).chunk(parts, -1), *finals)
    return tuple(map(straight_through, exact, smooth))


def _run(
    asymmetric: bool, diagonal: bool, layer: LSTM, suffix: str, steps: Tensor, h: Any, c: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """h joins the input, and the projection comes afterwards, so that both can be rounded."""

    def weight(stem: str) -> Any:
        return getattr(layer, f"{stem}_l0{suffix}", None)

    recurrent, projection = weight("weight_hh"), weight("weight_hr")
    weights = torch_ext.LSTMWeights(
        torch.cat([weight("weight_ih"), recurrent], 1),
        recurrent.new_zeros(len(recurrent), layer.hidden_size),
        weight("bias_ih") + weight("bias_hh"),
        weight("weight_peephole"),
        layer_norm=weight("weight_ln"),
        coupled=layer.coupled,
    )
    options = {"activations": layer.activations, "cell_clip": layer.cell_clip}
    if h is None:
        h, c = (steps.new_zeros(steps.shape[1], n) for n in (recurrent.shape[1], layer.hidden_size))
    outputs = []
    for x in steps:
        both = torch.cat([x, h if diagonal else round_rows(h, asymmetric)], -1)
        state = (torch.zeros_like(c), c)
        h, c = torch_ext.lstm(both[None], weights, forward_state=state, **options).forward_state  # type: ignore[arg-type, misc]
        if projection is not None:
            h = torch.nn.functional.linear(round_rows(h, asymmetric), projection, weight("bias_hr"))
            h = h.clamp(-layer.proj_clip, layer.proj_clip) if layer.proj_clip else h
        outputs.append(h)
    return torch.stack(outputs), h, c
