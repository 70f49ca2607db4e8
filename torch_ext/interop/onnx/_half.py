"""A whole model computes in float32 where its file has a half type.

Half weights would not train: small steps round away, and Adam's epsilon is 0 in float16.
"""

import copy
from typing import Any

import torch
from onnx import TensorProto, numpy_helper

_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def widened(value: Any) -> Any:
    """Takes a tensor, or a layer, which it changes."""
    tensor = next(value.parameters()) if isinstance(value, torch.nn.Module) else value
    return value.float() if is_half(tensor.dtype) else value


def is_half(dtype: torch.dtype | None) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


def widened_node(node: Any) -> Any:
    """A copy that makes float32 where the node makes a half type, as a Cast may."""
    node = copy.deepcopy(node)
    for attribute in node.attribute:
        if attribute.name in TYPE_ATTRIBUTES and attribute.i in _TYPES:
            attribute.i = TensorProto.FLOAT
        elif attribute.t.data_type in _TYPES:
            values = numpy_helper.to_array(attribute.t).astype("float32")
            attribute.t.CopyFrom(numpy_helper.from_array(values))
    return node
