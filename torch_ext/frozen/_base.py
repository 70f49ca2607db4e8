"""How any frozen layer holds, saves and guards its weights.

Each weight lies in a buffer, `packed_NAME`, so an exported program has it in its state dict. An
empty parameter keeps the weight's name. It tells `next(model.parameters())` the dtype and device,
and shows when code has put another tensor in the weight's place.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext.frozen import _native
from torch_ext.frozen._packing import PackedMatrix, narrow
from torch_ext.frozen._read_only import REFUSAL, read_only
from torch_ext.frozen._stream import Stream
from torch_ext.nn._layer import Layer

Weight = PackedMatrix | Tensor

_PACKED = "packed_"
_SCALE, _COLUMN_SCALE = "_scale", "_column_scale"  # end the keys of an int8 matrix's scales


class FrozenLayer(_compat.StoresItself):
    """The base of the layers that `torch_ext.freeze` makes.

    A weight's attribute gives a read-only float32 copy. `frozen_dtype` is that of the matrices.
    """

    _BOOKKEEPING = frozenset(
        {"frozen_dtype", "_frozen", "_tied", "_stack", "_in_stack", "_programs"}
    )
    _assignments: ClassVar[list[int]] = [0]  # to any frozen layer, so that a `Watch` need not look

    _unfrozen: ClassVar[Any]
    frozen_dtype: torch.dtype
    _frozen: dict[str, Weight]
    # The weights that the model holds elsewhere too, with the values that they must keep.
    _tied: dict[str, tuple[Tensor, Tensor | None]]
    _stack: _native.Stack | None
    _in_stack: list[tuple[str, str, Tensor]]  # each weight's name, its buffer's, and that buffer

    def stream(self, batch_size: int | None = None, state: Any = None) -> Stream:
        """An object that keeps the state of several sequences between their frames.

        Args:
            batch_size: by default that of `state`, or else 1.
            state: the first state, to which `reset` returns, for all sequences or for a batch of
                one. A `Recurrent` layer needs it.
        """
        return self._new_stream(batch_size, state)

    def train(self, mode: bool = True) -> Any:
        """Stays in eval mode."""
        return super().train(False)

    def reset_parameters(self) -> None:
        raise RuntimeError(REFUSAL)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dtype={self.frozen_dtype}"

    # Each kind of layer has its own version of the next three.

    @staticmethod
    def _pack(layer: Any, dtype: torch.dtype) -> dict[str, Weight]:
        """Each weight of an unfrozen or a frozen layer, as the kernels take it."""
        raise NotImplementedError

    def _new_stack(self) -> _native.Stack | None:
        return None

    def _new_stream(self, batch_size: int | None, state: Any) -> Stream:
        raise TypeError(f"{self._unfrozen.__name__} has no state, so it has no stream")

    def _hold(self, weights: dict[str, Weight]) -> None:
        vars(self).update(_frozen=weights, _tied={})
        for name, weight in weights.items():
            vars(self).pop(name, None)
            _compat.own_buffers(self).pop(name, None)
            _compat.own_buffers(self)[_PACKED + name] = _memory(weight)
            empty = torch.empty(0, dtype=torch.float32, device="cpu")
            _compat.own_parameters(self)[name] = torch.nn.Parameter(empty, requires_grad=False)

    def _thaw(self) -> None:
        """Becomes an ordinary module, with the weights as they were rounded."""
        for name in self._frozen:
            _compat.own_parameters(self)[name] = torch.nn.Parameter(self._widened(name), False)
            del _compat.own_buffers(self)[_PACKED + name]
        for name in self._BOOKKEEPING:
            vars(self).pop(name, None)
        object.__setattr__(self, "__class__", self._unfrozen)

    def _prepare(self) -> None:
        self._in_stack = [(n, _PACKED + n, _memory(weight)) for n, weight in self._frozen.items()]
        self._stack = self._new_stack()

    def _weights(self, names: Sequence[str | None]) -> list[Any]:
        self._check_unwritten()
        return [self._weight(name) if name in self._frozen else None for name in names]

    def _weight(self, name: str) -> Weight:
        """From its buffer, which tracing and functional_call replace."""
        weight, buffers = self._frozen[name], _compat.own_buffers(self)
        if _PACKED + name not in buffers:  # while a hook of load_state_dict runs
            return weight
        memory = buffers[_PACKED + name]
        if isinstance(weight, Tensor):
            return memory
        return PackedMatrix(weight.rows, weight.depth, weight.dtype, weight.interleave, memory)

    def _widened(self, name: str) -> Tensor:
        """A float32 copy."""
        weight = self._weight(name)
        return weight.clone() if isinstance(weight, Tensor) else weight.widened()

    def _check_unwritten(self) -> None:
        parameters, hiding = _compat.own_parameters(self), self.__dict__
        for name in self._frozen:
            if name not in parameters or parameters[name].numel() or name in hiding:
                raise RuntimeError(f"{name} was replaced, but {REFUSAL}")
        if self._tied and not torch.compiler.is_compiling():
            for name, (tied, values) in self._tied.items():
                if values is None:
                    self._tied[name] = tied, tied.detach().clone()
                elif not torch.equal(tied.to(values), values):
                    raise RuntimeError(f"a tensor that is tied to {name} changed, but {REFUSAL}")

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("_frozen", ()):
            return super().__getattr__(name)
        values = self._widened(name)
        return values if torch.compiler.is_compiling() else read_only(values)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.removeprefix(_PACKED) in self._frozen:
            raise AttributeError(f"{name} is frozen: {REFUSAL}")
        # The packing, the stack and its streams all depend on the settings.
        if "_stack" in vars(self) and name in (*settings_of(self._unfrozen), "frozen_dtype"):
            raise AttributeError(f"{name} is frozen: change the original, and freeze a new copy")
        if name == "training":
            value = False
        super().__setattr__(name, value)
        self._assignments[0] += 1

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._assignments[0] += 1

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_tied" not in state:  # 0.2.0 saved it
            for weight in self._frozen.values():
                if isinstance(weight, PackedMatrix):
                    weight.make_room_for_column_scales()
            self._hold(self._frozen)
        self._prepare()

    def _kept_apart(self) -> list[str]:
        return [key for name in self._frozen for key in (name, _PACKED + name)]

    def _apply_to_weights(self, function: Callable[[Tensor], Tensor]) -> None:
        """Only what works in place has an effect: `share_memory` does, `to` and `half` do not."""
        for weight in self._frozen.values():
            function(_memory(weight))

    def _save_weights(self, prefix: str) -> Mapping[str, Tensor]:
        entries = {}
        for name, weight in self._frozen.items():
            key = prefix + name
            values, *scales = (weight.clone(),) if isinstance(weight, Tensor) else weight.stored()
            # A float layer would take the integers for its weights, if they had its shape.
            entries[key] = values[None] if scales else values
            entries |= zip((key + _SCALE, key + _COLUMN_SCALE), scales, strict=False)
        return {key: read_only(value) for key, value in entries.items()}

    def _load_weights(
        self, state: dict[str, Any], prefix: str, missing: list[str], errors: list[str]
    ) -> None:
        for name, weight in self._frozen.items():
            if prefix + name not in state:
                missing.append(prefix + name)
                continue
            try:
                _load(weight, prefix + name, state)
            except ValueError as error:
                errors.append(str(error))
            if name in self._tied:  # its other holder is loaded before or after
                self._tied[name] = self._tied[name][0], None


def settings_of(unfrozen: Any) -> Iterable[str]:
    return unfrozen._SETTINGS if issubclass(unfrozen, Layer) else ()


def _memory(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.words


def _load(weight: Weight, key: str, state: dict[str, Any]) -> None:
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
    rows, depth, dtype = weight.rows, weight.depth, getattr(state[key], "dtype", None)
    if dtype != torch.int8 and key + _SCALE in state:
        raise ValueError(f"{key} must be int8, since it has scales, got {dtype}")
    if dtype != torch.int8 or weight.dtype != torch.int8:
        weight.store(*narrow(take(key, (rows, depth)), weight.dtype))
        return
    if state[key].dim() == 2:  # as 0.2.0 saved it
        state[key] = state[key][None]
        state.setdefault(key + _COLUMN_SCALE, torch.ones(depth, device="cpu"))
    values, scales = take(key, (1, rows, depth), dtype)[0], take(key + _SCALE, (rows,))
    columns = take(key + _COLUMN_SCALE, (depth,)).float()
    if not (columns > 0).all():
        raise ValueError(f"{key + _COLUMN_SCALE} must be positive, got {columns.min().item()}")
    weight.store(values, scales.float().contiguous(), columns)
