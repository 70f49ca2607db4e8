"""The streams of the built-in layers and cells, which run a native stack."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext._batch import Lengths, lengths_tensor
from torch_ext._checks import check_argument, check_tensor, checked_size, describe_state
from torch_ext._ops.common import resolved
from torch_ext._ops.prepared import EAGER, route
from torch_ext.frozen import _native
from torch_ext.frozen._stream import FLOATS, NOT_PLAIN, Stream

_OWN = ("torch.", "torch_ext.")
_TRIAL_STEPS = 16
# Of the largest output. Both are far above float32's rounding, which can tip a narrow layer's.
_TRIAL_TOLERANCE, _NARROW_TRIAL_TOLERANCE = 1e-4, 0.01


class StackStream(Stream):
    __slots__ = ("_number", "_frame_shape", "_memory", "_extras", "_tried")

    _BATCH_DIM = -2

    def __init__(self, layer: Any, batch_size: int | None, state: Any) -> None:
        first = state[0] if isinstance(state, (tuple, list)) and state else state
        rows = first.shape[-2] if isinstance(first, Tensor) and first.dim() > 1 else 1
        size = checked_size(rows if batch_size is None else batch_size, "batch_size")
        self._layer, self._size, self._number = layer, size, layer._stack.number
        self._frame_shape = (size, layer.input_size)
        shapes = layer._state_shapes(size)
        sizes = [math.prod(shape) for shape in shapes]
        with torch.inference_mode(False):  # so that it can be set in either mode
            self._memory = torch.zeros(sum(sizes), **FLOATS)  # one argument is cheaper than two
            parts = self._memory.split(sizes)
            self._states = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        self._start = None
        if state is not None:
            pairs = zip(self._checked(state, 1 if rows == 1 else size), shapes, strict=True)
            self._start = [given.clone().expand(shape) for given, shape in pairs]
        # What a call of the layer runs besides its kernel: a user's forward, and tables of hooks.
        self._extras = [users_methods(layer), *_compat.forward_hook_tables(layer)]
        self._tried: list[Any] = []
        self._try_extras()
        self.reset()

    def __call__(self, frame: Tensor) -> Tensor:
        if type(frame) is Tensor and not any(self._extras) and route(frame) == EAGER:
            output = _native.step(self._number, frame, self._memory)
            if output is not None:
                return output
        check_tensor(frame, "frame")
        frame = _native.accepted(frame, "frame")
        check_argument(frame, "frame", self._frame_shape, "batch_size, input_size")
        return self.run(frame[None])[0]

    def run(self, chunk: Tensor, lengths: Lengths | None = None) -> Tensor:
        check_tensor(chunk, "chunk")
        chunk = _native.accepted(chunk, "chunk")
        steps = "T" if chunk.is_nested or not chunk.dim() else chunk.shape[0]
        check_argument(chunk, "chunk", (steps, *self._frame_shape), "time, batch_size, input_size")
        counts = None if lengths is None else lengths_tensor(lengths, chunk)
        if any(self._extras) and _compat.is_readable(chunk) and not _compat.is_traced():
            self._try_extras()
            return self._run_through_layer(chunk, counts)
        outputs = _native.chunk(self._number, resolved(chunk), self._memory, counts)
        if outputs is None:
            raise RuntimeError(NOT_PLAIN)
        return outputs

    def _run_through_layer(self, chunk: Tensor, lengths: Tensor | None) -> Tensor:
        """A user's forward may know no lengths, so it gets every row, a step at a time."""
        # The kernel checks the lengths, on a copy of the state.
        _native.chunk(self._number, resolved(chunk), self._memory.clone(), lengths)
        if not len(chunk):
            return self._call_layer(chunk, self.state)[0]
        state, outputs = self.state, []
        for step, frame in enumerate(chunk.split(1)):
            if lengths is None:
                output, state = self._call_layer(frame, state)
            else:
                live = (lengths > step)[:, None]
                before = [each.clone() for each in self._checked(state, self._size)]
                output, state = self._call_layer(frame.where(live, 0), state)
                output = output.where(live.view(-1, *[1] * (output.dim() - 2)), 0)
                pairs = zip(self._checked(state, self._size), before, strict=True)
                state = self._in_form([new.where(live, old) for new, old in pairs])
            outputs.append(output)
        self.state = state
        return torch.cat(outputs)

    def _call_layer(self, frames: Tensor, *state: Any) -> tuple[Tensor, Any]:
        """With time as the first dim of the frames and of the outputs."""
        time = int(self._layer.batch_first)
        results = self._layer(frames.transpose(0, time), *state)
        if not (isinstance(results, (tuple, list)) and len(results) == 2):
            raise TypeError(f"it must return (output, state), got {describe_state(results)}")
        check_tensor(results[0], "its output")
        outputs = results[0].transpose(0, time)
        if len(outputs) != len(frames):
            raise ValueError(f"it must give {len(frames)} steps, got {len(outputs)}")
        return outputs, results[1]

    def _try_extras(self) -> None:
        """Refuses a forward or hooks that need the whole sequence, once for each set of them."""
        own = [key for table in self._extras[:3] for key in table]  # not the global hooks
        if not own or own == self._tried:
            return
        generator = torch.Generator().manual_seed(0)
        frames = torch.randn(_TRIAL_STEPS, *self._frame_shape, generator=generator, **FLOATS)
        refusal = "a layer with this forward or these hooks cannot stream"
        try:
            whole, state, steps = self._call_layer(frames.clone())[0], self._initial_state(), []
            for frame in frames.split(1):
                output, state = self._call_layer(frame, state)
                steps.append(output)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise ValueError(f"{refusal}: {error}") from error
        is_narrow = self._layer.frozen_dtype != torch.float32
        tolerance = _NARROW_TRIAL_TOLERANCE if is_narrow else _TRIAL_TOLERANCE
        if (torch.cat(steps) - whole).abs().max() > tolerance * whole.abs().max():
            raise ValueError(f"{refusal}: frame by frame it gives other results than in one call")
        self._tried = own

    def _initial_state(self) -> Any:
        """A forward or a pre-hook may have its own, which is the final state after no steps."""
        if any(self._extras[:2]):
            return self._call_layer(torch.zeros(0, *self._frame_shape, **FLOATS))[1]
        return self._zeros()

    def _zeros(self) -> Any:
        return self._in_form([torch.zeros_like(state) for state in self._states])

    def _layer_s_start(self) -> list[Tensor] | None:
        return self._checked(self._initial_state(), self._size) if any(self._extras[:2]) else None

    def _in_form(self, states: list[Tensor]) -> Any:
        return tuple(states) if len(states) > 1 else states[0]

    def _named_parts(self, state: Any) -> Sequence[tuple[str, Any]]:
        if len(self._states) == 1:
            return [("state", state)]
        if not (isinstance(state, (tuple, list)) and len(state) == len(self._states)):
            raise TypeError(f"state must be a pair of tensors, got {describe_state(state)}")
        return [(f"state[{index}]", each) for index, each in enumerate(state)]

    def _as_held(self, part: Tensor, name: str, place: int) -> Tensor:
        return _native.accepted(part, name)


class CellStream(StackStream):
    """A step's output is the first tensor of the new state."""

    __slots__ = ()

    def _call_layer(self, frames: Tensor, *state: Any) -> tuple[Tensor, Any]:
        outputs = [frames.new_zeros(0, *self._states[0].shape)]
        for frame in frames:
            state = (self._layer(frame, *state),)
            outputs.append(self._checked(state[0], self._size)[0][None])
        return torch.cat(outputs), state[0] if state else self._zeros()


def users_methods(layer: Any) -> list[str]:
    """Those that a subclass or the instance has put in the place of ours."""
    theirs = [kind for kind in type(layer).__mro__ if not kind.__module__.startswith(_OWN)]
    names = ("forward", "__call__")
    return [name for name in names if any(name in vars(each) for each in (layer, *theirs))]
