"""ONNX files. Importing this package needs no extra: its modules load on demand."""

from torch_ext._ops.common import ONNX_WRITERS
from torch_ext.interop.onnx import _broadcast, _export

ONNX_WRITERS.update(
    sequence=_export.write, recurrent=_export.write_program, broadcast_to=_broadcast.broadcast_to
)
