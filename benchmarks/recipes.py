"""Training with each of the options of docs/training.md, beside our plain cell and a loop."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, layer_norm, linear

import torch_ext
from benchmarks.timing import Race, check_equal
from benchmarks.workloads import CELLS, Shape, Shapes, our_layer, training

SETTINGS: dict[str, dict[str, Any]] = {
    "recurrent_dropout": {"recurrent_dropout": 0.25},
    "zoneout": {"zoneout": 0.1},
    "ba": {"layer_norm": "ba"},
    "reset_state": {},
    "return_cells": {},
}


def _direction(
    layer: Any, weights: list[Tensor], input: Tensor, cuts: Tensor | None, restart: list[Tensor]
) -> list[list[Tensor]]:
    """The states after each step. What does not depend on the state is done before the loop."""
    weight, recurrence, bias, recurrent_bias, *norms = weights
    size, rows, is_lstm = layer.hidden_size, bias.shape, layer.mode == "LSTM"
    if norms:
        sums = layer_norm(linear(input, weight), rows, norms[0], bias)
    else:
        sums = linear(input, weight, bias)
    states = [input.new_zeros(input.shape[1], size)] * (1 + is_lstm)
    scale = dropout(torch.ones_like(states[0]), layer.recurrent_dropout, layer.training)
    if layer.zoneout and layer.training:
        keeps = torch.rand(len(input), len(states), *states[0].shape) < layer.zoneout
    history = []
    for t, a in enumerate(sums.unbind()):
        if cuts is not None:
            states = [torch.where(cuts[t], *pair) for pair in zip(restart, states, strict=True)]
        h = states[0] * scale if layer.recurrent_dropout else states[0]
        if norms:
            b = layer_norm(linear(h, recurrence), rows, norms[1], recurrent_bias)
        else:
            b = linear(h, recurrence, recurrent_bias)
        if is_lstm:
            i, f, g, o = (a + b).chunk(4, 1)
            c = (f.sigmoid() * states[1]).addcmul(i.sigmoid(), g.tanh())
            new = [o.sigmoid() * (layer_norm(c, [size], *norms[2:]) if norms else c).tanh(), c]
        else:
            (a, a_candidate), (b, b_candidate) = a.split(2 * size, 1), b.split(2 * size, 1)
            r, z = (a + b).sigmoid().chunk(2, 1)
            new = [a_candidate.addcmul(r, b_candidate).tanh().lerp(states[0], z)]
        if layer.zoneout and layer.training:
            new = [torch.where(*triple) for triple in zip(keeps[t], states, new, strict=True)]
        elif layer.zoneout:
            new = [now.lerp(old, layer.zoneout) for old, now in zip(states, new, strict=True)]
        history.append(states := new)
    return history


def _loop(
    layer: Any, input: Tensor, reset: Any = None, reset_state: Any = (), return_cells: bool = False
) -> list[Tensor]:
    """The output, and the cell states if they are asked for."""
    restarts = [reset_state] if isinstance(reset_state, Tensor) else reset_state
    histories = []
    for index, weights in enumerate(layer.all_weights):
        cuts = None if reset is None else reset[..., None]
        if index and cuts is not None:
            cuts = torch.cat([torch.zeros_like(cuts[:1]), cuts[1:].flip(0)])
        own = [state[index] for state in restarts]
        history = _direction(layer, weights, input.flip(0) if index else input, cuts, own)
        histories.append(history[::-1] if index else history)
    return [
        torch.cat([torch.stack([step[part] for step in history]) for history in histories], -1)
        for part in range(1 + return_cells)
    ]


def _race(cell: str, option: str, name: str, shape: Shape) -> Race:
    input, layer, named = shape.input(), our_layer(cell, shape, **SETTINGS[option]), {}
    if option == "reset_state":
        state = torch.randn(shape.directions, shape.batch, shape.hidden, requires_grad=True)
        named["reset"] = torch.rand(shape.steps, shape.batch) < 0.05
        named["reset_state"] = (state, state) if cell == "LSTM" else state
    elif option == "return_cells":
        named["return_cells"] = True

    def ours(x: Tensor) -> tuple[Tensor]:
        output, _, *cells = layer(x, **named)
        return (sum(cells, output),)

    def loop(x: Tensor) -> tuple[Tensor]:
        output, *cells = _loop(layer, x, **named)
        return (sum(cells, output),)

    # In training the two draw different masks, and Ba's cell magnifies rounding with every step.
    runs, checked = {"torch_ext": ours, "loop": loop}, input[:8] if option == "ba" else input
    check_equal({key: training(layer.eval(), checked, run) for key, run in runs.items()}, 1e-3)
    jobs = {key: training(layer.train(), input, run) for key, run in runs.items()}
    jobs["plain cell"] = training(our_layer(cell, shape), input)
    groups = {f"{cell} {option}, {peer}": ["torch_ext", peer] for peer in ("plain cell", "loop")}
    return Race(groups, name, jobs, 3 * shape.flops(cell), None)


def _svdf_race(name: str, shape: Shape) -> Race:
    layer, input = torch_ext.nn.SVDF(shape.features, shape.hidden, 8), shape.input()
    reset = torch.rand(shape.steps, shape.batch) < 0.05

    def loop(x: Tensor) -> tuple[Tensor]:
        """Over the filters' taps, of which there are fewer than steps."""
        features, pieces = linear(x, layer.weights_feature), reset.cumsum(0)[..., None]
        sums = layer.bias
        for age, taps in enumerate(layer.weights_time.unbind(1)[::-1]):
            seen = torch.where(pieces[age:] == pieces[: len(x) - age], features[: len(x) - age], 0)
            sums = sums + torch.nn.functional.pad(seen * taps, (0, 0, 0, 0, age, 0))
        return (sums.relu(),)

    jobs = {"torch_ext": training(layer, input, lambda x: layer(x, reset=reset))}
    jobs["loop"] = training(layer, input, loop)
    check_equal(jobs, 1e-3)
    jobs["plain cell"] = training(layer, input)
    groups = {f"SVDF reset, {peer}": ["torch_ext", peer] for peer in ("plain cell", "loop")}
    return Race(groups, name, jobs, tolerance=None)


def races(shapes: Shapes) -> Iterator[Race]:
    for name in ("tagger", "speech"):
        if shape := shapes.get(name):
            for cell in CELLS:
                for option in SETTINGS:
                    if cell == "LSTM" or option != "return_cells":
                        yield _race(cell, option, name, shape)
            yield _svdf_race(name, shape)
