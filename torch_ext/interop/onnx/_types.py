"""The element types of a file's values, by the standard's rules."""

from typing import Any

import onnx
from onnx import TensorProto

from torch_ext.interop.onnx._file import File
from torch_ext.interop.onnx._protos import attributes_of, kind, subgraphs

_GIVE_INTEGERS = ("QuantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger")


def type_sources(node: Any, opset: int) -> list[list[int]]:
    """For each output, the inputs that have its type."""
    schema = onnx.defs.get_schema(kind(node), opset)
    inputs, outputs = (
        [formal[min(at, len(formal) - 1)].type_str for at in range(len(actual))]
        for formal, actual in ((schema.inputs, node.input), (schema.outputs, node.output))
    )
    return [[at for at, each in enumerate(inputs) if each == own] for own in outputs]


def is_integer(file: File, value: str) -> bool:
    """Whether it has the integer type of an input, a stored tensor, a cast or a quantiser."""
    seen = set()
    while value not in seen and (node := file.writers.get(value)):
        seen.add(value)
        if kind(node) == "Cast":
            return _is_integer_type(attributes_of(node).get("to", 0))
        if kind(node) in _GIVE_INTEGERS:
            return value == node.output[0]
        if subgraphs(node) or not onnx.defs.has(kind(node), file.opset):
            return False
        if sources := type_sources(node, file.opset)[list(node.output).index(value)]:
            value = node.input[sources[0]]
    if value in file.tensors:
        return _is_integer_type(file.tensors[value].data_type)
    inputs = (each for each in file.graph.input if each.name == value)
    return any(_is_integer_type(each.type.tensor_type.elem_type) for each in inputs)


def _is_integer_type(code: int) -> bool:
    return "INT" in TensorProto.DataType.Name(code)
