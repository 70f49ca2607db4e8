"""What FlopCounterMode counts for the sequence ops: the matrix products of the live steps."""

import math

from torch_ext._compat import is_readable
from torch_ext.cells.operator import Call, Operator


def forward(operator: Operator, call: Call) -> int:
    return _steps(call) * sum(operator.flops(call))


def backward(operator: Operator, call: Call, wants_input: bool, wants_weights: bool) -> int:
    of_input, others = operator.flops(call)
    return _steps(call) * (others + wants_input * of_input + wants_weights * (of_input + others))


def _steps(call: Call) -> int:
    if call.lengths is not None and is_readable(call.lengths):
        return int(call.lengths.sum())
    return math.prod(call.input.shape[:-1])
