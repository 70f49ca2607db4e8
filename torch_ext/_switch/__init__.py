"""`enable` and `disable`: which devices run torch's own recurrent ops on our kernels."""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_ext._library import CUDA_PROBLEM
from torch_ext._switch import registry

# Where we have been measured ahead of torch's own kernels.
_DEFAULT_DEVICES = ("cpu",)

Device = str | torch.device


class Setting:
    """In force from the moment it is made. As a context manager, it ends with its block."""

    def __init__(self, devices: frozenset[str]) -> None:
        self._devices, self._thread, self._scoped = devices, _this_thread(), False
        with _lock:
            _settings.append(self)
            _apply()

    def __enter__(self) -> None:
        with _lock:
            if self._scoped:
                raise RuntimeError("this block is already open: call enable() or disable() again")
            self._thread, self._scoped = _this_thread(), True
            if self not in _settings:
                _settings.append(self)
            _apply()

    def __exit__(self, *exception: object) -> None:
        with _lock:
            # Another thread's block may have begun since, and may outlast this one.
            place, self._scoped = _settings.index(self), False
            _settings[place:] = [s for s in _settings[place:] if not self._is_own_plain_call(s)]
            _apply()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """As a decorator, it holds only during the function's calls."""
        with self:
            pass  # puts the previous setting back

        @functools.wraps(function)
        def within(*args: Any, **named: Any) -> Any:
            with Setting(self._devices):
                return function(*args, **named)

        return within

    def _is_own_plain_call(self, other: "Setting") -> bool:
        return not other._scoped and other._thread is self._thread


_lock, _local = threading.RLock(), threading.local()
_settings: list[Setting] = []  # the last one is in force


def _this_thread() -> Callable[[], object]:
    """A reference that dies with the thread, even with one that Python did not start."""
    return weakref.ref(vars(_local).setdefault("token", set()))


def _apply() -> None:
    # A plain call is forgotten once a later one hides it for good. A running thread's last call
    # may yet open a block, so the one before it stays too. Threads that have ended count as one.
    later: Counter[int | None] = Counter()
    for setting in _settings[::-1]:
        thread = None if setting._thread() is None else id(setting._thread)
        later[thread] = 0 if setting._scoped else later[thread] + 1
        if later[thread] > (1 if thread is None else 2):
            _settings.remove(setting)
    registry.cover(_settings[-1]._devices if _settings else frozenset())


def enable(devices: Device | Iterable[Device] | None = None) -> Setting:
    """Runs torch.nn's own RNN, GRU, LSTM, GRUCell and LSTMCell on this package's kernels.

    No model is changed, so it reaches subclasses, scripted modules and other libraries. Calls that
    the kernels do not cover, or would be slower at, still go to torch's. It holds for every thread
    until `disable()`; `with enable():` puts the previous setting back at the end of the block.

    Args:
        devices: the device types to cover, of "cpu" and "cuda". None is those on which the kernels
            have been measured ahead of torch's, which is the CPU alone.
    """
    if devices is None:
        devices = _DEFAULT_DEVICES
    elif isinstance(devices, str) or not isinstance(devices, Iterable):
        devices = [devices]
    names = frozenset(map(_device_type, devices))
    if "cuda" in names and CUDA_PROBLEM and torch.cuda.is_available():
        raise RuntimeError(f"devices has 'cuda', but torch_ext's CUDA kernels are {CUDA_PROBLEM}")
    return Setting(names)


def disable() -> Setting:
    """Gives torch.nn's layers torch's own kernels back, however often `enable` was called.

    `with disable():` does so for one block.
    """
    return Setting(frozenset())


def _device_type(device: object) -> str:
    if not isinstance(device, Device):
        raise TypeError(f"devices must be strings or torch.device, got {type(device).__name__}")
    if str(device) not in registry.KEYS:
        kinds = " or ".join(map(repr, registry.KEYS))
        raise ValueError(f"devices must each be {kinds}, with no index, got {str(device)!r}")
    return str(device)
