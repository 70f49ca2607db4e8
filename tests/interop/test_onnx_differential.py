"""load_onnx against ONNX Runtime, on seeded random nodes whose operands are given or stored."""

import os

import numpy
import pytest
import torch
from onnx_helpers import onnx, onnxruntime
from onnx_samples import SAMPLERS, Draw, code_of
from torch.utils._pytree import tree_leaves

from torch_ext.interop import load_onnx

pytest.importorskip("onnx2pytorch")
SEEDS = int(os.environ.get("TORCH_EXT_ONNX_SEEDS", 6))  # More search further.
helper = onnx.helper


def sample(op_type, seed):
    """A model of one node, and its inputs."""
    draw = Draw(op_type, seed)
    operands, attributes = SAMPLERS[op_type](draw)
    outputs = [f"y{index}" for index in range(attributes.pop("outputs", 1))]
    while operands[-1] is None and (draw.flag() or len(operands) > draw.schema.max_input):
        operands.pop()
    names = ["" if x is None else f"x{index}" for index, x in enumerate(operands)]
    known = {name: x for name, x in attributes.items() if name in draw.schema.attributes}
    values = {name: numpy.asarray(x) for name, x in zip(names, operands, strict=True) if name}
    feeds = {name: x for name, x in values.items() if draw.random() < 0.5}
    graph = helper.make_graph(
        [helper.make_node(op_type, names, outputs, **known)],
        "graph",
        [helper.make_tensor_value_info(n, code_of(x.dtype), x.shape) for n, x in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [onnx.numpy_helper.from_array(x, name) for name, x in values.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", draw.opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def runtime_results(proto, feeds):
    """None if it has no kernel for the node, or refuses it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)
    except Exception:  # Its errors have no common class.
        return None


def compare(proto, feeds, expected, path):
    path.write_bytes(proto.SerializeToString())
    model, inputs = load_onnx(path), [torch.tensor(x) for x in feeds.values()]
    before = [x.clone() for x in (*inputs, *model.state_dict().values())]
    results, expected = (
        tree_leaves(model(*inputs)),
        [torch.tensor(y.view(y.dtype.name)) for y in expected],
    )
    if proto.graph.node[0].op_type.endswith("QuantizeLinear"):
        expected[0] = expected[0].float()  # Its codes are floats, so that gradients pass.
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    for result, wanted in zip(results, expected, strict=True):
        assert result.is_floating_point() or result.equal(wanted)
    after = [*inputs, *model.state_dict().values()]
    torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)
    if results[0].requires_grad:
        results[0].sum().backward()


@pytest.mark.parametrize("op_type", SAMPLERS)
def test_random_nodes(tmp_path, op_type):
    compared = 0
    for seed in range(40 * SEEDS):
        proto, feeds = sample(op_type, seed)
        if (expected := runtime_results(proto, feeds)) is not None:
            try:
                compare(proto, feeds, expected, tmp_path / "model.onnx")
            except Exception as error:
                raise AssertionError(f"seed {seed}: {onnx.printer.to_text(proto)}") from error
            if (compared := compared + 1) == SEEDS:
                return
    pytest.fail(f"ONNX Runtime ran only {compared} of the samples")
