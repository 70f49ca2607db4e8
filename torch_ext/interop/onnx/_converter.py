"""Runs an ordinary operator through onnx2pytorch, as a model of that one node.

Weights reach it as inputs, so each stays one parameter of ours, and no name from the file does.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import onnx
from onnx import helper
from onnx2pytorch import ConvertModel

from torch_ext.interop.onnx._protos import kind

# It gets some of the standard's own cases for these wrong.
_WRONG = ("HammingWindow", "ImageDecoder", "LRN")
# These take integer codes, which are floats here so that gradients pass.
_QUANTISED = ("QLinearConv", "QLinearMatMul")


def converted(node: Any, opset: int) -> Callable[..., Any]:
    """Raises NotImplementedError, with the cause if it is not the operator as such."""
    if kind(node) in (*_WRONG, *_QUANTISED):
        raise NotImplementedError
    inputs = [name and f"x{index}" for index, name in enumerate(node.input)]
    outputs = [f"y{index}" for index in range(len(node.output))]
    alone = helper.make_node(node.op_type, inputs, outputs)
    alone.attribute.extend(node.attribute)
    ends = ([helper.make_empty_tensor_value_info(n) for n in x if n] for x in (inputs, outputs))
    model = helper.make_model(
        helper.make_graph([alone], "node", *ends), opset_imports=[helper.make_opsetid("", opset)]
    ).SerializeToString()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # It warns where it guesses.
            _module(model)
    except Exception as error:
        raise NotImplementedError(str(error).partition(". ")[0].rstrip(".")) from error
    return functools.partial(_run, model, len(outputs))


@functools.lru_cache(4096)
def _module(model: bytes) -> Any:
    return ConvertModel(onnx.load_model_from_string(model))


def _run(model: bytes, outputs: int, *inputs: Any) -> tuple[Any, ...]:
    results = _module(model)(*(each for each in inputs if each is not None))
    return (results,) if outputs == 1 else tuple(results)
