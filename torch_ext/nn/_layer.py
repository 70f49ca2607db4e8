"""What all the modules share: their settings, and the call that they prepare from them."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_ext import _compat, _ops
from torch_ext._ops.common import NO_TORCHSCRIPT
from torch_ext._ops.prepared import PreparedCall

_KEPT = "_kept_call"


def is_plain(input: Any, dims: int) -> bool:
    """A compiler needs the checks beforehand, since it does not hand the op's errors on."""
    return type(input) is Tensor and input.dim() == dims and not is_compiling()


class Layer(torch.nn.Module):
    _op: ClassVar[_ops.SequenceOp]
    _layer_names: Sequence[Sequence[str | None]]  # each layer's parameters, by the op's slots
    # Each setting's default, or `...` for a size that has none. `repr` shows them in this order.
    _SETTINGS: ClassVar[dict[str, Any]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).pop(_KEPT, None)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != _KEPT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Upgrades what an earlier release pickled: a later setting takes its default."""
        super().__setstate__(state)
        for name, default in self._SETTINGS.items():
            if name not in state and not hasattr(self, name):
                setattr(self, name, default)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """0.2.0 saved a frozen layer's int8 matrices in the shapes of the float ones."""
        keys, errors = [prefix + name for name in _compat.own_parameters(self)], rest[-1]
        if codes := [key for key in keys if getattr(state.get(key), "dtype", None) == torch.int8]:
            errors.append(
                f"{codes[0]} must have a float dtype, got int8: load it into a copy from "
                "freeze(model, torch.int8)"
            )
        else:
            super()._load_from_state_dict(state, prefix, *rest)

    def __prepare_scriptable__(self) -> "Layer":
        if type(self).forward.__module__.startswith(f"{__package__}."):  # not a subclass's own
            raise RuntimeError(NO_TORCHSCRIPT)
        return self

    def _options(self) -> dict[str, Any]:
        """The op's options that differ from its defaults. Computing them checks the settings."""
        raise NotImplementedError

    def _prepared(self) -> tuple[PreparedCall, list[list[Any]]]:
        """The call, and each layer's weights."""
        return PreparedCall(self._op, self._options()), [*map(self._weights, self._layer_names)]

    def _run_plain(self, input: Tensor, states: list[Any], dropout: float = 0.0) -> Any:
        call, layers = self._kept()
        try:
            return call.run(input, layers, states, None, dropout)
        except (AttributeError, IndexError, RuntimeError, TypeError):
            # The op checks everything. Doing so here beforehand would take as long as a small step.
            self._check_plain(input, states, layers)
            raise

    def _check_plain(self, input: Tensor, states: list[Any], layers: list[Any]) -> None:
        """Raises the op's refusal in the user's words."""
        raise NotImplementedError

    def _kept(self) -> tuple[PreparedCall, list[Any]]:
        """`_prepared`, from what is kept until an attribute is set. Weights are never kept."""
        own, parameters = self.__dict__, _compat.own_parameters(self)
        if (kept := own.get(_KEPT)) is None:
            if any(hasattr(type(self), name) for name in parameters):  # a property hides it
                return self._prepared()
            getters = [itemgetter(*names) for names in self._layer_names]
            kept = PreparedCall(self._op, self._options()), getters
            # A list could change in place, and so could what a subclass's property gives.
            if all(type(own.get(n, [])) is not list or n in parameters for n in self._SETTINGS):
                own[_KEPT] = kept
        try:
            if own.keys().isdisjoint(parameters):
                return kept[0], [get(parameters) for get in kept[1]]
        except KeyError:
            pass  # A slot is empty, or its weight is no parameter.
        return kept[0], [*map(self._weights, self._layer_names)]

    def _weights(self, names: Sequence[Any]) -> list[Any]:
        # Module.__getattr__ is slow beside one step, but a subclass may give a weight its own way.
        is_ours = type(self).__module__.startswith("torch_ext.")
        own, hiding = _compat.own_parameters(self) if is_ours else {}, self.__dict__
        return [own[n] if n in own and n not in hiding else n and getattr(self, n) for n in names]
