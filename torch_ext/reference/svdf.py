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
        past = features.new_zeros(batch, filters, memory - 1)
    else:
        past = state.unflatten(1, (filters, memory))[..., :-1]
    history = torch.cat([past, features], -1)

    if call.reset is None and call.lengths is None:  # within a Recurrent layer's step
        windows = torch.stack([history.narrow(-1, step, memory) for step in range(steps)], -2)
        filtered = (windows * taps[:, None]).sum(-1)
    elif call.reset is None:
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
    sums = filtered.unflatten(1, (filters // call.rank, call.rank)).sum(2).permute(2, 0, 1)
    if w["bias"] is not None:
        sums = sums + w["bias"]

    if call.lengths is None:
        kept = history[..., steps:]
    else:
        newest = call.lengths[:, None, None] + torch.arange(memory - 1, device=history.device)
        kept = history.gather(2, newest.expand(-1, filters, -1))
    state = F.pad(kept, (0, 1)).flatten(1)
    return [decode(call.activation, 0, "identity")[0](sums), state]
