"""A copy of a frozen weight, which refuses an edit that would not reach the layer."""

from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat

REFUSAL = (
    "a frozen layer's weights cannot be written: use load_state_dict, with a clone() of any that "
    "you edit, or freeze a new copy. Take off a wrapper that sets them before each call, such as "
    "weight drop, before freezing"
)


class ReadOnly(Tensor):
    """Its views are read-only too. All other results, copies and pickles are plain tensors."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            if isinstance(args[0], cls):
                raise RuntimeError(REFUSAL)
            args = (args[0], args[1].clone())
        own = [each for each in _compat.leaves((args, kwargs)) if isinstance(each, cls)]
        with _compat.without_subclasses():
            versions = list(map(_compat.version, own))
            result = func(*args, **(kwargs or {}))
            if versions != list(map(_compat.version, own)):
                raise RuntimeError(REFUSAL)
            if func in (Tensor.numpy, Tensor.__array__):
                result.flags.writeable = result.flags.owndata
            views = [each for each in _compat.leaves(result) if _is_view(each, own)]
        if any(view.is_inference() for view in views):  # which would have no version
            with torch.inference_mode(False):
                return func(*args, **(kwargs or {}))
        for view in views:
            view.__class__ = cls
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.clone())

    def __format__(self, specification: str) -> str:
        return format(self.clone(), specification)


def _is_view(value: Any, tensors: list[Any]) -> bool:
    return type(value) is Tensor and any(_compat.is_alias(value, each) for each in tensors)


def read_only(copy: Tensor) -> Tensor:
    with torch.inference_mode(False):  # an inference tensor has no version
        return (copy.clone() if copy.is_inference() else copy).as_subclass(ReadOnly)
