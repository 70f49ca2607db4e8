"""A frozen layer's state between frames."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext._checks import check_argument, check_tensor, describe_state
from torch_ext._ops import precision
from torch_ext._ops.common import resolved
from torch_ext._ops.prepared import EAGER, route
from torch_ext.frozen import _native

_FLOATS: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
_OWN = ("torch.", "torch_ext.")
_TRIAL_STEPS = 3
# Of the largest output. It is far above float32's rounding, which can tip an int8 layer's.
_TRIAL_TOLERANCE = 0.01


class Stream:
    """Calling it on a frame [B, I] gives a fresh [B, O]. It serves one thread at a time."""

    __slots__ = ("_layer", "_number", "_frame_shape", "_memory", "_states", "_extras", "_tried")

    def __init__(self, layer: Any, batch_size: int) -> None:
        self._layer, self._number = layer, layer._stack.number
        self._frame_shape = (batch_size, layer.input_size)
        shapes = layer._state_shapes(batch_size)
        sizes = [math.prod(shape) for shape in shapes]
        with torch.inference_mode(False):  # so that it can be set in either mode
            self._memory = torch.zeros(sum(sizes), **_FLOATS)  # one argument is cheaper than two
            parts = self._memory.split(sizes)
            self._states = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        # What a call of the layer runs besides its kernel: a user's forward, and tables of hooks.
        self._extras = [_users_methods(layer), *_compat.forward_hook_tables(layer)]
        self._tried: list[Any] = []
        self._try_extras()
        self.reset()

    def __call__(self, frame: Tensor) -> Tensor:
        if type(frame) is Tensor and not any(self._extras) and route(frame) == EAGER:
            output = _native.step(self._number, frame, self._memory)
            if output is not None:
                return output
        return self._step_unusual(frame)

    def _step_unusual(self, frame: Tensor) -> Tensor:
        check_tensor(frame, "frame")
        frame = _accepted(frame, "frame")
        check_argument(frame, "frame", self._frame_shape, "batch_size, input_size")
        if any(self._extras) and _compat.is_readable(frame) and not _compat.is_recorded():
            self._try_extras()
            outputs, self.state = self._call_layer(frame[None], self.state)
            return outputs[0]
        output = _native.step(self._number, resolved(frame), self._memory)
        if output is None:
            raise RuntimeError(
                "a stream takes plain tensors and cannot be traced or transformed: call the "
                "frozen layer with its state instead"
            )
        return output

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
        frames = torch.randn(_TRIAL_STEPS, *self._frame_shape, generator=generator, **_FLOATS)
        refusal = "a layer with this forward or these hooks cannot stream"
        try:
            whole, state, steps = self._call_layer(frames.clone())[0], self._initial_state(), []
            for frame in frames.split(1):
                output, state = self._call_layer(frame, state)
                steps.append(output)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise ValueError(f"{refusal}: {error}") from error
        if (torch.cat(steps) - whole).abs().max() > _TRIAL_TOLERANCE * whole.abs().max():
            raise ValueError(f"{refusal}: frame by frame it gives other results than in one call")
        self._tried = own

    def _initial_state(self) -> Any:
        """A forward or a pre-hook may have its own, which is the final state after no steps."""
        if any(self._extras[:2]):
            return self._call_layer(torch.zeros(0, *self._frame_shape, **_FLOATS))[1]
        return self._like_the_layer_s([torch.zeros_like(state) for state in self._states])

    @staticmethod
    def _like_the_layer_s(states: list[Tensor]) -> Any:
        return tuple(states) if len(states) > 1 else states[0]

    @property
    def state(self) -> Any:
        """A copy, in the form of the layer's final state. Setting it copies too."""
        return self._like_the_layer_s([state.clone() for state in self._states])

    @state.setter
    def state(self, value: Any) -> None:
        if value is None:
            return self.reset()
        for own, given in self._paired(value):
            own.copy_(given)

    def _paired(self, value: Any) -> list[tuple[Tensor, Tensor]]:
        """Checks a state, and gives each of its tensors after the stream's own."""
        several = len(self._states) > 1
        if several and not (isinstance(value, (tuple, list)) and len(value) == len(self._states)):
            raise TypeError(f"state must be a pair of tensors, got {describe_state(value)}")
        pairs = []
        for index, own in enumerate(self._states):
            name, given = (f"state[{index}]", value[index]) if several else ("state", value)
            check_argument(given, name, own.shape, "like the stream's")
            pairs.append((own, _accepted(given.detach(), name)))
        return pairs

    def reset(self, rows: Any = None) -> None:
        """Starts all sequences again, or `rows`: an index, indices, or a mask of shape [B].

        A mask is bool, or uint8 or a float type with zeros and ones.
        """
        chosen = slice(None) if rows is None else _chosen(rows, self._frame_shape[0])
        if any(self._extras[:2]):
            for own, initial in self._paired(self._initial_state()):
                own[..., chosen, :] = initial[..., chosen, :]
        else:
            for own in self._states:
                own[..., chosen, :] = 0

    def __reduce__(self) -> Any:
        raise TypeError("a stream cannot be pickled or copied: give its `state` to a new stream")


def _users_methods(layer: Any) -> list[str]:
    """Those that a subclass or the instance has put in the place of ours."""
    theirs = [kind for kind in type(layer).__mro__ if not kind.__module__.startswith(_OWN)]
    names = ("forward", "__call__")
    return [name for name in names if any(name in vars(each) for each in (layer, *theirs))]


def _accepted(tensor: Tensor, name: str) -> Tensor:
    """As the layer takes it: in float32, or under autocast in a half type."""
    tensor = precision.autocast(tensor, [], [])[0]
    _native.check_frozen_call(tensor, name)
    return tensor


def _chosen(rows: Any, count: int) -> Tensor:
    expected = f"rows must be indices in [{-count}, {count}), or a mask of shape [{count}]"
    try:
        chosen = torch.as_tensor(rows, device="cpu")
    except (RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{expected}, got {rows!r}") from error
    if chosen.dim() > 1 or chosen.is_complex():
        raise TypeError(f"{expected}, got {rows!r}")
    values = chosen.flatten().tolist()
    fits_a_mask = len(values) == count and set(values) <= {0, 1}
    if values and (chosen.dtype in (torch.bool, torch.uint8) or chosen.is_floating_point()):
        if not fits_a_mask or chosen.dim() == 0:
            got = f"a mask of shape {list(chosen.shape)}: {values}"
            raise ValueError(f"{expected} with only zeros and ones, got {got}")
        return chosen != 0
    if fits_a_mask and len(set(values)) < count:
        raise ValueError(f"{expected}, got integers that could be either: make {values} bool")
    if not all(-count <= value < count for value in values):
        raise IndexError(f"{expected}, got {values}")
    return chosen.long()
