"""A frozen layer's state between frames."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._checks import check_argument, check_tensor, describe_state
from torch_ext._ops import precision
from torch_ext._ops.autograd import is_differentiated
from torch_ext._ops.common import resolved
from torch_ext.frozen import _native

_FLOATS: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}


class Stream:
    """Calling it on a frame [B, I] gives a fresh [B, O]. It serves one thread at a time."""

    __slots__ = ("_stack", "_number", "_frame_shape", "_memory", "_states")

    def __init__(self, stack: _native.Stack, features: int, shapes: Sequence[Any]) -> None:
        self._stack, self._number = stack, stack.number
        self._frame_shape = (shapes[0][-2], features)
        sizes = [math.prod(shape) for shape in shapes]
        with torch.inference_mode(False):  # so that it can be set in either mode
            self._memory = torch.zeros(sum(sizes), **_FLOATS)  # one argument is cheaper than two
            parts = self._memory.split(sizes)
            self._states = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def __call__(self, frame: Tensor) -> Tensor:
        if type(frame) is Tensor and not is_differentiated(frame):
            output = _native.step(self._number, frame, self._memory)
            if output is not None:
                return output
        return self._step_unusual(frame)

    def _step_unusual(self, frame: Tensor) -> Tensor:
        check_tensor(frame, "frame")
        frame = _accepted(frame, "frame")
        check_argument(frame, "frame", self._frame_shape, "batch_size, input_size")
        output = _native.step(self._number, resolved(frame), self._memory)
        if output is None:
            raise RuntimeError(
                "a stream takes plain tensors and cannot be traced or transformed: call the "
                "frozen layer with its state instead"
            )
        return output

    @property
    def state(self) -> Any:
        """A copy, in the form of the layer's final state. Setting it copies too."""
        states = tuple(state.clone() for state in self._states)
        return states if len(states) > 1 else states[0]

    @state.setter
    def state(self, value: Any) -> None:
        if value is None:
            return self.reset()
        several = len(self._states) > 1
        if several and not (isinstance(value, (tuple, list)) and len(value) == len(self._states)):
            raise TypeError(f"state must be a pair of tensors, got {describe_state(value)}")
        pairs = list(zip(self._states, value if several else [value], strict=True))
        for index, (own, given) in enumerate(pairs):
            name = f"state[{index}]" if several else "state"
            check_argument(given, name, own.shape, "like the stream's")
            _accepted(given.detach(), name)
        for own, given in pairs:
            own.copy_(given.detach())

    def reset(self, rows: Any = None) -> None:
        """Zeroes the state of all sequences, or of `rows`: an index, indices or a bool mask [B]."""
        if rows is None:
            self._memory.zero_()
            return
        chosen = _chosen(rows, self._frame_shape[0])
        for state in self._states:
            state[..., chosen, :] = 0

    def __reduce__(self) -> Any:
        raise TypeError("a stream cannot be pickled or copied: give its `state` to a new stream")


def _accepted(tensor: Tensor, name: str) -> Tensor:
    """As the layer takes it: in float32, or under autocast in a half type."""
    tensor = precision.autocast(tensor, [], [])[0]
    _native.check_frozen_call(tensor, name)
    return tensor


def _chosen(rows: Any, count: int) -> Tensor:
    expected = f"rows must be indices in [{-count}, {count}), or a bool mask of shape [{count}]"
    try:
        chosen = torch.as_tensor(rows, device="cpu")
    except (RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{expected}, got {rows!r}") from error
    if chosen.dtype == torch.bool:
        if chosen.shape != (count,):
            raise ValueError(f"{expected}, got a mask of shape {list(chosen.shape)}")
        return chosen
    if chosen.dim() > 1 or chosen.numel() and (chosen.is_floating_point() or chosen.is_complex()):
        raise TypeError(f"{expected}, got {rows!r}")
    chosen = chosen.long()
    if ((chosen < -count) | (chosen >= count)).any():
        raise IndexError(f"{expected}, got {chosen.tolist()}")
    return chosen
