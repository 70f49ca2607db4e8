"""A Linear whose weight is packed, and the choice of those that get so."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Linear, Module, MultiheadAttention, Parameter, TransformerEncoderLayer

from torch_ext import _compat
from torch_ext._holders import held_by
from torch_ext._ops.prepared import EAGER, route
from torch_ext.frozen import _native
from torch_ext.frozen._base import Weight
from torch_ext.frozen._layer import FROZEN, Frozen, can_be_frozen, packed
from torch_ext.frozen._packing import DTYPES


class FrozenLinear(Frozen, Linear):  # type: ignore[misc]
    _unfrozen = Linear

    def forward(self, input: Tensor) -> Tensor:
        if self._is_for_kernel(input):
            self._check_unwritten()
            buffers = _compat.own_buffers(self)
            weights = buffers["packed_weight"], buffers.get("packed_bias")
            return _native.linear(DTYPES[self.frozen_dtype], self.out_features, input, *weights)
        return torch.nn.functional.linear(input, *map(self._values, ("weight", "bias")))

    def _is_for_kernel(self, input: Any) -> bool:
        """torch takes any other input as it does for the model, or refuses it in its own words."""
        if is_compiling():
            has_gradient = torch.is_grad_enabled() and input.requires_grad
            if has_gradient or torch.onnx.is_in_onnx_export():
                return False
        elif type(input) is not Tensor or route(input) != EAGER or torch.jit.is_tracing():
            return False
        return (
            input.dtype is torch.float32
            and input.is_cpu
            and not input.is_nested
            and input.layout is torch.strided
            and input.dim() > 0
            and input.shape[-1] == self.in_features
            and not torch.is_autocast_enabled("cpu")
        )

    def _values(self, name: str) -> Any:
        self._check_unwritten()
        return self._widened(name) if name in self._frozen else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("in_features", "out_features", "bias"):
            raise AttributeError(f"{name} is frozen: change the original, and freeze a new copy")
        super().__setattr__(name, value)

    @staticmethod
    def _pack(layer: Any, dtype: torch.dtype) -> dict[str, Weight]:
        vars(layer)["out_features"], vars(layer)["in_features"] = layer.weight.shape
        return packed({"weight": layer.weight}, dtype) | packed({"bias": layer.bias}, None)


FROZEN[Linear] = FrozenLinear


def linears_to_pack(model: Module, dtype: torch.dtype) -> Iterator[Module]:
    """Leaves out those whose weight other code is known to read, as it would then be unpacked."""
    holders = held_by(model)[1]
    # In float32 all must stay as it is: the state dict's keys, and torch's own fused paths.
    exact = dtype == torch.float32
    readers = (MultiheadAttention, TransformerEncoderLayer) if exact else MultiheadAttention
    read = {child for m in model.modules() if isinstance(m, readers) for child in m.children()}
    for module in model.modules():
        if not isinstance(module, Linear) or module in read:
            continue
        if isinstance(module, FrozenLinear):
            yield module
            continue
        own = _compat.own_parameters(module)
        if exact and (type(module) is not Linear or own.keys() != {"weight", "bias"}):
            continue
        parameters = list(module.parameters())
        is_own = all(type(p) is Parameter and len(holders[id(p)]) == 1 for p in parameters)
        if is_own and can_be_frozen(module) and has_matrix(module):
            yield module


def has_matrix(linear: Module) -> bool:
    weight = getattr(linear, "weight", None)
    return (
        isinstance(weight, Tensor)
        and (weight.dtype, weight.layout, weight.dim()) == (torch.float32, torch.strided, 2)
        and weight.numel() > 0
    )
