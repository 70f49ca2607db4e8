"""A cell as a user would write it, on which `python -m torch_ext --check` tries `Recurrent`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torch_ext.nn import Recurrent


class Cell(torch.nn.Module):
    """It has products in and outside the time loop, sums across its units, and two states."""

    def __init__(self, features: int, size: int) -> None:
        super().__init__()
        self.gates = torch.nn.Linear(features + size, 3 * size)
        self.norm = torch.nn.LayerNorm(3 * size, eps=1.0)  # a small one would make it chaotic
        self.leave = torch.nn.Linear(size, size)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        h, c = state
        keep, candidate, focus = self.norm(self.gates(torch.cat([x, h], 1))).chunk(3, 1)
        c = torch.lerp(candidate.tanh(), c, keep.sigmoid())
        return self.leave(c * (1 + focus.softmax(1))).tanh(), c


class Fused(torch.nn.Module):
    """Starts from zeros, and is called like the other layers."""

    def __init__(self, features: int, size: int, **options: bool) -> None:
        super().__init__()
        self.size, self.layer = size, Recurrent(Cell(features, size), **options)

    def first_state(self, x: Any) -> tuple[Tensor, Tensor]:
        packed = isinstance(x, PackedSequence)
        batch = int(x.batch_sizes[0]) if packed else x.size(0 if self.layer.batch_first else 1)
        zeros = next(self.parameters()).new_zeros(batch, self.size)
        return zeros, zeros

    def forward(self, x: Any, **options: Any) -> Any:
        return self.layer(x, self.first_state(x), **options)


class Looped(Fused):
    """The Python loop, over a dense [T, B, features]."""

    def forward(self, x: Any, **options: Any) -> Any:
        states = [self.first_state(x)]
        for frame in x:
            states.append(self.layer.cell(frame, states[-1]))
        return torch.stack([h for h, _ in states[1:]]), states[-1]
