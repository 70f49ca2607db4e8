"""The operations of torch's that a tape holds. rules.py writes all others in terms of these."""

from collections.abc import Callable
from typing import Any

import torch

# Each is the step program's map of the same name.
MAPS = {
    *("abs", "sign", "floor", "round", "trunc", "exp", "expm1", "log", "log1p", "sqrt", "sin"),
    *("cos", "tanh", "sigmoid", "erf", "erfc", "asin", "acos", "asinh", "acosh", "relu", "add"),
    *("sub", "mul", "div", "pow", "fmod", "atan2", "maximum", "minimum", "clamp_min", "clamp_max"),
    *("lt", "le", "eq", "ne", "sigmoid_backward", "tanh_backward", "where"),
}
INDEX_PLACES = {"gather": 2, "scatter_add": 2, "embedding": 1}
COMPUTE = {*MAPS, *INDEX_PLACES, "_to_copy", "copy_", "sum", "amax", "cumsum", "bmm"}
TAKE_NUMBERS = {*MAPS, "full"}

# The value with which each fills its result.
FILLS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "_efficientzerotensor"), lambda *_: 0),
    **dict.fromkeys(("empty", "empty_like", "new_empty"), lambda *_: 0),
    **dict.fromkeys(("empty_strided", "new_empty_strided"), lambda *_: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_: 1),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), lambda *args: args[-1]),
}

# Each element of the result is one of an argument's, or zero.
_COPIES = {
    *("clone", "cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "slice_scatter", "select_scatter"),
    *("slice_backward", "select_backward", "diagonal_backward", "constant_pad_nd"),
}

# Those whose integers may be multiples of the batch size.
TAKE_SIZES = {
    *("view", "_unsafe_view", "_reshape_alias", "expand", "repeat", "as_strided", "slice"),
    *("slice_backward", "select_backward", "diagonal_backward"),
}

READ_VALUES = {
    *("_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"),
    *("_unique2", "unique_dim", "unique_consecutive", "bincount"),
}

# The slots of a step program's requirements, as in csrc/program/graph.h.
INDEX_FITS, INTEGER_FITS, PROBABILITIES_FIT, WRITES_ONCE = range(4)


def moves_elements(op: Any, name: str) -> bool:
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    reinterprets = op is torch.ops.aten.view.dtype or name.startswith(
        ("view_as_", "resize", "set_")
    )
    return name in _COPIES or (is_view and not reinterprets)
