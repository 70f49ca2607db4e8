"""Runs a cell's step over time: directions, resets, recurrent dropout and zoneout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_ext.cells.cell import Cell
from torch_ext.cells.operator import BACKWARD, Call
from torch_ext.reference.activations import decode
from torch_ext.reference.sequences import live_steps, run_padded

Named = dict[str, Tensor]
# prepare(fixed) gives advance(states, now), where `now` is one step of each per-step tensor.
Prepare = Callable[[Named], Callable[[list[Tensor], Named], list[Tensor]]]
# loop(prepare, fixed, per_step, states, kept) gives the final states, and the first `kept` of the
# states at every step.
Loop = Callable[[Prepare, Named, Named, list[Tensor], int], tuple[list[Tensor], list[Tensor]]]


def function_of(cell: Cell) -> Callable[..., list[Tensor]]:
    def function(*args: Any, **named: Any) -> list[Tensor]:
        return recur(cell, cell.Call(*args, **named), python_loop)

    function.__name__ = function.__qualname__ = cell.name
    function.__module__ = __package__
    function.__doc__ = f"`torch.ops.torch_ext.{cell.name}` in plain PyTorch."
    return function


def recur(cell: Cell, call: Call, loop: Loop, in_form: Any = run_padded) -> list[Tensor]:
    def run(padded: Call) -> list[Tensor]:
        own = [_direction(cell, padded, d, loop) for d in range(cell.direction_count(padded))]
        finals, sequences = (zip(*parts, strict=True) for parts in zip(*own, strict=True))
        output, *others = (torch.cat(parts, -1) for parts in sequences)
        output = output if cell.returned(call) else output[..., :0]
        return [output, *map(torch.stack, finals), *others]

    return in_form(cell, call, run)


def python_loop(
    prepare: Prepare, fixed: Named, per_step: Named, states: list[Tensor], kept: int
) -> tuple[list[Tensor], list[Tensor]]:
    advance, history = prepare(fixed), []
    for now in zip(*(tensor.unbind() for tensor in per_step.values()), strict=True):
        states = advance(states, dict(zip(per_step, now, strict=True)))
        history.append(states)
    if not history:
        return states, [state.new_zeros(0, *state.shape) for state in states[:kept]]
    return states, [torch.stack([own[part] for own in history]) for part in range(kept)]


def _direction(cell: Cell, call: Call, index: int, loop: Loop) -> tuple[list[Tensor], list[Tensor]]:
    x, widths = call.input, cell.state_widths(cell.sizes(call))
    reverse = index == 1 or call.direction == BACKWARD
    initial, restarts = call.states[: len(widths)], call.states[len(widths) :]
    states = [
        x.new_zeros(x.shape[1], width) if given is None else given[index]
        for given, width in zip(initial, widths, strict=True)
    ]
    fixed = {stem: w for stem, w in cell.directions(call)[index].items() if w is not None}
    per_step = {"x": x}
    if call.lengths is not None:
        per_step["live"] = live_steps(x.shape[0], call.lengths)
    if (reset := call.reset) is not None:
        # Whether the state starts again just before a step.
        per_step["cut"] = torch.cat([reset[1:], torch.zeros_like(reset[:1])]) if reverse else reset
        for name, given in zip(cell.states, restarts, strict=False):
            if given is not None:
                fixed[f"restart {name}"] = given[index]
    if call.dropout_mask is not None:
        fixed["scale"] = call.dropout_mask[index].to(x.dtype) / (1 - call.recurrent_dropout)
    if call.zoneout_mask is not None:
        for bit, (name, width) in enumerate(zip(cell.states, widths, strict=True)):
            bits = call.zoneout_mask.narrow(-1, index * max(widths), width)
            per_step[f"keep {name}"] = bits & (1 << bit) != 0
    if reverse:
        per_step = {name: tensor.flip(0) for name, tensor in per_step.items()}
    prepare = partial(_prepare, cell, call, index)
    finals, sequences = loop(prepare, fixed, per_step, states, max(cell.returned(call), 1))
    return finals, [sequence.flip(0) if reverse else sequence for sequence in sequences]


def _prepare(
    cell: Cell, call: Call, index: int, fixed: Named
) -> Callable[[list[Tensor], Named], list[Tensor]]:
    """Every tensor comes through `fixed` and `now`, as the body of a traced loop needs it."""
    functions = decode(call.activations, index, *cell.activations)
    step = cell.step(call, {stem: fixed.get(stem) for stem in cell.stems}, functions)

    def advance(states: list[Tensor], now: Named) -> list[Tensor]:
        start = states
        if "cut" in now:
            start = [
                torch.where(now["cut"][:, None], fixed.get(f"restart {name}", 0), state)
                for name, state in zip(cell.states, states, strict=True)
            ]
        h = start[0] * fixed["scale"] if "scale" in fixed else start[0]
        results = step(now["x"], h, start)
        for part, name in enumerate(cell.states):
            old, new = start[part], results[part]
            if call.zoneout_mask is not None:
                new = torch.where(now[f"keep {name}"], old, new)
            elif call.zoneout is not None:
                new = call.zoneout[part] * old + (1 - call.zoneout[part]) * new
            if "live" in now:
                new = torch.where(now["live"][:, None], new, states[part])
            results[part] = new
        return results

    return advance
