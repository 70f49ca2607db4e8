"""Real models: each .onnx and .tflite file below the folder named by TORCH_EXT_MODELS."""

import os
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from torch_ext.interop import from_onnx, from_tflite, load_onnx, load_tflite, to_tflite, update_onnx
from torch_ext.nn import LSTM, SVDF

FOLDER = os.environ.get("TORCH_EXT_MODELS")
if not FOLDER:
    pytest.skip("TORCH_EXT_MODELS names no folder of pretrained models", allow_module_level=True)


def each_file(suffix):
    paths = sorted(Path(FOLDER).rglob(f"*{suffix}"))
    return pytest.mark.parametrize("path", paths, ids=[path.name for path in paths])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def train_one_step(layer, x):
    before = [parameter.clone() for parameter in layer.parameters()]
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)
    layer(x)[0].square().mean().backward()
    optimizer.step()
    assert not any(map(torch.equal, before, layer.parameters()))


def test_the_folder_holds_models():
    assert any(path.suffix in (".onnx", ".tflite") for path in Path(FOLDER).rglob("*")), FOLDER


@each_file(".onnx")
def test_onnx(path):
    from onnx_helpers import Wrapped, export, onnx, run, run_like_node, single_node_model

    model, layers = onnx.load(path), from_onnx(path)
    nodes = [node for node in model.graph.node if node.op_type in ("GRU", "LSTM")]
    assert list(layers) == [node.name for node in nodes]
    for node, layer in zip(nodes, layers.values(), strict=True):
        # The file's own node and weights, with its input and states laid open.
        x = torch.randn(20, 3, layer.input_size)
        shape = (1 + layer.bidirectional, 3, layer.hidden_size)
        states = {name: torch.randn(shape) for name in "hc"[: 1 + isinstance(layer, LSTM)]}
        node.input[:] = ["x", *node.input[1:4], "", *states, *node.input[7:]]
        node.output[:] = ["y", *(f"final_{name}" for name in states)]
        alone = single_node_model(node, {"x": x, **states}, {}, model.opset_import[0].version)
        alone.graph.initializer.extend(t for t in model.graph.initializer if t.name in node.input)
        expected = run(alone, [x, *states.values()])
        assert_close(run_like_node(layer, x, list(states.values())), expected)
        train_one_step(layer, x)

    def call(layers, *inputs):
        return [layer(x) for layer, x in zip(layers, inputs, strict=True)]

    def inputs(*leading):
        return [torch.randn(*leading, layer.input_size) for layer in layers.values()]

    tuned = Wrapped(call, torch.nn.ModuleList(layers.values()))
    proto, xs = export(tuned, inputs(5, 2), [[0, 1]] * len(layers)), inputs(20, 3)
    assert_close(run(proto, xs), tuned(xs))


@each_file(".onnx")
def test_whole_onnx(path, tmp_path):
    pytest.importorskip("onnx2pytorch")
    from onnx_helpers import onnx, run, without_values

    model, original = load_onnx(path), onnx.load(path)
    assert len(model.layers) == sum(n.op_type in ("GRU", "LSTM") for n in original.graph.node)
    inputs = [torch.rand([size or 3 for size in each.shape]) for each in model.inputs]
    before = run(original, inputs)
    assert_close(tree_leaves(model(*inputs)), before)

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    sum(output.square().mean() for output in tree_leaves(model(*inputs))).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    optimizer.step()
    update_onnx(path, model, tmp_path / "tuned.onnx")
    tuned = onnx.load(tmp_path / "tuned.onnx")
    assert_close(run(tuned, inputs), tree_leaves(model(*inputs)))
    assert not run(tuned, inputs)[0].allclose(before[0], atol=1e-4)
    assert without_values(tuned) == without_values(original)


@each_file(".tflite")
def test_tflite(path, tmp_path):
    import tflite_helpers as lite

    def assert_runs_like(file, layer, x):
        interpreter = lite.interpreter_for(file)
        if isinstance(layer, SVDF):
            expected = torch.stack([lite.invoke(interpreter, frame) for frame in x])
        else:
            expected = lite.invoke(interpreter, x)
        assert_close(layer(x)[0], expected)

    model, layers = lite.read_model(path), from_tflite(path)
    graph, file = model.subgraphs[0], tmp_path / "layer.tflite"
    kinds = zip(graph.operators, lite.operator_kinds(model), strict=True)
    operators = [op for op, kind in kinds if "SVDF" in kind or "LSTM" in kind]
    for op, layer in zip(operators, layers.values(), strict=True):
        shape = graph.tensors[op.inputs[0]].shape.tolist()
        x = torch.randn([20, *shape] if isinstance(layer, SVDF) else shape)
        if graph.tensors[op.inputs[2]].type != lite.schema.TensorType.FLOAT32:
            # Its runtime rounds and saturates, so it is no oracle for the float layer.
            train_one_step(layer, x)
            continue
        graph.operators, graph.inputs, graph.outputs = [op], op.inputs[:1], op.outputs
        model.signatureDefs = None
        assert_runs_like(lite.write_model(model, file), layer, x)
        train_one_step(layer, x)
        steps, batch = x.shape[1::-1] if layer.batch_first else x.shape[:2]
        to_tflite(layer, file, batch_size=batch, steps=steps)
        assert_runs_like(file, layer, x)


@each_file(".tflite")
def test_whole_tflite(path, micro):
    import tflite_helpers as lite

    model = load_tflite(path)
    calls = torch.rand(30 if model.stateful else 1, *model.inputs[0].shape)
    grid = lite.grid_of(path, "inputs")
    codes = lite.quantised(path, calls)
    expected, actual = lite.in_real_numbers(micro, path, calls), model.unroll(codes)
    # Micro's LSTM takes its gates' functions from other tables than LiteRT's.
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.03 if grid else 1e-4)
    actual[..., 0].sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@each_file(".tflite")
def test_each_tensor_of_a_quantised_file_is_within_a_step(path, tmp_path):
    """Each operator runs alone, on the codes that those before it gave in LiteRT."""
    import tflite_helpers as lite

    whole, x = lite.read_model(path), torch.rand(20, *load_tflite(path).inputs[0].shape)
    (graph, *_), codes, whole.signatureDefs = whole.subgraphs, lite.quantised(path, x), None
    for op in list(graph.operators):
        if op.inputs[0] != graph.inputs[0]:
            pytest.skip("its operators are not a chain")
        graph.operators, graph.outputs = [op], op.outputs
        file = lite.write_model(whole, tmp_path / "operator.tflite")
        grid, actual = lite.grid_of(file, "outputs"), load_tflite(file).unroll(codes)
        if grid and grid[2] == torch.int32:  # Only TFLite Micro can requantise to that.
            break
        codes, graph.inputs = lite.litert(file, codes), op.outputs
        actual = (actual / grid[0] + grid[1]).round() if grid else actual
        torch.testing.assert_close(actual, codes.float(), rtol=0, atol=1 if grid else 1e-4)
