"""A frozen layer is its module with the weights packed and another op to call.

So every argument, option and check is the module's own.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat, nn
from torch_ext.frozen import _native
from torch_ext.frozen._base import FrozenLayer, Weight
from torch_ext.frozen._packing import MAX_INT8_DEPTH, PackedMatrix
from torch_ext.frozen._stack_stream import CellStream, StackStream
from torch_ext.frozen._stream import Stream


class Frozen(FrozenLayer):
    """One that `frozen_class` knows, and that can be pickled therefore."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()
        del state["_stack"]
        return _blank, (self._unfrozen,), state


_OWN_NAMES = {*dir(Frozen), *Frozen._BOOKKEEPING, "_unfrozen"} - {*dir(torch.nn.Module)}
_OWN_NAMES = {n for n in _OWN_NAMES if n[:2] != "__"} - {"reset_parameters", "stream"}


def can_be_frozen(module: torch.nn.Module) -> bool:
    """Whether someone else's module can take that base, without a clash of private names."""
    if isinstance(module, FrozenLayer):
        return True
    theirs = {*vars(module), *_compat.own_children(module), *dir(type(module))}
    theirs |= {*_compat.own_parameters(module), *_compat.own_buffers(module)}
    return not isinstance(module, torch.jit.ScriptModule) and theirs.isdisjoint(_OWN_NAMES)


class FrozenSequenceLayer(Frozen):
    """One that runs a sequence op. Its methods here serve a stack of cells."""

    def _kept(self: Any) -> Any:
        """The stack, unless a weight was replaced: `_prepared` takes the new one or refuses it."""
        own = self.__dict__
        empty, buffers = _compat.parameters_and_buffers(own)
        try:
            for name, key, memory in own["_in_stack"]:
                if name in own or empty[name].numel() or buffers[key] is not memory:
                    return self._prepared()
        except KeyError:
            return self._prepared()
        if own["_tied"]:
            self._check_unwritten()
        return own["_stack"], own["_stack"].layers

    @staticmethod
    def _pack(layer: Any, dtype: torch.dtype) -> dict[str, Weight]:
        names = [name for own in layer._layer_names for name in own if name]
        return packed({name: getattr(layer, name) for name in names}, dtype)

    def _new_stack(self: Any) -> _native.Stack:
        layers = [[self._frozen.get(name) for name in names] for names in self._layer_names]
        return _native.Stack(self._op, layers, self._options())

    def _new_stream(self, batch_size: int | None, state: Any) -> Stream:
        return StackStream(self, batch_size, state)

    def _state_shapes(self: Any, batch_size: int) -> list[tuple[int, ...]]:
        """Those of a stream. The batch's dim is the last but one."""
        if self.bidirectional or self.reverse:
            setting = "bidirectional" if self.bidirectional else "reverse"
            raise ValueError(
                f"a layer with {setting}=True cannot stream: its backward direction starts from "
                "the last frame, which has not come yet"
            )
        return [(self.num_layers, batch_size, width) for width in self._state_widths()]

    def _state_widths(self: Any) -> Any:
        return self._cell.state_widths(self._sizes(self.input_size))


class FrozenRNN(FrozenSequenceLayer, nn.RNN):  # type: ignore[misc]
    _unfrozen, _op = nn.RNN, _native.OPS["rnn"]


class FrozenGRU(FrozenSequenceLayer, nn.GRU):  # type: ignore[misc]
    _unfrozen, _op = nn.GRU, _native.OPS["gru"]


class FrozenLSTM(FrozenSequenceLayer, nn.LSTM):  # type: ignore[misc]
    _unfrozen, _op = nn.LSTM, _native.OPS["lstm"]


class FrozenSVDF(FrozenSequenceLayer, nn.SVDF):  # type: ignore[misc]
    _unfrozen, _op = nn.SVDF, _native.OPS["svdf"]

    @staticmethod
    def _pack(layer: Any, dtype: torch.dtype) -> dict[str, Weight]:
        features = packed({"weights_feature": layer.weights_feature}, dtype, layer.rank)
        # The time filter is no matrix product.
        return features | packed({"weights_time": layer.weights_time, "bias": layer.bias}, None)

    def _state_shapes(self, batch_size: int) -> list[tuple[int, ...]]:
        return [(batch_size, self._state_size())]


class FrozenCell(FrozenSequenceLayer):
    def _new_stream(self, batch_size: int | None, state: Any) -> Stream:
        return CellStream(self, batch_size, state)

    def _state_shapes(self: Any, batch_size: int) -> list[tuple[int, ...]]:
        return [(batch_size, width) for width in self._state_widths()]


class FrozenRNNCell(FrozenCell, nn.RNNCell):  # type: ignore[misc]
    _unfrozen, _op = nn.RNNCell, _native.OPS["rnn"]


class FrozenGRUCell(FrozenCell, nn.GRUCell):  # type: ignore[misc]
    _unfrozen, _op = nn.GRUCell, _native.OPS["gru"]


class FrozenLSTMCell(FrozenCell, nn.LSTMCell):  # type: ignore[misc]
    _unfrozen, _op = nn.LSTMCell, _native.OPS["lstm"]


_KINDS = [kind for kind in FrozenSequenceLayer.__subclasses__() if kind is not FrozenCell]
_KINDS += FrozenCell.__subclasses__()
# The layers that `freeze` packs in its `dtype`, with their subclasses.
RECURRENT = (*(kind._unfrozen for kind in _KINDS), nn.Recurrent)
# By the class that each stands for. _linear.py and _recurrent.py add theirs.
FROZEN: dict[type, type[FrozenLayer]] = {kind._unfrozen: kind for kind in _KINDS}


def packed(
    weights: dict[str, Tensor | None], dtype: torch.dtype | None, interleave: int = 1
) -> dict[str, Weight]:
    """Float32 copies, with the matrices packed if there is a `dtype`."""
    results: dict[str, Weight] = {}
    for name, weight in weights.items():
        if weight is None:
            continue
        weight = weight.detach().to("cpu", torch.float32)
        if weight.dim() != 2 or dtype is None:
            results[name] = weight.clone(memory_format=torch.contiguous_format)
        elif dtype == torch.int8 and weight.shape[1] > MAX_INT8_DEPTH:
            raise ValueError(
                f"{name} may have at most {MAX_INT8_DEPTH} columns in int8, got {weight.shape[1]}"
            )
        else:
            results[name] = PackedMatrix.of(weight, dtype, interleave)
    return results


@functools.cache
def frozen_class(unfrozen: type) -> Any:
    """A user's subclass needs a class made for it, whose `super()` reaches the frozen one."""
    if unfrozen in FROZEN:
        return FROZEN[unfrozen]
    frozen = next(FROZEN[base] for base in unfrozen.__mro__ if base in FROZEN)
    members = {"_unfrozen": unfrozen, "__module__": __name__}
    return type(f"Frozen{unfrozen.__name__}", (unfrozen, frozen), members)


def _blank(unfrozen: type) -> FrozenLayer:
    """Pickles hold this function's name."""
    return object.__new__(frozen_class(unfrozen))
