"""Takes dense, jagged and packed batches apart for the ops, and puts results back in that form."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torch_ext._checks import (
    CallError,
    check_argument,
    check_features,
    check_storage,
    check_tensor,
    checked_flag,
)
from torch_ext._compat import assert_async, cached_extremes, is_readable, ragged_dim
from torch_ext._jagged import jagged_like

Lengths = Tensor | Sequence[float]


class Batch:
    """`values` and `layout`, the op's arguments that describe them, by name."""

    __slots__ = ("source", "values", "layout", "jagged", "packed")

    def __init__(
        self,
        input: Any,
        lengths: Lengths | None,
        reset: Any,
        batch_first: bool,
        allow_packed: bool = False,
        jagged_rank: int | None = 3,
    ) -> None:
        self.source = self.values = input
        self.packed = allow_packed and isinstance(input, PackedSequence)
        self.jagged = False
        self.layout: dict[str, Any] = {}
        if not self.packed:
            check_tensor(input, "input")
            self.jagged = input.is_nested
        if self.packed or self.jagged:
            if lengths is not None:
                raise ValueError("lengths must be None: nested and packed input carry their own")
            if self.packed:
                self.values, self.layout = input.data, {"batch_sizes": input.batch_sizes}
            else:
                self.values = _jagged_values(input, "input", jagged_rank)
                self.layout = {"offsets": input.offsets(), "lengths": input.lengths()}
                _, longest = cached_extremes(input)
                if longest is not None and not input.is_cpu:  # it spares a GPU a wait for the host
                    self.layout["longest"] = longest
        elif lengths is not None:
            self.layout["lengths"] = lengths_tensor(lengths, input)
        if batch_first is not False and checked_flag(batch_first, "batch_first"):
            self.layout["batch_first"] = True
        if reset is not None:
            reset = self.companion(reset, "reset", 2)
            self.layout["reset"] = reset if reset.dtype == torch.bool else self._flags(reset)

    def _flags(self, reset: Tensor) -> Tensor:
        """From numbers, in which reinforcement-learning libraries keep `done`."""
        expected = "reset must be bool, or hold only 0 and 1"
        if reset.is_complex():
            raise TypeError(f"{expected}, got {reset.dtype}")
        check_storage(reset, "reset")
        flags, lengths = reset == 1, self.layout.get("lengths")
        valid = flags | (reset == 0)
        if lengths is not None and reset.dim() == 2:  # dense padding may hold anything
            by_sequence = "batch_first" in self.layout
            count, steps = reset.shape if by_sequence else reset.shape[::-1]
            if lengths.shape == (count,):  # or the op refuses them
                ends = lengths.to(reset.device, torch.int64, non_blocking=lengths.is_cpu)[:, None]
                padding = torch.arange(steps, device=reset.device) >= ends
                valid = valid | (padding if by_sequence else padding.T)
        if not (reset.is_cpu and is_readable(valid)):
            # Without waiting for the values. vmap has no rule for the assertion.
            whole = valid if torch.compiler.is_compiling() else torch.func.debug_unwrap(valid)
            assert_async(whole.all(), expected)
        elif not valid.all():
            raise CallError(f"{expected}, got {reset[~valid][0].item()}")
        return flags

    def companion(self, other: Any, name: str, rank: int | None) -> Tensor:
        """The values of a per-step argument, which must come in the same form as the input."""
        source = self.source
        if self.packed:
            if not isinstance(other, PackedSequence):
                raise TypeError(
                    f"{name} must be packed, like the input, got {type(other).__name__}"
                )
            _check_same(other.batch_sizes, source.batch_sizes, name)
            _check_same(other.sorted_indices, source.sorted_indices, name)
            return other.data
        check_tensor(other, name)
        if other.is_nested != self.jagged:
            forms = ("dense", "nested")
            raise TypeError(
                f"{name} must be {forms[self.jagged]}, like the input, got {forms[other.is_nested]}"
            )
        if not self.jagged:
            return other
        values = _jagged_values(other, name, rank)
        _check_same(other.offsets(), source.offsets(), name)
        _check_same(other.lengths(), source.lengths(), name)
        return values

    def check_features(self, input_size: int) -> None:
        """For a module, which also takes one sequence, but has given that a batch dim by now."""
        shape = self.values.shape
        if len(shape) != 3 and not (self.packed or self.jagged):
            order = "batch, time" if "batch_first" in self.layout else "time, batch"
            raise CallError(
                f"input must have shape [{order}, features] or [time, features], got {list(shape)}"
            )
        check_features(shape[-1], input_size)

    def sort(self, state: Tensor, dim: int) -> Tensor:
        """Puts a state's sequences in the order of packed input's rows."""
        order = self.source.sorted_indices
        check_storage(state, "the state")
        return state if order is None else state.index_select(dim, order)

    def unsort(self, state: Tensor, dim: int) -> Tensor:
        order = self.source.unsorted_indices if self.packed else None
        return state if order is None else state.index_select(dim, order)

    def count(self) -> int | str:
        """The number of sequences, or "B" where only the op can tell."""
        source = self.source
        if self.jagged:
            return source.size(0)
        if not self.packed:
            return source.shape[0 if "batch_first" in self.layout else 1]
        if source.sorted_indices is not None:
            return source.sorted_indices.shape[0]
        return "B" if torch.compiler.is_compiling() else int(source.batch_sizes[:1].sum())

    def size(self) -> int:
        """`count`, even where the compiler must then treat it as depending on the data."""
        count = self.count()
        return self.source.batch_sizes[:1].sum().item() if isinstance(count, str) else count

    def wrap(self, values: Tensor) -> Any:
        if self.packed:
            # Not `_replace`, for which dynamo gives an empty tuple.
            return PackedSequence(values, *self.source[1:])
        return jagged_like(values, self.source) if self.jagged else values


def one_step(frame: Tensor, lengths: Lengths | None, reset: Any) -> Batch:
    """Of a frame [B, I] and its reset [B]."""
    if reset is not None:
        check_argument(reset, "reset", [frame.shape[0]], "batch")
        reset = reset.unsqueeze(0)
    return Batch(frame.unsqueeze(0), lengths, reset, False)


def _jagged_values(nested: Any, name: str, rank: int | None) -> Tensor:
    if nested.layout != torch.jagged:
        raise TypeError(f"nested {name} must have layout torch.jagged, got {nested.layout}")
    if rank not in (None, nested.dim()) or ragged_dim(nested) != 1:
        expected = "[batch, j]" if rank == 2 else "[batch, j, features]"
        raise ValueError(f"jagged {name} must have shape {expected}, got {list(nested.shape)}")
    return nested.values()


def _check_same(ours: Tensor | None, inputs: Tensor | None, name: str) -> None:
    if ours is inputs:
        return
    message = f"{name} must have the same sequence lengths and order as the input"
    if ours is None or inputs is None or ours.shape != inputs.shape:
        raise ValueError(message)
    assert_async((ours == inputs).all(), message)


def lengths_tensor(lengths: Lengths, input: Tensor) -> Tensor:
    if not isinstance(lengths, Tensor):
        lengths = _from_list(lengths)
    elif input.is_cpu and not lengths.is_cpu:
        lengths = lengths.cpu()
    if not lengths.is_floating_point():
        return lengths
    check_storage(lengths, "lengths")
    lengths = lengths.detach()
    whole = lengths.frac() == 0  # not for inf or NaN
    if not (lengths.is_cpu and is_readable(lengths)):
        # Without waiting for the values: the kernel refuses a negative length.
        return torch.where(whole, lengths, -1).long()
    if not whole.all():
        raise CallError(f"lengths must be whole numbers, got {lengths[~whole][0].item()}")
    return lengths.long()


def _from_list(lengths: Any) -> Tensor:
    if isinstance(lengths, str) or not hasattr(lengths, "__len__"):
        raise TypeError(f"lengths must be a tensor or a list of ints, got {type(lengths).__name__}")
    if isinstance(lengths, numpy.ndarray):
        lengths = lengths.copy()  # torch refuses the negative strides of `numpy.sort(a)[::-1]`
    try:
        tensor = torch.tensor(lengths, device="cpu")
        if tensor.is_floating_point():  # float32 would round a small fraction away
            return torch.tensor(lengths, dtype=torch.float64, device="cpu")
        return tensor
    except (RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"lengths must be a tensor or a list of ints, got {lengths!r}") from error
