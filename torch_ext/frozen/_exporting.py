"""A frozen `Recurrent` under torch.export, whose graph holds the packed program as constants."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from torch_ext import _compat
from torch_ext.frozen._base import FrozenLayer
from torch_ext.frozen._native import refuse_onnx_export
from torch_ext.frozen._program import PackedProgram
from torch_ext.program.recording import Signature

_CHANGED = (
    "the weights of an exported frozen Recurrent cannot change: load them into the frozen model, "
    "and export that again"
)


def exported_program(layer: Any, signature: Signature) -> PackedProgram:
    """The cell's buffers stay in the state dict, so the graph refuses other values in them."""
    refuse_onnx_export()
    if torch.compiler.is_dynamo_compiling():
        raise RuntimeError("a frozen Recurrent is exported with strict=False, got strict=True")
    parts = [each for each in layer.cell.modules() if isinstance(each, FrozenLayer)]
    with ThreadPoolExecutor(1) as pool:  # the tracer's modes belong to this thread
        program, kept = pool.submit(_pack_untraced, layer, parts, signature).result()
    for part, key, bits in kept:
        is_same = _compat.own_buffers(part)[key].view(torch.int32) == bits
        _compat.assert_async(is_same.all(), _CHANGED)
    return program


def _pack_untraced(
    layer: Any, parts: list[FrozenLayer], signature: Signature
) -> tuple[PackedProgram, list[Any]]:
    with ExitStack() as stack:
        for part in parts:
            stack.enter_context(_with_real_weights(part))
        for name, tensor in (*layer.cell.named_parameters(), *layer.cell.named_buffers()):
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                raise RuntimeError(
                    f"a frozen Recurrent cannot be exported with cell.{name}, which is not a saved "
                    "float32 tensor: make it one or a plain attribute, or export before freezing"
                )
        return PackedProgram(layer, signature), [
            (part, key, memory.view(torch.int32).clone())
            for part in parts
            for _, key, memory in part._in_stack
        ]


@contextmanager
def _with_real_weights(part: FrozenLayer) -> Iterator[None]:
    """In place of the tracer's, which have no values."""
    tables = _compat.own_parameters(part), _compat.own_buffers(part)
    traced = [dict(table) for table in tables]
    part._check_unwritten()
    for name, key, memory in part._in_stack:
        tables[0][name], tables[1][key] = torch.nn.Parameter(torch.empty(0), False), memory
    try:
        yield
    finally:
        for table, before in zip(tables, traced, strict=True):
            table.update(before)
