"""A step over time in plain PyTorch, for any batch form: lengths, resets and both directions."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext.reference.recurrence import Loop, Named, python_loop
from torch_ext.reference.sequences import Group, groups_of, join_states, unpad

# Takes a frame of each input, the states, the shared tensors, and each row's sequence and time.
# Gives the outputs and the new states.
Advance = Callable[..., tuple[list[Tensor], list[Tensor]]]


def over_time(
    advance: Advance,
    inputs: Sequence[Tensor],
    states: Sequence[Tensor],
    restarts: Sequence[Tensor | None],
    reverse: bool,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    batch_sizes: Tensor | None = None,
    reset: Tensor | None = None,
    batch_first: bool = False,
    shared: Sequence[Tensor] = (),  # a traced loop's body may use no tensor that it is not given
    loop: Loop = python_loop,
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the final states. A state that a step returns unchanged is never reset."""
    leading = inputs[0].shape[: 2 if offsets is None and batch_sizes is None else 1]
    batch: Any = SimpleNamespace(
        input=inputs[0].new_empty((*leading, 0)),
        lengths=lengths,
        offsets=offsets,
        batch_sizes=batch_sizes,
        batch_first=batch_first,
    )
    groups, parts = groups_of(batch), []
    for group in groups:
        frames = [_padded(group, each, batch) for each in inputs]
        cuts = None if reset is None else _padded(group, reset, batch) & group.live
        if cuts is not None and reverse:
            cuts = torch.cat([cuts[1:], torch.zeros_like(cuts[:1])])
        first, fresh = ([_members(group, each) for each in kind] for kind in (states, restarts))
        parts.append(_run(advance, loop, group, frames, cuts, first, fresh, shared, reverse))
    outputs = []
    for own in zip(*(part[0] for part in parts), strict=True):
        flat = [each.reshape(*each.shape[:2], math.prod(each.shape[2:])) for each in own]
        output = unpad(groups, flat, batch).to(own[0].dtype)
        outputs.append(output.reshape((*leading, *own[0].shape[2:])))
    finals = zip(*(part[1] for part in parts), strict=True)
    return outputs, [join_states(groups, own, 0) for own in finals]


def _members(group: Group, tensor: Tensor | None) -> Any:
    return tensor if tensor is None or group.members is None else tensor[group.members]


def _where(mask: Tensor, a: Tensor, b: Tensor) -> Tensor:
    mask = mask.reshape(*mask.shape, *[1] * (a.dim() - mask.dim()))
    if a.dtype == torch.bool:  # ONNX Runtime has no Where for those
        return (mask & a) | (~mask & b)
    return torch.where(mask, a, b)


def _padded(group: Group, tensor: Tensor, batch: Any) -> Tensor:
    """[T, B, ...]. Padding repeats the first frame, on which the step's gradient is finite."""
    if group.rows is not None:
        tensor = tensor.flatten(0, batch.input.dim() - 2)[torch.where(group.live, group.rows, 0)]
    elif batch.batch_first:
        tensor = tensor.transpose(0, 1)
    first = _where(group.live[:1], tensor[:1], torch.zeros_like(tensor[:1]))
    return _where(group.live, tensor, first)


def _run(
    advance: Advance,
    loop: Loop,
    group: Group,
    frames: list[Tensor],
    cuts: Tensor | None,
    states: list[Tensor],
    restarts: list[Tensor | None],
    shared: Sequence[Tensor],
    reverse: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    (steps, count), device = group.live.shape, group.live.device
    sequences = torch.arange(count, device=device) if group.members is None else group.members
    # One step apart shows the outputs' shapes, and which states are constant.
    given = [state.clone() for state in states]
    trial = [each[:1].sum(0, dtype=each.dtype) for each in frames]
    blanks, new = advance(trial, given, shared, sequences, sequences * 0)
    carried = [i for i, each in enumerate(given) if new[i] is not each or _compat.version(each)]

    per_step = {"live": group.live, "time": torch.arange(steps, device=device)}
    per_step |= _named("frame", frames) | ({} if cuts is None else {"cut": cuts})
    fixed = {"sequences": sequences} | _named("shared", shared) | _named("restart", restarts)
    fixed |= _named("constant", [None if i in carried else s for i, s in enumerate(states)])

    def prepare(fixed: Named) -> Callable[[list[Tensor], Named], list[Tensor]]:
        def step(before: list[Tensor], now: Named) -> list[Tensor]:
            old = dict(zip(carried, before[len(blanks) :], strict=True))
            # Copies, since a step may change its arguments in place.
            given = [old.get(i, fixed.get(f"constant {i}")).clone() for i in range(len(states))]  # type: ignore[union-attr]
            for i in carried if "cut" in now else ():
                fresh = fixed.get(f"restart {i}", torch.zeros_like(given[i]))
                given[i] = _where(now["cut"], fresh, given[i])
            outputs, new = advance(
                [now[f"frame {i}"].clone() for i in range(len(frames))],
                given,
                [fixed[f"shared {i}"] for i in range(len(shared))],
                fixed["sequences"],
                now["time"].expand_as(fixed["sequences"]),
            )
            return [*outputs, *(_where(now["live"], new[i], old[i]) for i in carried)]

        return step

    if reverse:
        per_step = {name: each.flip(0) for name, each in per_step.items()}
    first = [*map(torch.zeros_like, blanks), *(states[i] for i in carried)]
    last, outputs = loop(prepare, fixed, per_step, first, len(blanks))
    finals = dict(zip(carried, last[len(blanks) :], strict=True))
    outputs = [each.flip(0) for each in outputs] if reverse else outputs
    return outputs, [finals.get(i, state) for i, state in enumerate(states)]


def _named(name: str, tensors: Sequence[Tensor | None]) -> Named:
    return {f"{name} {i}": each for i, each in enumerate(tensors) if each is not None}
