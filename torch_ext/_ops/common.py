"""The rules that every native op gets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from torch_ext import _compat
from torch_ext._library import RULES, arguments_of, explain_missing_cuda

_MAY_STAY_ON_THE_HOST = ("lengths", "offsets", "batch_sizes")
NO_TORCHSCRIPT = (
    "TorchScript cannot hold torch_ext's layers: use torch.export or the default ONNX exporter, "
    "or torch.nn's layers under torch_ext.enable(), which torch_ext.revert(model) puts back"
)

# What a call turns into under torch.onnx.export, by kind. torch_ext.interop.onnx fills it in.
ONNX_WRITERS: dict[str, Callable[..., Any]] = {}


def native_op(
    name: str, fake: Callable[..., Any], flops: Callable[..., int] = lambda *args: 0
) -> Any:
    """The op of that name, with its rules. Like torch's, `flops` counts matrix products alone."""
    packet = getattr(torch.ops.torch_ext, name)
    op = packet.default
    explain_missing_cuda(name)
    torch.library.register_fake(op, _on_one_device([*arguments_of(name)], fake))
    register_flop_formula(packet, get_raw=True)(lambda *args, out_val=None: flops(*args))
    # The kernels cannot see these marks, and torch's own fallbacks pass over lists of tensors.
    for key in _compat.LAZY_KEYS:
        RULES.impl(name, lambda *args: op(*resolved(args)), key)
    return op


def runner(op: Any) -> Callable[..., Any]:
    """The op for eager calls."""
    direct = _compat.direct(op)

    def run(*args: Any) -> Any:
        try:
            return direct(*args)
        except RuntimeError as error:
            reword(error)
            raise

    return run


def reword(error: RuntimeError) -> None:
    """The stable ABI cannot raise the error that batch size finders catch."""
    if " out of memory" in str(error) and not isinstance(error, torch.OutOfMemoryError):
        raise torch.OutOfMemoryError(*error.args) from None
    if torch.jit.is_tracing():
        raise RuntimeError(NO_TORCHSCRIPT) from error


def resolved(value: Any) -> Any:
    """With every tensor's memory holding its values."""
    if isinstance(value, (list, tuple)):
        return [resolved(item) for item in value]
    if not isinstance(value, Tensor):
        return value
    if _compat.is_zero_tensor(value):
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device)
    return value.resolve_conj().resolve_neg()


def _on_one_device(names: list[str], fake: Callable[..., Any]) -> Callable[..., Any]:
    """One meta argument sends a call to `fake`, whose results would pass for real ones."""
    data = next((name for name in names if name in ("input", "inputs")), names[0])

    def checked(*args: Any) -> Any:
        first = args[names.index(data)]
        device = (first[0] if data == "inputs" else first).device
        for name, value in zip(names, args, strict=False):  # trailing defaults are left off
            for tensor in value if isinstance(value, (list, tuple)) else [value]:
                if not isinstance(tensor, Tensor) or tensor.device == device:
                    continue
                if tensor.device.type != "cpu" or name not in _MAY_STAY_ON_THE_HOST:
                    raise RuntimeError(
                        f"{name} must be on {device}, like the {data}, got {tensor.device}"
                    )
        return fake(*args)

    return checked
