"""Exports models and runs them in ONNX Runtime. Importing this skips a test without the extra."""

import copy
import functools
import importlib
import io
import warnings
from collections import Counter

import pytest
import torch
from torch.utils._pytree import tree_leaves

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

# The exporter would build the same table for each export, in a third of these tests' time.
_Registry = importlib.import_module("torch.onnx._internal.exporter._registration").ONNXRegistry
_Registry.from_torchlib = staticmethod(functools.cache(_Registry.from_torchlib))


class Wrapped(torch.nn.Module):
    """Makes `function(layers, *inputs)` a model with a flat list of results."""

    def __init__(self, function, layers=None):
        super().__init__()
        self.function, self.layers = function, layers

    def forward(self, inputs):
        return [
            leaf for leaf in tree_leaves(self.function(self.layers, *inputs)) if leaf is not None
        ]


def export(model, inputs, dynamic_dims=None):
    """`dynamic_dims` lists the dynamic dims of each input."""
    shapes = dynamic_dims and [[dict.fromkeys(d, torch.export.Dim.DYNAMIC) for d in dynamic_dims]]
    program = torch.onnx.export(model.eval(), (list(inputs),), dynamic_shapes=shapes, verbose=False)
    onnx.checker.check_model(program.model_proto, full_check=True)
    return program.model_proto


def export_by_tracing(model, inputs, dynamic_dims):
    """With the older exporter, which wrote most files in use. It takes only torch.nn's layers."""
    names = [f"input{index}" for index in range(len(inputs))]
    axes = {n: {d: f"{n}_{d}" for d in dims} for n, dims in zip(names, dynamic_dims, strict=True)}
    with warnings.catch_warnings(), io.BytesIO() as file:
        warnings.simplefilter("ignore")
        options = {"input_names": names, "dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(model.eval(), (list(inputs),), file, dynamo=False, **options)
        return onnx.load_model_from_string(file.getvalue())


def run(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if {"DynamicQuantizeLSTM", "MatMulInteger", "ConvInteger"} & set(op_counts(proto)):
        # Without VNNI these saturate. The entry breaks a DequantizeLinear that has no zero point.
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    feeds = {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(result) for result in session.run(None, feeds)]


def assert_same_results(proto, model, inputs, tolerance=1e-5):
    with torch.no_grad():
        expected = model(inputs)
    torch.testing.assert_close(run(proto, inputs), expected, rtol=tolerance, atol=tolerance)


def without_values(model):
    """All that update_onnx must leave alone."""
    model = copy.deepcopy(model)
    for tensor in onnx.external_data_helper._get_all_tensors(model):
        for field in ("raw_data", "float_data", "int32_data"):
            tensor.ClearField(field)
    return model


def constant_node(name, tensor):
    value = onnx.numpy_helper.from_array(tensor.numpy())
    return onnx.helper.make_node("Constant", [], [name], value=value)


def op_counts(proto):
    return Counter(node.op_type for node in proto.graph.node)


def single_node_model(node, feeds, constants, opset=17):
    """A model of one node, whose inputs are named in `feeds` or `constants`."""
    return model_of([node], feeds, constants, [name for name in node.output if name], opset)


def graph_of(nodes, feeds, constants, outputs):
    helper = onnx.helper
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.numpy().dtype), None)
        for name, x in feeds.items()
    ]
    results = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs
    ]
    initializers = [onnx.numpy_helper.from_array(x.numpy(), name) for name, x in constants.items()]
    return helper.make_graph(nodes, "graph", inputs, results, initializers)


def model_of(nodes, feeds, constants, outputs, opset=17):
    return onnx.helper.make_model(
        graph_of(nodes, feeds, constants, outputs),
        opset_imports=[onnx.helper.make_opsetid("", opset)],
        ir_version=8,
    )


def run_like_node(layer, x, states=(), lengths=None):
    """A time-major layer's results in a node's form: Y [T, D, B, H] and the final states."""
    hx = None if not states else states[0] if len(states) == 1 else tuple(states)
    output, finals = layer(x, hx, lengths=lengths)
    return [output.unflatten(2, (-1, layer.hidden_size)).transpose(1, 2), *tree_leaves(finals)]
