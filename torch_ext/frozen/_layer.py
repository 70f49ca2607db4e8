"""A frozen layer is its module with the weights packed and another op to call.

So every argument, option and check is the module's own.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_ext import nn
from torch_ext.frozen import _native
from torch_ext.frozen._base import FrozenLayer, Weight
from torch_ext.frozen._packing import MAX_INT8_DEPTH, PackedMatrix


class FrozenSequenceLayer(FrozenLayer):
    """One that runs a sequence op. Its methods here serve a stack of cells."""

    def _kept(self: Any) -> Any:
        stack = self._stack
        return (stack, stack.layers) if self._is_as_prepared() else self._prepared()

    @staticmethod
    def _pack(layer: Any, dtype: torch.dtype) -> dict[str, Weight]:
        names = [name for own in layer._layer_names for name in own if name]
        return _packed({name: getattr(layer, name) for name in names}, dtype)

    def _new_stack(self: Any) -> _native.Stack:
        layers = [[self._frozen.get(name) for name in names] for names in self._layer_names]
        return _native.Stack(self._op, layers, self._options())

    def _state_shapes(self: Any, batch_size: int) -> list[tuple[int, ...]]:
        if self.bidirectional or self.reverse:
            setting = "bidirectional" if self.bidirectional else "reverse"
            raise ValueError(
                f"a layer with {setting}=True cannot stream: its backward direction starts from "
                "the last frame, which has not come yet"
            )
        widths = self._cell.state_widths(self._sizes(self.input_size))
        return [(self.num_layers, batch_size, width) for width in widths]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()
        del state["_stack"]
        return _blank, (self._unfrozen,), state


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
        features = _packed({"weights_feature": layer.weights_feature}, dtype, layer.rank)
        # The time filter is no matrix product.
        return features | _packed({"weights_time": layer.weights_time, "bias": layer.bias}, None)

    def _state_shapes(self, batch_size: int) -> list[tuple[int, ...]]:
        return [(batch_size, self._state_size())]


# What `freeze` packs: these classes and their subclasses.
FROZEN: dict[type, type[FrozenLayer]] = {
    kind._unfrozen: kind for kind in (FrozenRNN, FrozenGRU, FrozenLSTM, FrozenSVDF)
}


def _packed(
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
