"""What a sequence op turns into under torch.onnx.export."""

import contextlib
import warnings
from collections.abc import Iterator

from torch import Tensor

from torch_ext import reference
from torch_ext._ops.fake import checked_shapes
from torch_ext.cells.cell import Cell
from torch_ext.cells.operator import Call, Operator
from torch_ext.interop.onnx._nodes import fits_node, node
from torch_ext.program import reference as program
from torch_ext.reference.recurrence import recur
from torch_ext.reference.scan import scan_loop
from torch_ext.reference.sequences import widened


def write(operator: Operator, call: Call) -> list[Tensor]:
    with _errors_shown():
        _check_dense(call)
        checked_shapes(operator, call)
    if not isinstance(operator, Cell):
        return getattr(reference, operator.name)(*call)
    if not fits_node(operator, widened(call)):
        return recur(operator, call, scan_loop)
    return [result.to(call.input.dtype) for result in node(operator, call)]


def write_program(call: Call) -> list[Tensor]:
    with _errors_shown():
        _check_dense(call)
    return program.run(call._replace(seed=None), scan_loop)


@contextlib.contextmanager
def _errors_shown() -> Iterator[None]:
    """The exporter drops an error, tries another tracer and reports only that one's failure."""
    try:
        yield
    except RuntimeError as error:
        warnings.warn(str(error), stacklevel=4)
        raise


def _check_dense(call: Call) -> None:
    if call.offsets is not None or call.batch_sizes is not None:
        got = "a PackedSequence" if call.offsets is None else "a nested tensor"
        raise RuntimeError(f"for ONNX, input must be dense; got {got}")
