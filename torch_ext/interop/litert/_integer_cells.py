"""The SVDF and the LSTM of an integer file, with LiteRT's every rounding.

The values come from integer arithmetic on the layer's weights, rounded to the file's grids. The
gradients are those of the float layer.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_ext.interop.litert import _fixed_point as fixed
from torch_ext.interop.litert import _steps
from torch_ext.interop.litert._conventions import UNIDIRECTIONAL, blocks
from torch_ext.interop.litert._file import Operator
from torch_ext.interop.litert._fixed_point import ONE, Multiplier, divided, int16
from torch_ext.interop.litert._grid import Grid, straight_through
from torch_ext.nn import LSTM, SVDF

_GATE_SCALE = 2.0**-12  # so a gate's sum saturates at 8
_NORM_STEPS = 1024  # in one standard deviation


class IntegerSVDF:
    def __init__(self, op: Operator) -> None:
        self.input, self.state = op.input(0).whole_grid(), op.input(4).whole_grid()
        self.output = op.output.whole_grid()
        self.feature, self.time = op.input(1).whole_grid(), op.input(2).whole_grid()
        self.bias = op.input(3).whole_grid() if op.has(3) else None
        self.to_state = _multiplier(self.input.scale, self.feature.scale, self.state.scale)
        self.to_output = _multiplier(self.state.scale, self.time.scale, self.output.scale)

    def __call__(self, layer: SVDF, x: Tensor, state: Tensor | None) -> tuple[Tensor, ...]:
        smooth = _steps.svdf(layer, x, state)
        outputs, state = self.run(layer, x[None], state)
        return tuple(map(straight_through, (outputs[0], state), smooth))

    def run(self, layer: Any, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The values alone, for frames [T, B, I]."""
        memory = layer.memory_size
        sums = _products(self.input.steps(x), self.feature.steps(layer.weights_feature))
        new = _within(self.state, self.to_state(sums)).movedim(0, -1)  # [B, filters, T]
        if state is None:
            history = pad(new, (memory - 1, 0))
        else:
            old = self.state.steps(state).long().unflatten(-1, (-1, memory))
            history = torch.cat([old[..., :-1], new], -1)
        time = self.time.steps(layer.weights_time).long()
        sums = (history.unfold(-1, memory, 1) * time[:, None]).sum(-1).movedim(-1, 0)
        sums = sums.unflatten(-1, (-1, layer.rank)).sum(-1)
        if self.bias is not None:
            sums = sums + self.bias.steps(layer.bias.double()).long()
        outputs = _within(self.output, self.to_output(sums.int().long()))  # The sums wrap around.
        state = pad(history[..., len(x) :], (0, 1)).flatten(-2)
        return outputs * self.output.scale, state * self.state.scale


class IntegerLSTM:
    def __init__(self, op: Operator) -> None:
        (operands,) = UNIDIRECTIONAL
        self.coupled = not op.has(operands.weights["weight_ih"][0])
        self.input, self.output = op.input(0).whole_grid(), op.output.whole_grid()
        self.h, self.c = (op.input(position).whole_grid() for position in operands.states)
        self.cell_bits = 15 + round(math.log2(self.c.scale))
        if not 0 <= self.cell_bits <= 6:
            raise ValueError(f"the cell state's scale must be 2^-15 to 2^-9, got {self.c.scale}")
        # Each stem's scales, with one for each gate's block: [gates, 1].
        self.scales = {
            stem: torch.tensor([[op.input(position).whole_grid().scale] for position in used])
            for stem, positions in operands.weights.items()
            if op.has((used := blocks(positions, self.coupled))[0])
        }
        # TFLite Micro needs no grid for o * tanh(c), and takes that of h.
        self.hidden = next((x.whole_grid() for x in op.intermediates[4:5] if x.grid), self.h)
        self.gate_scales = torch.full_like(self.scales["weight_ih"], _GATE_SCALE)
        if "weight_ln" in self.scales:
            sums = op.intermediates[self.coupled : 4]
            self.gate_scales = torch.tensor([[each.whole_grid().scale] for each in sums])
        if "weight_peephole" in self.scales and len(set(op.input(6).shape)) > 1:
            raise ValueError(
                "LiteRT's integer kernel misplaces the peepholes unless the projection is as wide "
                f"as the cell, got recurrent weights of shape {op.input(6).shape}"
            )

    def __call__(self, layer: LSTM, x: Tensor, h: Any, c: Any) -> tuple[Tensor, ...]:
        smooth = _steps.lstm(1, layer, x, h, c)
        time_dim = int(layer.batch_first)
        outputs, h, c = self.run(layer, x.movedim(time_dim, 0), h, c)
        return tuple(map(straight_through, (outputs.movedim(0, time_dim), h, c), smooth))

    def run(self, layer: Any, x: Tensor, h: Any, c: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The values alone, for steps [T, B, I]."""
        cell = _Cell(self, layer)
        if h is None:
            h, c = (x.new_zeros(x.shape[1], each.shape[-1]) for each in (cell.recurrent, cell.bias))
        h, c = self.h.steps(h).long(), self.c.steps(c).long()
        outputs = []
        for sums in cell.input_sums(self.input.steps(x)):
            h, c = cell.step(sums, h, c)
            outputs.append(h)
        codes = torch.stack(outputs) if outputs else h.expand(0, -1, -1)
        return self.output.dequantise(codes + self.h.zero), h * self.h.scale, c * self.c.scale


class _Cell:
    """An integer LSTM with a layer's present weights as codes. Gates' sums are [B, gates, C]."""

    def __init__(self, file: IntegerLSTM, layer: Any) -> None:
        self._file, scales = file, file.scales
        self._codes = {}
        for stem, scale in scales.items():
            weight = getattr(layer, f"{stem}_l0").double()
            if stem == "bias_ih":
                weight = weight + layer.bias_hh_l0
            by_gate = weight.reshape(len(scale), -1)
            grid = Grid(scale, torch.zeros(()), _CODE_TYPES.get(stem, torch.int8))
            self._codes[stem] = grid.steps(by_gate).reshape(weight.shape)
        gates = len(scales["weight_ih"])
        self.recurrent = self._codes["weight_hh"]
        self.bias = self._codes["bias_ih"].long().reshape(gates, -1)
        self._from_h = _multiplier(scales["weight_hh"], file.h.scale, file.gate_scales)
        self._to_hidden = Multiplier.of(2.0**-30 / file.hidden.scale)
        self._cell_limit = _limit(layer.cell_clip, file.c)
        self._projection_limit = _limit(layer.proj_clip, file.output)

    def input_sums(self, x: Tensor) -> Tensor:
        file = self._file
        sums = _products(x, self._codes["weight_ih"]).unflatten(-1, self.bias.shape)
        sums = sums if "weight_ln" in self._codes else sums + self.bias
        return int16(
            _multiplier(file.scales["weight_ih"], file.input.scale, file.gate_scales)(sums)
        )

    def step(self, sums: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        file = self._file
        sums = int16(sums + self._from_h(_products(h, self.recurrent).reshape(sums.shape)))
        forget = fixed.sigmoid(self._gate(sums, -3, c))
        update = ONE - 1 - forget if file.coupled else fixed.sigmoid(self._gate(sums, -4, c))
        candidate = fixed.tanh(self._gate(sums, -2, None))
        c = divided(forget * c, ONE) + divided(update * candidate, ONE << file.cell_bits)
        c = int16(c).clamp(-self._cell_limit, self._cell_limit)
        output = fixed.sigmoid(self._gate(sums, -1, c)) * fixed.tanh(c, file.cell_bits)
        hidden = _within(file.hidden, self._to_hidden(output))
        if "weight_hr" in self._codes:
            return self._projected(hidden), c
        return hidden + (file.hidden.zero - file.h.zero), c

    def _gate(self, sums: Tensor, gate: int, c: Tensor | None) -> Tensor:
        """Gates count from the end, since a coupled cell lacks the first."""
        file, total = self._file, sums[:, gate]
        if c is not None and "weight_peephole" in self._codes:
            at = min(gate + 1, -1)  # The candidate has none.
            weight = self._codes["weight_peephole"].long().reshape(-1, c.shape[-1])[at]
            scale = file.scales["weight_peephole"][at]
            total = int16(
                total + _multiplier(scale, file.c.scale, file.gate_scales[gate])(weight * c)
            )
        return self._normalised(total, gate) if "weight_ln" in self._codes else total

    def _normalised(self, x: Tensor, gate: int) -> Tensor:
        count, scale = x.shape[-1], self._file.scales["weight_ln"][gate].to(x.device)
        mean = (x.sum(-1, True) * _NORM_STEPS).div(count, rounding_mode="trunc")
        variance = (x.square().sum(-1, True) * (2**20 // count) - mean.square()) // 2**20
        variance = torch.where(variance < 1, (10_000 * scale).long().clamp(min=1), variance)
        x = Multiplier.of(variance.double().rsqrt())(x * _NORM_STEPS - mean)
        gain = self._codes["weight_ln"].long().reshape(self.bias.shape)[gate]
        x = divided(x * gain + self.bias[gate], _NORM_STEPS)
        return int16(Multiplier.of(scale / _GATE_SCALE)(x))

    def _projected(self, hidden: Tensor) -> Tensor:
        file, limit = self._file, self._projection_limit
        sums = _products(hidden, self._codes["weight_hr"])
        if "bias_hr" in self._codes:
            sums = sums + self._codes["bias_hr"].long()
        rescale = _multiplier(file.scales["weight_hr"][0], file.hidden.scale, file.h.scale)
        # The limit is on the codes, whatever their zero point.
        return _within(file.h, rescale(sums)).clamp(-limit - file.h.zero, limit - file.h.zero)


_CODE_TYPES = {
    **dict.fromkeys(("bias_ih", "bias_hr"), torch.int64),
    **dict.fromkeys(("weight_peephole", "weight_ln"), torch.int16),
}


def _multiplier(first: Any, second: float, target: Any) -> Multiplier:
    """From a product of two tensors' codes to a third's. LiteRT works it out in float32."""
    return Multiplier.of(torch.as_tensor(first, dtype=torch.float32) * second / target)


def _products(x: Tensor, weight: Tensor) -> Tensor:
    """float64 holds these sums exactly, and has a fast product on every device."""
    return (x.double() @ weight.double().T).long()


def _within(grid: Grid, steps: Tensor) -> Tensor:
    limits = torch.iinfo(grid.dtype)
    return steps.clamp(limits.min - grid.zero, limits.max - grid.zero)


def _limit(clip: float | None, grid: Grid) -> int:
    """A clip as a code. One of less than a step means none."""
    code = int(torch.tensor(clip or 0, dtype=torch.float32) / grid.scale)
    return min(code, torch.iinfo(grid.dtype).max) or ONE
