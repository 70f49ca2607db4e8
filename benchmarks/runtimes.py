"""A torch.nn layer as one GRU or LSTM node in ONNX Runtime and in OpenVINO."""

import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor

from benchmarks.timing import Job

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # keeps it from loading
import openvino  # noqa: E402

VERSIONS = {"ONNX Runtime": onnxruntime.__version__, "OpenVINO": openvino.__version__}
_GATE_ORDER = {"GRU": (1, 0, 2), "LSTM": (0, 3, 1, 2)}
_STATES = {"GRU": ("h",), "LSTM": ("h", "c")}
logging.getLogger().addFilter(lambda record: "pre-processing" not in record.getMessage())


def _model(layer: Any, input: Tensor, states: tuple[str, ...] = ()) -> onnx.ModelProto:
    """With `states`, it takes those and gives the next ones in place of the sequence."""
    order = _GATE_ORDER[layer.mode]

    def stacked(index: int) -> np.ndarray:
        blocks = [weights[index].detach().chunk(len(order)) for weights in layer.all_weights]
        return torch.stack([torch.cat([own[gate] for gate in order]) for own in blocks]).numpy()

    def floats(name: str, shape: Any) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    arrays = {"W": stacked(0), "R": stacked(1), "B": np.concatenate([stacked(2), stacked(3)], 1)}
    state_shape, results = (1, input.shape[1], layer.hidden_size), [f"next_{s}" for s in states]
    node = onnx.helper.make_node(
        layer.mode,
        ["X", *arrays, *(("", *states) if states else ())],
        ["", *results] if states else ["Y"],
        hidden_size=layer.hidden_size,
        direction="bidirectional" if layer.bidirectional else "forward",
        **({"linear_before_reset": 1} if layer.mode == "GRU" else {}),
    )
    graph = onnx.helper.make_graph(
        [node],
        "benchmark",
        [floats("X", input.shape), *(floats(name, state_shape) for name in states)],
        [floats(name, state_shape) for name in results] or [floats("Y", [None] * 4)],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 14)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)


def _session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=providers)


# These two give the output as [T, B, D, H], which is a view of ONNX's layout.


def onnx_runtime(layer: Any, input: Tensor, int8: bool = False) -> Job:
    model, feed = _model(layer, input), {"X": input.numpy()}
    if int8:
        with tempfile.TemporaryDirectory() as folder:
            quantize_dynamic(model, Path(folder, "int8.onnx"))
            model = onnx.load(Path(folder, "int8.onnx"))
    session = _session(model)
    return lambda: session.run(None, feed)[0].swapaxes(1, 2)


def open_vino(layer: Any, input: Tensor, precision: str = "f32") -> Job:
    core, feed = openvino.Core(), [input.numpy()]
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
    }
    model = core.read_model(_model(layer, input).SerializeToString())
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0].swapaxes(1, 2)


def onnx_runtime_stream(layer: Any, frame: Tensor) -> Job:
    """Each call takes a step from the state that the last one left, and gives h."""
    names, input = _STATES[layer.mode], frame[None]
    session = _session(_model(layer, input, names))
    results = [output.name for output in session.get_outputs()]
    zeros = np.zeros((1, len(frame), layer.hidden_size), np.float32)
    feed = {"X": input.numpy(), **dict.fromkeys(names, zeros)}

    def gru_step() -> np.ndarray:
        (feed["h"],) = session.run(results, feed)
        return feed["h"]

    def lstm_step() -> np.ndarray:
        feed["h"], feed["c"] = session.run(results, feed)
        return feed["h"]

    return gru_step if layer.mode == "GRU" else lstm_step
