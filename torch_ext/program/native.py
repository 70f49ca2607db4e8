"""What the native code knows of a step program, which it checks first."""

import ctypes
import functools
from typing import Any, NamedTuple

import torch

from torch_ext._library import CPU_LIBRARY
from torch_ext.program import graph

ONCE, BEFORE, LOOP, AFTER, FINALLY = range(5)  # the phases of csrc/program/plan.h


class Description(NamedTuple):
    graph: graph.Graph
    record: tuple[int, ...]  # the fields of a RecordSize
    forward_phases: tuple[int, ...]  # by node; -1 for one that takes no work
    backward_phases: tuple[int, ...]

    def record_size(self, rows: Any, on_cuda: bool) -> Any:
        fixed, states, sums, most, has_jumps = self.record
        if has_jumps and on_cuda:
            return fixed + rows * (states + sums)
        # Without a branch, which would make a compiled graph depend on the rows.
        keeps_sums = torch.sym_min(1, most // torch.sym_max(1, rows * sums))
        return fixed + rows * (states + sums * keeps_sums)


@functools.lru_cache(maxsize=64)
def describe(program: str) -> Description:
    ask, text = CPU_LIBRARY.torch_ext_describe_program, program.encode()
    ask.restype = ctypes.c_char_p
    answer = ask(text, ctypes.c_int64(len(text))).decode()
    if answer.startswith("!"):
        raise RuntimeError(answer[1:])
    lines = [tuple(map(int, line.split())) for line in answer.split("\n")]
    return Description(graph.read(program), *lines)
