"""An operator's options. Those that a file leaves out are the defaults."""

from typing import Any

from ai_edge_litert import schema_py_generated as schema

from torch_ext.interop.litert._conventions import ACTIVATIONS

_TABLES = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM"), "Reducer"),
    "ADD": "Add",
    "BATCH_MATMUL": "BatchMatMul",
    "BIDIRECTIONAL_SEQUENCE_LSTM": "BidirectionalSequenceLSTM",
    "CALL_ONCE": "CallOnce",
    "CONCATENATION": "Concatenation",
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "DIV": "Div",
    "FULLY_CONNECTED": "FullyConnected",
    "GATHER": "Gather",
    "GELU": "Gelu",
    "IF": "If",
    "L2_NORMALIZATION": "L2Norm",
    "LEAKY_RELU": "LeakyRelu",
    "MIRROR_PAD": "MirrorPad",
    "MUL": "Mul",
    "PACK": "Pack",
    "RESHAPE": "Reshape",
    "SOFTMAX": "Softmax",
    "SPLIT": "Split",
    "SQUEEZE": "Squeeze",
    "STRIDED_SLICE": "StridedSlice",
    "SUB": "Sub",
    "SVDF": "SVDF",
    "TRANSPOSE_CONV": "TransposeConv",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    "UNPACK": "Unpack",
    "VAR_HANDLE": "VarHandle",
    "WHILE": "While",
}
_POSITIVE = (
    *("strideH", "strideW", "dilationHFactor", "dilationWFactor"),
    *("filterHeight", "filterWidth", "numSplits"),
)
_HIGHEST = {"weightsFormat": 0, "batchDims": 0, "padding": 1, "mode": 1}


def options_of(kind: str, given: Any) -> Any:
    """Like LiteRT, it takes another operator's options for none."""
    if kind not in _TABLES:
        return None
    table = getattr(schema, f"{_TABLES[kind]}OptionsT")
    return given if isinstance(given, table) else table()


def check(options: Any) -> None:
    code = getattr(options, "fusedActivationFunction", 0)
    if not 0 <= code < len(ACTIVATIONS):
        got = "SIGN_BIT" if code == schema.ActivationFunctionType.SIGN_BIT else f"code {code}"
        raise ValueError(f"the activation must be one of {', '.join(ACTIVATIONS)}; got {got}")
    for name in _POSITIVE:
        if (value := getattr(options, name, 1)) < 1:
            raise ValueError(f"{name} must be at least 1, got {value}")
    for name, highest in _HIGHEST.items():
        if not 0 <= (value := getattr(options, name, 0)) <= highest:
            raise ValueError(f"{name} must be 0{' or 1' * highest}, got {value}")
    if getattr(options, "quantSpec", None) is not None:
        raise ValueError("the weights must be quantised by scales and zero points, got a quantSpec")
