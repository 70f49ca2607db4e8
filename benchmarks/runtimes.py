"""A torch.nn layer as one GRU or LSTM node in ONNX Runtime and in OpenVINO."""

import sys
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from benchmarks.timing import Job

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # keeps it from loading
import openvino  # noqa: E402

VERSIONS = {"ONNX Runtime": onnxruntime.__version__, "OpenVINO": openvino.__version__}
_GATE_ORDER = {"GRU": (1, 0, 2), "LSTM": (0, 3, 1, 2)}


def _model(layer: Any, input: Tensor) -> bytes:
    order = _GATE_ORDER[layer.mode]

    def stacked(index: int) -> np.ndarray:
        blocks = [weights[index].detach().chunk(len(order)) for weights in layer.all_weights]
        return torch.stack([torch.cat([own[gate] for gate in order]) for own in blocks]).numpy()

    arrays = {"W": stacked(0), "R": stacked(1), "B": np.concatenate([stacked(2), stacked(3)], 1)}
    node = onnx.helper.make_node(
        layer.mode,
        ["X", *arrays],
        ["Y"],
        hidden_size=layer.hidden_size,
        direction="bidirectional" if layer.bidirectional else "forward",
        **({"linear_before_reset": 1} if layer.mode == "GRU" else {}),
    )
    graph = onnx.helper.make_graph(
        [node],
        "benchmark",
        [onnx.helper.make_tensor_value_info("X", onnx.TensorProto.FLOAT, input.shape)],
        [onnx.helper.make_tensor_value_info("Y", onnx.TensorProto.FLOAT, [None] * 4)],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 14)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def jobs(layer: Any, input: Tensor) -> dict[str, Job]:
    """Each gives the output as [T, B, D, H], which is a view of ONNX's layout."""
    model, array, threads = _model(layer, input), input.numpy(), torch.get_num_threads()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    core = openvino.Core()
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()

    def run_openvino() -> np.ndarray:
        return request.infer([array], share_inputs=True, share_outputs=True)[0].swapaxes(1, 2)

    return {
        "ONNX Runtime": lambda: session.run(None, {"X": array})[0].swapaxes(1, 2),
        "OpenVINO": run_openvino,
    }
