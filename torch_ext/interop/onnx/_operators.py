"""The function for a node that is not recurrent: ours or onnx2pytorch's, with ONNX's types."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import onnx
import torch
from onnx import TensorProto
from torch import Tensor

from torch_ext.interop.onnx import kernels
from torch_ext.interop.onnx._converter import converted
from torch_ext.interop.onnx._file import File
from torch_ext.interop.onnx._half import TYPE_ATTRIBUTES, widened_node
from torch_ext.interop.onnx._protos import MOVERS, attributes_of, kind, subgraphs
from torch_ext.interop.onnx._types import is_integer, type_sources

_TYPES = tuple(
    getattr(TensorProto, name)
    for name in (
        *("UNDEFINED", "BOOL", "FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16"),
        *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
    )
)
_PADDINGS = {"auto_pad": ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")}
_SCATTERS = {"reduction": ("none", *kernels.SCATTER_REDUCTIONS)}
_LOSSES = {"reduction": ("mean", "none", "sum")}
# The attributes of which only some values are implemented.
_CHOICES: dict[str, dict[str, tuple[Any, ...]]] = {
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose"), _PADDINGS),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _PADDINGS),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _SCATTERS),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), _LOSSES),
    "BatchNormalization": {"training_mode": (0,), "spatial": (1,), "outputs": (1,)},
    # The half types are float32 here, and so have other bits.
    "BitCast": {"to": tuple(t for t in _TYPES if "16" not in TensorProto.DataType.Name(t))},
    "DequantizeLinear": {"block_size": (0,)},
    "DFT": {"onesided": (0, 1)},
    "Gelu": {"approximate": ("none", "tanh")},
    "GridSample": {"padding_mode": ("zeros", "border", "reflection")},
    "Pad": {"mode": ("constant", "edge", "reflect", "wrap"), "paddings": ()},
    "QuantizeLinear": {
        "block_size": (0,),
        "output_dtype": (0, *kernels.CODE_TYPES),
        "precision": (0, TensorProto.FLOAT),
    },
    "Resize": {
        "mode": ("nearest", "linear"),
        "nearest_mode": tuple(kernels.ROUNDINGS),
        "antialias": (0,),
        "keep_aspect_ratio_policy": ("stretch",),
        "coordinate_transformation_mode": tuple(kernels.COORDINATES),
    },
    "RoiAlign": {"coordinate_transformation_mode": ("half_pixel", "output_half_pixel")},
    "Upsample": {"mode": ("nearest", "linear"), "width_scale": ()},
}

_QUANTISERS, _SUMS = ("QuantizeLinear", "DynamicQuantizeLinear"), ("MatMulInteger", "ConvInteger")
_SELECTORS = (*MOVERS, "Clip", "Identity", "Max", "MaxPool", "Min", "Pad", "Relu", "Where")
_OVERFLOWING = ("Add", "Mul", "Neg", "Sub")
_BITWISE = ("BitCast", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor")
_INTEGRAL = (*_BITWISE, "Div", "Mod", "ReduceMean")

# PyTorch stores these types, but has few kernels for them.
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_READ_TYPES = (*_QUANTISERS, "BitCast", "Cast", "CastLike", "EyeLike")
_SIGN_BLIND = (*MOVERS, *_OVERFLOWING, *_BITWISE[2:], "Equal", "Identity", "Shape", "Size", "Where")


def function_of(node: Any, file: File) -> Callable[..., Any]:
    """Raises NotImplementedError, with the cause if it is not the operator as such."""
    name, bodies = kind(node), subgraphs(node)
    if not onnx.defs.has(name, file.opset) or (bodies and name not in kernels.KERNELS):
        raise NotImplementedError
    attributes = {key: x for key, x in attributes_of(node).items() if key not in bodies}
    attributes |= {"opset": file.opset, "outputs": len(node.output)}
    _check(node, attributes, file)
    if name in (*_QUANTISERS, *_SUMS):
        attributes["integers"] = _is_read_as_integer(node, file)
    function: Callable[..., Any] = partial(kernels.run, name, attributes)
    if name not in kernels.KERNELS:
        function = converted(widened_node(node), file.opset)
    if bodies or name in _READ_TYPES:
        return function
    return partial(typed, function, type_sources(node, file.opset), name in _SIGN_BLIND)


def _check(node: Any, attributes: Mapping[str, Any], file: File) -> None:
    name, opset = kind(node), file.opset
    for key, choices in (dict.fromkeys(TYPE_ATTRIBUTES, _TYPES) | _CHOICES.get(name, {})).items():
        if key in attributes and attributes[key] not in choices:
            raise NotImplementedError(f"with {key} = {attributes[key]}")
    if name == "Scan" and opset < 9:
        raise NotImplementedError("before opset 9")
    resizes = name in ("Resize", "Upsample")
    if resizes and attributes.get("mode") == "linear" and is_integer(file, node.input[0]):
        raise NotImplementedError("linear, of integers")  # which the runtimes round differently
    if len(attributes.get("kernel_shape", ())) > 3:
        raise NotImplementedError("in more than three dims")
    training = "".join(node.input[2:]) if name == "Dropout" else ""
    if training in file.tensors and file.array(training).any():
        raise NotImplementedError("with training_mode")
    if not (subgraphs(node) or onnx.defs.get_schema(name, opset).deprecated):
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {node.domain: opset}
        try:
            onnx.checker.check_node(node, context)
        except onnx.checker.ValidationError as error:
            raise ValueError(str(error).partition("\n")[0]) from error


def _is_read_as_integer(node: Any, file: File) -> bool:
    """Codes and their sums are floats, so that gradients pass, unless that changes a result."""
    passing = _SELECTORS + _OVERFLOWING * (kind(node) in _SUMS)
    pending, seen = [node.output[0]], {""}
    while pending:
        for reader, _ in file.readers[pending.pop()]:
            if kind(reader) in passing:
                pending += set(reader.output) - seen
                seen.update(reader.output)
            elif kind(reader) in (*_INTEGRAL, *_OVERFLOWING):
                return True
    return False


def typed(
    function: Callable[..., Any], sources: Sequence[Sequence[int]], sign_blind: bool, *inputs: Any
) -> tuple[Any, ...]:
    """PyTorch promotes types where ONNX keeps them."""
    results = function(*(_signed(x, sign_blind) for x in inputs))
    results = list(results) if isinstance(results, tuple) else [results]
    for index, (y, positions) in enumerate(zip(results, sources, strict=False)):
        alike = [inputs[at].dtype for at in positions if isinstance(inputs[at], Tensor)]
        if not alike or not isinstance(y, Tensor) or y.dtype in alike:
            continue
        # Other floats are autocast's.
        if y.dtype == torch.float64 or not any(each.is_floating_point for each in alike):
            results[index] = y.to(alike[0])
    return tuple(results)


def _signed(x: Any, sign_blind: bool) -> Any:
    if not (isinstance(x, Tensor) and x.dtype in _UNSIGNED):
        return x
    signed = x.long()
    if x.dtype == torch.uint64 and not sign_blind and (signed < 0).any():
        raise ValueError("uint64 values must be below 2^63 for this operator, got a larger one")
    return signed
