"""Cells that PyTorch does not fuse, written from their papers as anyone would write them.

Each is an ordinary module for one step, and knows nothing of torch_ext. Run this file to see each
beside its Python loop:

    python examples/gallery.py
"""

import math
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ext


class SLSTM(nn.Module):
    """xLSTM's cell (Beck et al., 2024): exponential gates, and recurrence within each head."""

    def __init__(self, features: int, size: int, heads: int = 4) -> None:
        super().__init__()
        self.size, self.heads = size, heads
        self.project = nn.Linear(features, 4 * size)
        self.mix = nn.Parameter(
            torch.randn(heads, size // heads, 4, size // heads) / math.sqrt(size)
        )

    def first_state(self, batch: int) -> Any:
        return tuple(self.mix.new_zeros(batch, self.size) for _ in "hcnm")

    def forward(self, x: Tensor, state: Any) -> Any:
        h, c, n, m = state
        mixed = torch.einsum("bki,kigo->bgko", h.unflatten(1, (self.heads, -1)), self.mix)
        i, f, z, o = (self.project(x) + mixed.flatten(1)).chunk(4, 1)
        f = F.logsigmoid(f) + m
        m = torch.maximum(f, i)  # keeps both exponentials at or below 1
        i, f = torch.exp(i - m), torch.exp(f - m)
        c, n = f * c + i * torch.tanh(z), f * n + i
        return torch.sigmoid(o) * c / n.clamp(min=1e-6), c, n, m


class RSSM(nn.Module):
    """DreamerV3's recurrent state model (Hafner et al., 2023), as it observes.

    It samples its categorical latents in training, and takes the likeliest in eval mode.
    """

    def __init__(self, features: int, size: int, groups: int = 4, classes: int = 8) -> None:
        super().__init__()
        self.size, self.latents = size, (groups, classes)

        def layer(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(
                nn.Linear(inputs, outputs, bias=False), nn.LayerNorm(outputs, 1e-3)
            )

        self.enter = layer(groups * classes + features, size)
        self.gates = layer(2 * size, 3 * size)
        self.observe = layer(size + features, size)
        self.logits = nn.Linear(size, groups * classes)

    def first_state(self, batch: int) -> Any:
        zeros = self.logits.weight.new_zeros
        return {"h": zeros(batch, self.size), "z": zeros(batch, *self.latents)}

    def forward(self, x: Tensor, state: Any) -> Any:
        h, z = state["h"], state["z"]
        entered = F.silu(self.enter(torch.cat([z.flatten(1), x], 1)))
        reset, candidate, update = self.gates(torch.cat([entered, h], 1)).chunk(3, 1)
        update = torch.sigmoid(update - 1)
        h = update * torch.tanh(torch.sigmoid(reset) * candidate) + (1 - update) * h
        logits = self.logits(F.silu(self.observe(torch.cat([h, x], 1)))).unflatten(1, self.latents)
        odds = 0.99 * logits.softmax(-1) + 0.01 / self.latents[1]
        if self.training:
            z = torch.distributions.OneHotCategorical(odds, validate_args=False).sample()
        else:
            z = F.one_hot(odds.argmax(-1), self.latents[1]).to(odds.dtype)
        z = z + (odds - odds.detach())  # the sample's value, with the odds' gradient
        return torch.cat([h, z.flatten(1)], 1), {"h": h, "z": z}


class EALSTM(nn.Module):
    """The entity-aware LSTM (Kratzert et al., 2019). A basin's attributes set its input gate."""

    def __init__(self, features: int, size: int, attributes: int = 27) -> None:
        super().__init__()
        self.input_gate = nn.Linear(attributes, size)
        self.project = nn.Linear(features, 3 * size)
        self.mix = nn.Linear(size, 3 * size, bias=False)

    def first_state(self, batch: int) -> Any:
        weight = self.input_gate.weight
        h, c = (weight.new_zeros(batch, len(weight)) for _ in "hc")
        return h, c, weight.new_empty(batch, weight.shape[1]).normal_()

    def forward(self, x: Tensor, state: Any) -> Any:
        h, c, attributes = state
        f, o, g = (self.project(x) + self.mix(h)).chunk(3, 1)
        c = torch.sigmoid(f) * c + torch.sigmoid(self.input_gate(attributes)) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c, attributes


class MCLSTM(nn.Module):
    """The mass-conserving LSTM (Hoedt et al., 2021). The first feature is the mass that enters."""

    def __init__(self, features: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.input_gate = nn.Linear(features + size, size)
        self.output_gate = nn.Linear(features + size, size)
        self.redistribute = nn.Linear(features + size, size * size)

    def first_state(self, batch: int) -> Any:
        return self.input_gate.weight.new_zeros(batch, self.size)

    def forward(self, x: Tensor, c: Tensor) -> Any:
        seen = torch.cat([x, c / (c.abs().sum(1, keepdim=True) + 1e-5)], 1)
        moves = self.redistribute(seen).view(-1, self.size, self.size).softmax(-1)
        mass = (c.unsqueeze(1) @ moves).squeeze(1) + x[:, :1].abs() * self.input_gate(seen).softmax(
            -1
        )
        leaves = torch.sigmoid(self.output_gate(seen))
        return leaves * mass, (1 - leaves) * mass


class CfC(nn.Module):
    """The closed-form continuous-time cell (Hasani et al., 2022). The last feature is the time
    since the step before."""

    def __init__(self, features: int, size: int) -> None:
        super().__init__()
        self.backbone = nn.Linear(features - 1 + size, size)
        self.early, self.late, self.rate, self.shift = (nn.Linear(size, size) for _ in range(4))

    def first_state(self, batch: int) -> Any:
        return self.backbone.bias.new_zeros(batch, self.backbone.out_features)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        shared = 1.7159 * torch.tanh(2 / 3 * self.backbone(torch.cat([x[:, :-1], h], 1)))
        gate = torch.sigmoid(self.rate(shared) * x[:, -1:] + self.shift(shared))
        return torch.tanh(self.early(shared)) * (1 - gate) + torch.tanh(self.late(shared)) * gate


class Synapses(nn.Module):
    def __init__(self, sources: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(sources, size))
        self.steepness = nn.Parameter(3 + 5 * torch.rand(sources, size))
        self.middle = nn.Parameter(0.3 + 0.5 * torch.rand(sources, size))
        self.reversal = nn.Parameter(torch.randn(sources, size).sign())

    def forward(self, v: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        opened = weight * torch.sigmoid(self.steepness * (v[:, :, None] - self.middle))
        return (opened * self.reversal).sum(1), opened.sum(1)


class LTC(nn.Module):
    """The liquid time-constant cell (Hasani et al., 2021), with its fused Euler solver."""

    def __init__(self, features: int, size: int, unfolds: int = 6) -> None:
        super().__init__()
        self.unfolds = unfolds
        self.sensory, self.inner = Synapses(features, size), Synapses(size, size)
        self.capacitance = nn.Parameter(0.4 + 0.2 * torch.rand(size))
        self.leak = nn.Parameter(torch.rand(size))
        self.rest = nn.Parameter(0.4 * torch.rand(size) - 0.2)

    def first_state(self, batch: int) -> Any:
        return self.rest.new_zeros(batch, len(self.rest))

    def forward(self, x: Tensor, v: Tensor) -> Tensor:
        inertia, leak = F.softplus(self.capacitance) * self.unfolds, F.softplus(self.leak)
        sensed_pull, sensed_weight = self.sensory(x, F.softplus(self.sensory.weight))
        inner_weight, held = F.softplus(self.inner.weight), leak * self.rest + sensed_pull
        lost = inertia + leak + sensed_weight
        for _ in range(self.unfolds):
            pull, weight = self.inner(v, inner_weight)
            v = (inertia * v + held + pull) / (lost + weight)
        return v


class MinGRU(nn.Module):
    """The minimal GRU (Feng et al., 2024), whose gates see the input alone."""

    def __init__(self, features: int, size: int) -> None:
        super().__init__()
        self.project = nn.Linear(features, 2 * size)

    def first_state(self, batch: int) -> Any:
        return self.project.bias.new_zeros(batch, self.project.out_features // 2)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        update, candidate = self.project(x).chunk(2, 1)
        update = torch.sigmoid(update)
        return (1 - update) * h + update * candidate


class PlainLSTM(nn.LSTMCell):
    def first_state(self, batch: int) -> Any:
        return tuple(self.weight_hh.new_zeros(batch, self.hidden_size) for _ in "hc")


CELLS: dict[str, Any] = {
    cell.__name__: cell for cell in (SLSTM, RSSM, EALSTM, MCLSTM, CfC, LTC, MinGRU, PlainLSTM)
}


def python_loop(cell: Any, frames: Tensor, state: Any) -> tuple[Tensor, Any]:
    """What `torch_ext.nn.Recurrent(cell)(frames, state)` replaces, for these cells."""
    outputs = []
    for frame in frames:
        result = cell(frame, state)
        if type(result) is type(state):
            output, state = result[0] if isinstance(result, tuple) else result, result
        else:
            output, state = result
        outputs.append(output)
    return torch.stack(outputs), state


def main() -> None:
    frames = torch.randn(100, 16, 20)
    for name, make in CELLS.items():
        cell = make(20, 32).eval()
        state, results = cell.first_state(16), []
        for run in (
            torch_ext.nn.Recurrent(cell),
            lambda *given, cell=cell: python_loop(cell, *given),
        ):
            for _ in range(3):  # the first call records the step
                start = time.perf_counter()
                outputs, _ = run(frames, state)
                outputs.sum().backward()
            results.append((outputs, time.perf_counter() - start))
        (fused, fast), (looped, slow) = results
        difference = (fused - looped).abs().max()
        print(f"{name:10} trains {slow / fast:5.1f} times as fast, within {difference:.0e}")


if __name__ == "__main__":
    main()
