from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_ext.cells import SVDF
from torch_ext.cells.operator import Call
from torch_ext.reference.activations import decode
from torch_ext.reference.sequences import run_padded


def svdf(*args: Any, **named: Any) -> list[Tensor]:
    """`torch.ops.torch_ext.svdf` in plain PyTorch."""
    return run_padded(SVDF, SVDF.Call(*args, **named), padded_svdf)


def padded_svdf(call: Call) -> list[Tensor]:
    (w,), (state,) = SVDF.directions(call), call.states
    taps = w["weights_time"]
    filters, memory = taps.shape
    features = F.linear(call.input, w["weights_feature"]).permute(1, 2, 0)  # [B, F, T]
    batch, _, steps = features.shape
    if state is None:
        state = features.new_zeros(batch, filters * memory)
    if call.reset is None and call.lengths is None:  # within a Recurrent layer's step
        filtered, state = _frame_by_frame(features, state, taps)
        return [_outputs(call, filtered, w["bias"]), state]
    history = torch.cat([state.unflatten(1, (filters, memory))[..., :-1], features], -1)

    if call.reset is None:
        # One more column, dropped again, since a convolution cannot give zero steps.
        filtered = F.conv1d(F.pad(history, (0, 1)), taps[:, None], groups=filters)[..., :-1]
    else:
        # A step sees the values that have as many cuts before them as it has.
        cuts = call.reset.T[:, None].long()
        pieces = cuts.cumsum(-1)
        ages = F.pad(pieces, (memory - 1, 0))
        filtered = torch.zeros_like(features)
        for tap in range(memory):
            seen = ages.narrow(-1, tap, steps) == pieces
            values = torch.where(seen, history.narrow(-1, tap, steps), 0)
            filtered = filtered + taps[:, tap, None] * values
        history = torch.where(ages == cuts.sum(-1, keepdim=True), history, 0)

    if call.lengths is None:
        kept = history[..., steps:]
    else:
        newest = call.lengths[:, None, None] + torch.arange(memory - 1, device=history.device)
        kept = history.gather(2, newest.expand(-1, filters, -1))
    return [_outputs(call, filtered, w["bias"]), F.pad(kept, (0, 1)).flatten(1)]


def _frame_by_frame(features: Tensor, state: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
    """It moves the state as one flat vector, which a step program does far faster than a `cat`."""
    is_past = F.pad(torch.ones_like(taps[:, 1:]), (0, 1)) != 0
    filtered = []
    for newest in features.unbind(-1):
        window = torch.where(is_past, state.unflatten(1, taps.shape), newest[..., None])
        filtered.append((window * taps).sum(-1))
        state = torch.where(is_past.flatten(), F.pad(window.flatten(1)[:, 1:], (0, 1)), 0)
    return torch.stack(filtered, -1), state


def _outputs(call: Call, filtered: Tensor, bias: Tensor | None) -> Tensor:
    sums = (
        filtered.unflatten(1, (filtered.shape[1] // call.rank, call.rank)).sum(2).permute(2, 0, 1)
    )
    return decode(call.activation, 0, "identity")[0](sums if bias is None else sums + bias)
