"""A frozen layer is its module with the weights packed and another op to call.

So every argument, option and check is the module's own. The weights are neither parameters nor
buffers: nothing but load_state_dict can reach them, and `to` or `half` cannot spoil them.
"""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_ext import nn
from torch_ext._checks import checked_size
from torch_ext._ops.autograd import is_differentiated
from torch_ext.frozen import _native
from torch_ext.frozen._packing import PackedMatrix, narrow
from torch_ext.frozen._stream import Stream

_SCALE = "_scale"  # ends the key of an int8 matrix's scales


class FrozenLayer(torch.nn.Module):
    """What `torch_ext.freeze` mixes into a layer's class.

    A weight's attribute gives a float32 copy. `frozen_dtype` is that of the packed matrices.
    """

    _unfrozen: ClassVar[Any]
    frozen_dtype: torch.dtype
    _frozen: dict[str, PackedMatrix | Tensor]
    _stack: _native.Stack

    def stream(self, batch_size: int = 1) -> Stream:
        """An object that keeps the state of `batch_size` sequences and takes a frame per call."""
        layer: Any = self
        batch_size = checked_size(batch_size, "batch_size")
        shapes: list[tuple[int, ...]]
        if isinstance(layer, nn.SVDF):
            shapes = [(batch_size, layer._state_size())]
        elif layer.bidirectional or layer.reverse:
            setting = "bidirectional" if layer.bidirectional else "reverse"
            raise ValueError(
                f"a layer with {setting}=True cannot stream: its backward direction starts from "
                "the last frame, which has not come yet"
            )
        else:
            widths = layer._cell.state_widths(layer._sizes(layer.input_size))
            shapes = [(layer.num_layers, batch_size, width) for width in widths]
        return Stream(self._stack, layer.input_size, shapes)

    def train(self, mode: bool = True) -> Any:
        """Stays in eval mode."""
        return super().train(False)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dtype={self.frozen_dtype}"

    def _weights(self, names: Sequence[str | None]) -> _native.Weights:
        return [self._frozen.get(name) if name else None for name in names]

    def _op(self, input: Tensor, weights: Any, states: Any, **named: Any) -> Sequence[Tensor]:
        return self._frozen_op()(input, weights, states, named)

    def _frozen_op(self) -> _native.FrozenOp:
        return _native.OPS[self._unfrozen._op.operator.name]

    def _prepare(self) -> None:
        layer: Any = self
        named = {**layer._options(), "batch_first": layer.batch_first}
        layers = [self._weights(names) for names in layer._layer_names]
        self._stack = _native.Stack(self._frozen_op(), layers, named)

    def __getattr__(self, name: str) -> Any:
        weight = vars(self).get("_frozen", {}).get(name)
        if weight is None:
            return super().__getattr__(name)
        return weight.widened() if isinstance(weight, PackedMatrix) else weight.clone()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._frozen:
            raise AttributeError(f"{name} is frozen: use load_state_dict, or freeze a new copy")
        # The packing, the stack and its streams all depend on the settings.
        if "_stack" in vars(self) and name in (*self._unfrozen._defaults(), "frozen_dtype"):
            raise AttributeError(f"{name} is frozen: change the original, and freeze a new copy")
        if name == "training":
            value = False
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()
        del state["_stack"]
        return _blank, (self._unfrozen,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._prepare()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self._frozen.items():
            values, scales = (
                weight.stored() if isinstance(weight, PackedMatrix) else (weight.clone(), None)
            )
            destination[prefix + name] = values
            if scales is not None:
                destination[prefix + name + _SCALE] = scales

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        metadata, strict, missing, unexpected, errors = rest
        # This comes first because it runs the hooks, which may rename keys.
        unknown: list[str] = []
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unknown, errors)
        for name, weight in self._frozen.items():
            key = prefix + name
            if key in state:
                try:
                    _load(weight, key, state)
                except ValueError as error:
                    errors.append(str(error))
            elif strict:
                missing.append(key)
        unexpected += [key for key in unknown if key in state]


def _load(weight: PackedMatrix | Tensor, key: str, state: dict[str, Any]) -> None:
    """Takes its entries out of `state`. A float matrix is narrowed, as when it is frozen."""

    def take(key: str, shape: tuple[int, ...], also: torch.dtype | None = None) -> Tensor:
        value = state.pop(key, None)
        if not isinstance(value, Tensor):
            raise ValueError(f"{key} must be a tensor, got {type(value).__name__}")
        if value.shape != shape or not (value.is_floating_point() or value.dtype == also):
            raise ValueError(
                f"{key} must have shape {list(shape)} and a float dtype or the frozen one, "
                f"got {list(value.shape)} and {value.dtype}"
            )
        return value.detach().cpu()

    if isinstance(weight, Tensor):
        weight.copy_(take(key, weight.shape))
        return
    values = take(key, (weight.rows, weight.depth), weight.dtype)
    if values.is_floating_point():
        if key + _SCALE in state:
            raise ValueError(f"{key} must be int8, since it has scales, got {values.dtype}")
        weight.store(*narrow(values, weight.dtype))
    else:
        weight.store(values, take(key + _SCALE, (weight.rows,)).float().contiguous())


@functools.cache
def frozen_class(unfrozen: Any) -> Any:
    members = {"_unfrozen": unfrozen, "__module__": __package__, "__doc__": FrozenLayer.__doc__}
    if unfrozen.forward.__module__.startswith(f"{nn.__name__}."):  # not a subclass's own
        members["forward"] = _with_shortcut(unfrozen.forward, len(unfrozen._op.operator.states))
    return type(f"Frozen{unfrozen.__name__}", (FrozenLayer, unfrozen), members)


def _with_shortcut(general: Any, state_count: int) -> Any:
    """Offers a dense call with no argument but the state to the native stack first."""
    is_compiling = torch.compiler.is_compiling

    @functools.wraps(general)
    def forward(self: FrozenLayer, input: Any, *args: Any, **named: Any) -> Any:
        if not named and not is_compiling() and type(input) is Tensor:
            states = _plain_states(args, state_count) if args else args
            if states is not None and not is_differentiated(input, *states):
                results = _native.run(self._stack.number, input, *states)
                if results:
                    return results[0], results[1] if state_count == 1 else tuple(results[1:])
        return general(self, input, *args, **named)

    return forward


def _plain_states(args: tuple[Any, ...], count: int) -> tuple[Tensor, ...] | None:
    if len(args) == 1 and args[0] is None:
        return ()
    states = args[0] if count > 1 and len(args) == 1 else args
    fits = type(states) is tuple and len(states) == count
    return states if fits and all(type(state) is Tensor for state in states) else None


def _blank(unfrozen: type) -> FrozenLayer:
    """Pickles hold this function's name."""
    return object.__new__(frozen_class(unfrozen))
