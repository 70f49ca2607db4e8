"""Chooses the function for an operator: in floats, in integers, or a hybrid of the two."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch_ext.interop.litert import _hybrid_cells, _operands, _options, _steps, kernels
from torch_ext.interop.litert._conventions import ACTIVATIONS, LSTMS, UNIDIRECTIONAL
from torch_ext.interop.litert._file import Operator
from torch_ext.interop.litert._integer_cells import IntegerLSTM, IntegerSVDF
from torch_ext.interop.litert.kernels import quantised


def kernel(op: Operator) -> Callable[..., Any]:
    kind, options, types = op.kind, op.options, [slot.grid or slot.dtype for slot in op.outputs]
    _options.check(options)
    is_hybrid = _operands.is_hybrid(op)
    has_tanh = getattr(options, "fusedActivationFunction", 0) == ACTIVATIONS.index("tanh")
    if has_tanh and not (is_hybrid and kind == "FULLY_CONNECTED"):
        raise ValueError("its activation must be none or a ReLU, as LiteRT leaves out a tanh")
    grids = [slot.grid if slot else None for slot in op.inputs]
    _check_scales(op)
    if is_hybrid and kind in _operands.PRODUCTS:
        is_asymmetric = getattr(options, "asymmetricQuantizeInputs", True)
        if kind == "CONV_2D":
            is_asymmetric = op.input(1).scales.size > 1
        return partial(quantised.hybrid, kind, options, is_asymmetric)
    # Weights that become floats before their use train as floats.
    only_weights = is_hybrid or (kind == "DEQUANTIZE" and op.input(0).is_constant)
    if not only_weights and (any(grids) or any(slot.is_quantised for slot in op.outputs)):
        stored = [at for at, grid in enumerate(grids) if grid and op.input(at).is_constant]
        return partial(quantised.integer, kind, options, grids, stored, types)
    return partial(_steps.typed, partial(kernels.run, kind, options), types)


def _check_scales(op: Operator) -> None:
    """Without one, LiteRT's kernels for narrow integers compute with a scale of 0."""
    types = {"INT8", "UINT8"} if op.kind == "MUL" else {"INT8", "UINT8", "INT16"}
    if op.kind == "QUANTIZE":
        types.add("INT32")
    if op.kind not in quantised.WITHOUT_SCALES or _operands.is_hybrid(op):
        for slot in filter(None, [*op.inputs, *op.outputs]):
            if slot.type in types and not slot.is_quantised:
                raise ValueError(
                    f"{slot.name!r} is {slot.type}, so it needs a quantisation scale; got none"
                )


def cell(op: Operator) -> Callable[..., Any]:
    """It takes the layer, the input and the states, and returns the outputs and the states."""
    is_svdf, parts = op.kind == "SVDF", len(op.outputs)
    if "INT" in op.input(0).type:
        if not (is_svdf or LSTMS[op.kind] is UNIDIRECTIONAL):
            raise ValueError(f"its input must be float, as in LiteRT; got {op.input(0).type}")
        return IntegerSVDF(op) if is_svdf else IntegerLSTM(op)
    if not _operands.is_hybrid(op):
        return _steps.svdf if is_svdf else partial(_steps.lstm, parts)
    is_asymmetric = op.options.asymmetricQuantizeInputs
    if is_svdf:
        return partial(_hybrid_cells.svdf, is_asymmetric)
    is_diagonal = len(op.input(LSTMS[op.kind][0].weights["weight_hh"][-1]).shape) == 1
    return partial(_hybrid_cells.lstm, is_asymmetric, is_diagonal, parts)
