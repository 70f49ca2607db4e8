"""Batch forms, lengths, resets and directions, apart from any cell."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

FORWARD, BACKWARD, BIDIRECTIONAL = range(3)

# step(x [B, I], states) gives the next states, of which the first is the output.
Step = Callable[[Tensor, list[Tensor]], list[Tensor]]
# make_step(index, weights) gives that direction's step and the widths of its states.
MakeStep = Callable[[int, list[Tensor | None]], tuple[Step, list[int]]]


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class Layout:
    """Moves per-step tensors between the input's form and zero-padded [T, B, ...]."""

    def __init__(
        self,
        input: Tensor,
        lengths: Tensor | None,
        offsets: Tensor | None,
        batch_sizes: Tensor | None,
        batch_first: bool,
    ) -> None:
        device = input.device
        self.batch_first, self.row_count = batch_first, input.shape[0]
        self.rows: Tensor | None = None  # [T, B], where each step of jagged or packed data lies
        if batch_sizes is not None:
            counts = batch_sizes.to(device)[:, None]
            sequences = torch.arange(int(batch_sizes[0]), device=device)
            steps, lengths = len(counts), (sequences < counts).sum(0)
            self.rows = counts.cumsum(0) - counts + sequences
        elif offsets is not None:
            lengths = offsets.diff() if lengths is None else lengths
            steps = int(lengths.max()) if len(lengths) else 0
            self.rows = offsets[:-1] + torch.arange(steps, device=device)[:, None]
        else:
            steps = input.shape[1 if batch_first else 0]
            if lengths is None:
                lengths = torch.full((input.shape[0 if batch_first else 1],), steps)
        self.lengths = lengths.to(device, torch.int64)
        self.live = torch.arange(steps, device=device)[:, None] < self.lengths

    def pad(self, tensor: Tensor) -> Tensor:
        if self.rows is not None:
            tensor = tensor[torch.where(self.live, self.rows, 0)]
        elif self.batch_first:
            tensor = tensor.transpose(0, 1)
        if tensor.dtype == torch.bool:  # a reset; ONNX Runtime has no Where for those
            return tensor & self.live
        return torch.where(self.live[..., None], tensor, 0)

    def unpad(self, padded: Tensor) -> Tensor:
        padded = torch.where(self.live[..., None], padded, 0)
        if self.rows is None:
            return padded.transpose(0, 1) if self.batch_first else padded
        # Padding goes to one spare row at the end.
        rows = torch.where(self.live, self.rows, self.row_count)
        result = padded.new_zeros(self.row_count + 1, padded.shape[-1])
        return result.index_add(0, rows.flatten(), padded.flatten(0, 1))[:-1]


def cuts(reset: Tensor, reverse: bool) -> Tensor:
    """For a padded `reset`, whether the state is zeroed just before each step is visited."""
    return torch.cat([reset[1:], torch.zeros_like(reset[:1])]) if reverse else reset


def advance(
    step: Step, x: Tensor, states: list[Tensor], live: Tensor, cut: Tensor | None
) -> list[Tensor]:
    """One step of a padded batch: sequences that are not live keep their states."""
    start = states if cut is None else [torch.where(cut[:, None], 0, state) for state in states]
    pairs = zip(step(x, start), states, strict=True)
    return [torch.where(live[:, None], new, old) for new, old in pairs]


def recur(
    make_step: MakeStep,
    input: Tensor,
    weights: Sequence[Tensor | None],
    states: Sequence[Tensor | None],
    layout: Layout,
    reset: Tensor | None,
    direction: int,
) -> list[Tensor]:
    """Runs each direction."""
    x = layout.pad(widen(input))
    steps, batch = x.shape[:2]
    count = 2 if direction == BIDIRECTIONAL else 1
    slots = len(weights) // count
    outputs, finals = [], []
    for index in range(count):
        own = [None if w is None else widen(w) for w in weights[index * slots :][:slots]]
        step, widths = make_step(index, own)
        state = [
            x.new_zeros(batch, width) if given is None else widen(given[index])
            for given, width in zip(states, widths, strict=True)
        ]
        reverse = index == 1 or direction == BACKWARD
        cut = [None] * steps if reset is None else cuts(layout.pad(reset), reverse)
        hidden, frames = [state[0]] * steps, x.unbind()
        for t in reversed(range(steps)) if reverse else range(steps):
            state = advance(step, frames[t], state, layout.live[t], cut[t])
            hidden[t] = state[0]
        outputs.append(torch.stack(hidden) if steps else x.new_zeros(0, batch, widths[0]))
        finals.append(state)
    results = [layout.unpad(torch.cat(outputs, -1)), *map(torch.stack, zip(*finals, strict=True))]
    return [result.to(input.dtype) for result in results]
