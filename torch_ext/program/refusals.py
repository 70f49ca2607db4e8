"""Why a step cannot be fused, and where in the user's code."""

import inspect
import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DYNAMO = _TORCH + "_dynamo"
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep

MIXES = (
    "mixes the sequences of a batch",
    "Work along the feature dims alone, as LayerNorm does, and combine sequences outside the layer",
)
DEPENDS_ON_BATCH = (
    "depends on the batch size",
    "Use that size only in shapes, and name the dim in calls such as squeeze",
)
READS_VALUE = (
    "depends on a tensor's value in Python",
    "Choose between values with torch.where, and mask them by multiplying",
)
KEEPS_STATE = "Pass it in `state` and return its new value, or return it as an output"
NOT_FUSED = "Write it with the operations in the manual's page on cells, or move it out of the step"


class Source(NamedTuple):
    file: str
    line: int

    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()


class StepError(RuntimeError):
    """`torch_ext.nn.Recurrent` raises this for a cell that it cannot fuse."""


class Refusal(BaseException):
    """Becomes a StepError once the cell has returned, so that the cell's own handlers miss it."""

    def __init__(self, what: str, instead: str, source: Source | None = None) -> None:
        self.what, self.instead, self.source = what, instead, source or running_source()

    def error(self, cell: torch.nn.Module) -> StepError:
        source = self.source or definition_of(cell)
        return StepError(
            f"Recurrent cannot fuse {type(cell).__name__}: its step {self.what}.\n"
            f'  File "{source.file}", line {source.line}\n    {source.code()}\n{self.instead}.'
        )


def is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith((_TORCH, _OURS))


def running_source() -> Source | None:
    """The innermost line of the user's within the cell, or else that of the torch.nn module."""
    frame: FrameType | None = sys._getframe(1)
    fallback = None
    while frame is not None and frame.f_code not in BOUNDARIES:
        source = Source(frame.f_code.co_filename, frame.f_lineno)
        if is_users(frame):
            fallback = source
            break
        if fallback is None and frame.f_code.co_name == "forward":
            fallback = source
        frame = frame.f_back
    while frame is not None and frame.f_code not in BOUNDARIES:
        frame = frame.f_back
    return fallback if frame is not None else None


def is_within_compiled() -> bool:
    """Whether the running part of the cell was wrapped by torch.compile."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code not in BOUNDARIES:
        if frame.f_code.co_filename.startswith(_DYNAMO):
            return True
        frame = frame.f_back
    return False


def definition_of(cell: torch.nn.Module) -> Source:
    code = getattr(inspect.unwrap(cell.forward), "__code__", None)
    return Source(code.co_filename, code.co_firstlineno) if code else Source("<unknown>", 0)


# The code of the functions that call a cell, which recording.py and script.py add.
BOUNDARIES: set[object] = set()
