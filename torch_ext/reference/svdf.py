from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_ext.reference.activations import decode
from torch_ext.reference.sequences import Layout, widen


def svdf(
    input: Tensor,
    weights: Sequence[Any],
    states: Sequence[Tensor | None],
    lengths: Tensor | None,
    offsets: Tensor | None,
    batch_sizes: Tensor | None,
    reset: None,
    batch_first: bool,
    rank: int,
    activation: Sequence[float] | None,
) -> list[Tensor]:
    feature, time, bias = weights
    filters, memory = time.shape
    layout = Layout(input, lengths, offsets, batch_sizes, batch_first)
    features = F.linear(layout.pad(widen(input)), widen(feature)).permute(1, 2, 0)  # [B, F, T]
    batch = features.shape[0]
    if states[0] is None:
        past = features.new_zeros(batch, filters, memory - 1)
    else:
        past = widen(states[0]).unflatten(1, (filters, memory))[..., :-1]
    history = torch.cat([past, features], -1)

    # One more column, dropped again, since a convolution cannot give zero steps.
    filtered = F.conv1d(F.pad(history, (0, 1)), widen(time)[:, None], groups=filters)[..., :-1]
    sums = filtered.unflatten(1, (filters // rank, rank)).sum(2).permute(2, 0, 1)
    if bias is not None:
        sums = sums + widen(bias)
    output = layout.unpad(decode(activation, 0, "identity")[0](sums))

    newest = layout.lengths[:, None, None] + torch.arange(memory - 1, device=input.device)
    state = F.pad(history.gather(2, newest.expand(-1, filters, -1)), (0, 1)).flatten(1)
    return [output.to(input.dtype), state.to(input.dtype)]
