"""Under a tracer, a recording works on doubles of the tracer's tensors, and the tracer sees none
of it. The calls that computed the statics are then made again, on the tracer's own."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext.program.refusals import Refusal
from torch_ext.program.tape import map_tensors, tensors_in


class _Kept(NamedTuple):
    function: Any
    arguments: Any
    results: list[Tensor]
    grad_enabled: bool
    autocast: bool


def _memory(tensor: Tensor) -> Any:
    return _compat.storage_id(tensor), str((tensor.storage_offset(), tensor.shape, tensor.stride()))


class HiddenStatics:
    def __init__(self, device: torch.device) -> None:
        self._device, self._mode = device.type, _compat.FakeTensorMode(allow_non_fake_inputs=True)
        self._doubles: dict[int, tuple[Tensor, Tensor]] = {}  # by the original's id, and with it
        self._calls: list[_Kept] = []
        self.saved: list[Tensor] = []

    def foreign(self, value: Any) -> list[Tensor]:
        return [each for each in tensors_in(value) if self._is_tracers(each)]

    def double(self, tensor: Tensor) -> Tensor:
        if not self._is_tracers(tensor):
            return tensor
        if id(tensor) not in self._doubles:
            shape, strides = ([int(n) for n in each] for each in (tensor.shape, tensor.stride()))
            with self._mode:
                made = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
            self._doubles[id(tensor)] = tensor, made.requires_grad_(tensor.requires_grad)
        return self._doubles[id(tensor)][1]

    def run(self, function: Any, args: Any, kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except _compat.NeedsValue:
            raise Refusal(
                "reads a parameter's or buffer's value in Python, which a graph cannot do",
                "Keep the number in a plain attribute, or choose with torch.where",
            ) from None

    def keep(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        results = list(tensors_in(result))
        if results or function is Tensor.__setitem__:
            autocast = self._device != "meta" and torch.is_autocast_enabled(self._device)
            modes = torch.is_grad_enabled(), autocast
            self._calls.append(_Kept(function, (args, kwargs), results, *modes))

    def show(self, statics: list[Tensor]) -> list[Tensor]:
        """The tracer's tensors for these."""
        shown = {id(made): original for original, made in self._doubles.values()}
        for call in self._calls:
            args, kwargs = map_tensors(lambda each: shown.get(id(each), each), call.arguments)
            with ExitStack() as stack:
                if torch.is_grad_enabled() and not call.grad_enabled:
                    stack.enter_context(torch.no_grad())
                if _compat.any_autocast_enabled() and not call.autocast:
                    stack.enter_context(torch.autocast(self._device, enabled=False))
                results = tensors_in(call.function(*args, **kwargs))
            shown.update(zip(map(id, call.results), results, strict=True))
        # Autograd gives a backward new objects for the tensors that were saved.
        saved = {_memory(each): shown.get(id(each), each) for each in self.saved}
        return [shown.get(id(each), saved.get(_memory(each), each)) for each in statics]

    def _is_tracers(self, tensor: Tensor) -> bool:
        is_real = type(tensor) in (Tensor, torch.nn.Parameter)
        return not is_real and getattr(tensor, "fake_mode", None) is not self._mode
