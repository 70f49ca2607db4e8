"""Puts our kernels into torch's dispatcher, and takes them out again."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torch_ext import _compat
from torch_ext._compat import BEFORE_TRANSFORMS
from torch_ext._switch.calls import OVERRIDES

KEYS = {"cpu": "AutogradCPU", "cuda": "AutogradCUDA"}
# Inference mode skips those. A kernel for "CPU" would serve too, but torch's tracers stop
# decomposing an op that has one, so compiled and exported graphs would change.
_BEFORE_BACKENDS = "BackendSelect"

_library: torch.library.Library | None = None
_covered: frozenset[str] = frozenset()
# Another thread may have looked a kernel up, and be waiting for the GIL to call it, when it is
# taken out. These handles keep the latest kernels' memory alive.
_recent: deque[Any] = deque(maxlen=10_000)


def cover(devices: frozenset[str]) -> None:
    global _library, _covered
    if devices == _covered:
        return
    if _library is not None:
        _compat.unregister(_library)
    _library, _covered = torch.library.Library("aten", "IMPL"), devices
    _compat.shorten_recurrent_forwards(bool(devices), OVERRIDES)
    for aten in OVERRIDES:
        # torch maps a step with a few batched products, and we would loop over the slices.
        shared = [_BEFORE_BACKENDS] + [BEFORE_TRANSFORMS] * ("_cell" not in aten.name())
        for key in [*map(KEYS.__getitem__, devices), *shared] if devices else ():
            _library.impl(aten, _kernel(aten, key, devices), key, with_keyset=True)
            _recent.append(torch.library.get_kernel(aten, key))
        _compat.forget_python_dispatch(aten)


def _kernel(aten: Any, key: str, devices: frozenset[str]) -> Callable[..., Any]:
    run, theirs = OVERRIDES[aten], _torchs_kernel(aten, key)
    any_device, before_transforms = key not in KEYS.values(), key == BEFORE_TRANSFORMS
    on_cpu, on_cuda = "cpu" in devices, "cuda" in devices

    @_compat.never_compiled
    def kernel(keys: Any, *args: Any) -> Any:
        if (
            not (_compat.is_traced() or _compat.in_forward_mode())
            and (not any_device or (on_cpu and args[0].is_cpu) or (on_cuda and args[0].is_cuda))
            and (
                _compat.only_grad_and_vmap()
                if before_transforms
                else not _compat.transforms_active()
            )
        ):
            results = run(*args)
            if results is not None:
                return results
        return theirs(keys, *args)

    return kernel


def _torchs_kernel(op: Any, key: str) -> Callable[..., Any]:
    """What would run at that key without ours. It is called before ours is there."""
    if key == _BEFORE_BACKENDS:
        return partial(_compat.call_backend, op)
    original = torch.library.get_kernel(op, key).call_boxed
    if key == BEFORE_TRANSFORMS:
        return original
    # The Python dispatcher prefers torch's decompositions in Python, which take symbolic sizes.
    return lambda keys, *args: (
        op.decompose(*args) if _compat.in_python_dispatcher() else original(keys, *args)
    )
