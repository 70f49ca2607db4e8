"""What all the modules share: their settings are their constructor's arguments."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_ext import _compat, _ops
from torch_ext._ops.common import NO_TORCHSCRIPT


class Layer(torch.nn.Module):
    _op: ClassVar[_ops.SequenceOp]
    # Each setting's default, or `...` for a size that has none. `repr` shows them in this order.
    _settings: ClassVar[dict[str, Any]] = {}

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        return cls._settings

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Upgrades what an earlier release pickled: a later setting takes its default."""
        super().__setstate__(state)
        for name, default in self._defaults().items():
            if name not in state and not hasattr(self, name):
                setattr(self, name, default)

    def __prepare_scriptable__(self) -> "Layer":
        if type(self).forward.__module__.startswith(f"{__package__}."):  # not a subclass's own
            raise RuntimeError(NO_TORCHSCRIPT)
        return self

    def _weights(self, names: Sequence[str | None]) -> list[Tensor | None]:
        # Module.__getattr__ is slow beside one step, but parametrized weights need it.
        own, hiding = _compat.own_parameters(self), self.__dict__
        return [
            None
            if name is None
            else own[name]
            if name in own and name not in hiding
            else getattr(self, name)
            for name in names
        ]
