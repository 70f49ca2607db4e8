"""Batch forms and lengths, apart from any operator's equations."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext._compat import assume, is_readable
from torch_ext.cells.operator import LAYOUT, Call, Operator


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def widened(call: Call) -> Call:
    """The kernels too compute half types in float32."""
    weights, states = (_each(widen, group) for group in (call.weights, call.states))
    return call._replace(input=widen(call.input), weights=weights, states=states)


def live_steps(steps: int, lengths: Tensor) -> Tensor:
    """[T, B]: whether a step lies within its sequence."""
    return torch.arange(steps, device=lengths.device)[:, None] < lengths


def run_padded(operator: Operator, call: Call, run: Callable[[Call], list[Tensor]]) -> list[Tensor]:
    """The op's results, from a `run` that knows only zero-padded [T, B, ...] with lengths."""
    wide, groups = widened(call), groups_of(call)
    parts = zip(*(run(group.call(operator, wide)) for group in groups), strict=True)
    state_dim = operator.per_sequence["states"]
    results = [
        join_states(groups, own, state_dim) if operator.is_state(i) else unpad(groups, own, call)
        for i, own in enumerate(parts)
    ]
    return [result.to(call.input.dtype) for result in results]


def run_dense(operator: Operator, call: Call, run: Callable[[Call], list[Tensor]]) -> list[Tensor]:
    """`run_padded` for a dense batch without lengths, which then needs no masks."""
    wide, time = widened(call), int(call.batch_first)
    given = {name: getattr(wide, name) for name in operator.per_step}
    own = {name: _each(lambda t: t.transpose(0, time), each) for name, each in given.items()}
    results = (each.to(call.input.dtype) for each in run(wide._replace(**own, batch_first=False)))
    return [r if operator.is_state(i) else r.transpose(0, time) for i, r in enumerate(results)]


class Group(NamedTuple):
    """Sequences that are padded together. A dense batch that stays whole has no members or rows."""

    lengths: Tensor
    live: Tensor
    members: Any = None  # their indices in the batch
    rows: Any = None  # [T, B]: where each step lies in the input's leading dims, flattened

    def call(self, operator: Operator, whole: Call) -> Call:
        own = {name: self._pad(getattr(whole, name), whole) for name in operator.per_step}
        for name, dim in operator.per_sequence.items():
            if self.members is not None and name != "lengths":
                own[name] = _each(lambda t, dim=dim: self._take(t, dim), getattr(whole, name))
        return whole._replace(**{**LAYOUT, **own, "lengths": self.lengths})

    def _take(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.index_select(dim, self.members)

    def _pad(self, tensor: Tensor | None, whole: Call) -> Tensor | None:
        if tensor is None:
            return None
        if self.rows is not None:
            tensor = tensor.flatten(0, whole.input.dim() - 2)[torch.where(self.live, self.rows, 0)]
        elif whole.batch_first:
            tensor = tensor.transpose(0, 1)
        if tensor.dtype == torch.bool:  # a reset; ONNX Runtime has no Where for those
            return tensor & self.live
        return torch.where(self.live[..., None], tensor, 0)


def groups_of(call: Call) -> list[Group]:
    """Step t of sequence b lies in row starts[b] + shifts[t]."""
    lengths, device = call.lengths, call.input.device

    def arange(count: int) -> Tensor:
        return torch.arange(count, device=device)

    if call.batch_sizes is not None:
        counts, starts = call.batch_sizes.to(device), arange(_size(call.batch_sizes[:1].sum()))
        lengths, shifts = (starts < counts[:, None]).sum(0), counts.cumsum(0) - counts
    elif call.offsets is not None:
        lengths = call.offsets.diff() if lengths is None else lengths
        starts, shifts = call.offsets[:-1].to(device), arange(call.input.shape[0])
    else:
        steps, batch = call.input.shape[:2][:: -1 if call.batch_first else 1]
        if lengths is None or not is_readable(lengths):
            lengths = torch.full((batch,), steps) if lengths is None else lengths
            lengths = lengths.to(device, torch.int64)
            return [Group(lengths, live_steps(steps, lengths))]
        starts = arange(batch) * (steps if call.batch_first else 1)
        shifts = arange(steps) * (1 if call.batch_first else batch)

    if not is_readable(lengths):  # traced, so there is one group, as long as its longest
        lengths = lengths.to(device, torch.int64)
        if call.offsets is not None:
            shifts = arange(_size(lengths.max(), least=2))  # torch would guard on sizes 0 and 1
        live = live_steps(shifts.shape[0], lengths)
        return [Group(lengths, live, arange(starts.shape[0]), starts + shifts[:, None])]
    sizes = [int(length) for length in lengths.cpu()]  # torch.func's wrappers have no `tolist`
    lengths, groups = lengths.to(device, torch.int64), []
    for indices in _similar(sizes):
        steps = max((sizes[index] for index in indices), default=0)
        members = torch.tensor(indices, dtype=torch.int64, device=device)
        own, rows = lengths[members], starts[members] + shifts[:steps, None]
        groups.append(Group(own, live_steps(steps, own), members, rows))
    return groups


def _size(scalar: Tensor, least: int = 0) -> Any:
    size = scalar.clamp(min=least).item()
    assume(size >= least)
    return size


def _similar(lengths: Sequence[int]) -> list[list[int]]:
    """Groups of sequences in which padding at most doubles the steps."""
    groups: list[list[int]] = [[]]
    live = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        group = groups[-1]
        if group and lengths[group[0]] * (len(group) + 1) > 2 * (live + lengths[index]):
            groups.append([])
            live = 0
        groups[-1].append(index)
        live += lengths[index]
    return groups


def unpad(groups: Sequence[Group], parts: Sequence[Tensor], call: Call) -> Tensor:
    if groups[0].rows is None:
        padded = torch.where(groups[0].live[..., None], parts[0], 0)
        return padded.transpose(0, 1) if call.batch_first else padded
    leading, values = call.input.shape[:-1], torch.cat([part.flatten(0, 1) for part in parts])
    count, width = math.prod(leading), values.shape[-1]
    # Padding goes to one spare row at the end.
    rows = torch.cat([torch.where(group.live, group.rows, count).flatten() for group in groups])
    return values.new_zeros(count + 1, width).index_add(0, rows, values)[:-1].view(*leading, width)


def join_states(groups: Sequence[Group], parts: Sequence[Tensor], dim: int) -> Tensor:
    if groups[0].members is None:
        return parts[0]
    order = torch.cat([group.members for group in groups]).argsort()
    return torch.cat(list(parts), dim).index_select(dim, order)


def _each(function: Callable[..., Tensor], value: Any) -> Any:
    """For a tensor, None, or a list of them."""
    if isinstance(value, (list, tuple)):
        return [_each(function, item) for item in value]
    return None if value is None else function(value)
