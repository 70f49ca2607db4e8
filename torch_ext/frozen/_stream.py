"""A frozen layer's state between frames: what every kind of stream does with it."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_ext._batch import Lengths
from torch_ext._checks import check_argument

FLOATS: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
NOT_PLAIN = (
    "a stream takes plain tensors and cannot be traced or transformed: call the frozen layer with "
    "its state instead"
)


class Stream:
    """Calling it on a frame [B, I] gives a fresh [B, O]. It serves one thread at a time."""

    __slots__ = ("_layer", "_size", "_states", "_start")

    _BATCH_DIM: ClassVar[int]  # of the states
    _layer: Any
    _size: int
    _states: list[Tensor]  # the native code updates these where they lie
    _start: list[Tensor] | None  # what `stream` was given

    def __call__(self, frame: Any) -> Any:
        raise NotImplementedError

    def run(self, chunk: Any, lengths: Lengths | None = None) -> Any:
        """Takes several frames [T, B, I], whatever `batch_first` says, and gives [T, B, O].

        Args:
            lengths: how many of the frames each row has. Later ones are never read and give zeros,
                so a row with none keeps its state.
        """
        raise NotImplementedError

    @property
    def state(self) -> Any:
        """A copy, in the form of the layer's final state. Setting it copies too."""
        return self._in_form([own.clone() for own in self._states])

    @state.setter
    def state(self, value: Any) -> None:
        self.set_state(None, value)

    def get_state(self, rows: Any) -> Any:
        """A copy of the state of `rows` alone, as for a batch of that many.

        `rows` is an index, indices, or a mask of shape [B]: bool, or uint8 or a float type with
        zeros and ones.
        """
        chosen = _chosen(rows, self._size)
        return self._in_form([own.index_select(self._BATCH_DIM, chosen) for own in self._states])

    def set_state(self, rows: Any, state: Any) -> None:
        """Gives `rows` a state like that from `get_state`, and leaves the others alone."""
        if state is None:
            return self.reset(rows)
        chosen = _chosen(rows, self._size)
        if len(set(chosen.tolist())) < len(chosen):
            raise ValueError(f"rows must name each row once, got {chosen.tolist()}")
        for own, given in zip(self._states, self._checked(state, len(chosen)), strict=True):
            own.index_copy_(self._BATCH_DIM, chosen, given)

    def reset(self, rows: Any = None) -> None:
        """Takes all sequences back to the first state, or only `rows`, as for `get_state`."""
        chosen, dim = _chosen(rows, self._size), self._BATCH_DIM
        start = self._start or self._layer_s_start()
        for index, own in enumerate(self._states):
            if start:
                own.index_copy_(dim, chosen, start[index].index_select(dim, chosen))
            else:
                own.index_fill_(dim, chosen, 0)

    def __reduce__(self) -> Any:
        raise TypeError("a stream cannot be pickled or copied: give its `state` to a new stream")

    def _checked(self, state: Any, count: int) -> list[Tensor]:
        """The tensors of a state for `count` rows, in float32."""
        tensors = []
        for place, (name, given) in enumerate(self._named_parts(state)):
            shape = list(self._states[place].shape)
            shape[self._BATCH_DIM] = count
            check_argument(given, name, shape, "like the stream's")
            tensors.append(self._as_held(given.detach(), name, place))
        return tensors

    # Each kind of stream has its own version of the rest.

    def _in_form(self, states: list[Tensor]) -> Any:
        raise NotImplementedError

    def _named_parts(self, state: Any) -> Sequence[tuple[str, Any]]:
        raise NotImplementedError

    def _as_held(self, part: Tensor, name: str, place: int) -> Tensor:
        raise NotImplementedError

    def _layer_s_start(self) -> list[Tensor] | None:
        """None stands for zeros."""
        return None


def _chosen(rows: Any, count: int) -> Tensor:
    """As indices from zero."""
    if rows is None:
        return torch.arange(count, device="cpu")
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
        return chosen.nonzero()[:, 0]
    if fits_a_mask and len(set(values)) < count:
        raise ValueError(f"{expected}, got integers that could be either: make {values} bool")
    if not all(-count <= value < count for value in values):
        raise IndexError(f"{expected}, got {values}")
    return torch.tensor([value % count for value in values], dtype=torch.int64, device="cpu")
