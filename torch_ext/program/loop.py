"""A step over time in plain PyTorch, for any batch form: lengths, resets and both directions."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext.reference.sequences import Group, groups_of, join_states, unpad

# Takes a frame of each input, the states, and each row's sequence and time. Gives the outputs and
# the new states.
Advance = Callable[[list[Tensor], list[Tensor], Tensor, Tensor], tuple[list[Tensor], list[Tensor]]]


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
        parts.append(_run(advance, group, frames, cuts, first, fresh, reverse))
    outputs = []
    for own in zip(*(part[0] for part in parts), strict=True):
        flat = [each.reshape(*each.shape[:2], each.shape[2:].numel()) for each in own]
        output = unpad(groups, flat, batch).to(own[0].dtype)
        outputs.append(output.reshape((*leading, *own[0].shape[2:])))
    finals = zip(*(part[1] for part in parts), strict=True)
    return outputs, [join_states(groups, own, 0) for own in finals]


def _members(group: Group, tensor: Tensor | None) -> Any:
    return tensor if tensor is None or group.members is None else tensor[group.members]


def _where(mask: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(mask.reshape(*mask.shape, *[1] * (a.dim() - mask.dim())), a, b)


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
    group: Group,
    frames: list[Tensor],
    cuts: Tensor | None,
    states: list[Tensor],
    restarts: list[Tensor | None],
    reverse: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    steps, count = group.live.shape
    sequences = (
        torch.arange(count, device=group.live.device) if group.members is None else group.members
    )
    changes = [True] * len(states)
    history: list[list[Tensor]] = []
    if cuts is not None or not steps:  # to learn the outputs' shapes, and which states are constant
        now = [each[0].clone() if steps else each.new_zeros(each.shape[1:]) for each in frames]
        given = [state.clone() for state in states]
        blanks, new = advance(now, given, sequences, sequences * 0)
        changes = [a is not b or _compat.version(a) > 0 for a, b in zip(given, new, strict=True)]
        if not steps:
            return [each.new_zeros((0, *each.shape)) for each in blanks], states
    for t in reversed(range(steps)) if reverse else range(steps):
        given = [state.clone() for state in states]  # a step may change them in place
        for place, restart in enumerate(restarts) if cuts is not None else ():
            if changes[place]:
                fresh = torch.zeros_like(given[place]) if restart is None else restart
                given[place] = _where(cuts[t], fresh, given[place])  # type: ignore[index]
        now = [each[t].clone() for each in frames]
        outputs, new = advance(now, given, sequences, torch.full_like(sequences, t))
        states = [_where(group.live[t], a, b) for a, b in zip(new, states, strict=True)]
        history.append(outputs)
    ordered = history[::-1] if reverse else history
    return [torch.stack(own) for own in zip(*ordered, strict=True)], states
