"""load_onnx and update_onnx, checked against ONNX Runtime."""

import copy
import io

import pytest
import torch
from onnx_cells import BATCH, BOTH, CELLS, INPUTS, SIZE, STEPS, X, cell, make_node
from onnx_helpers import (
    Wrapped,
    constant_node,
    export,
    export_by_tracing,
    graph_of,
    model_of,
    onnx,
    op_counts,
    run,
    single_node_model,
    without_values,
)
from torch.utils._pytree import tree_leaves

import torch_ext
from torch_ext.interop import from_onnx, load_onnx, update_onnx

pytest.importorskip("onnx2pytorch")


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source.onnx"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target.onnx"


def saved(proto, path, **options):
    onnx.save(copy.deepcopy(proto), path, **options)
    return path


def assert_runs_like(path, model, inputs, tolerance=1e-5):
    expected = run(onnx.load(path), inputs)
    torch.testing.assert_close(tree_leaves(model(*inputs)), expected, rtol=0, atol=tolerance)


def train(model, inputs, rate=0.02):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    sum(output.square().sum() for output in tree_leaves(model(*inputs))).backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    optimizer.step()


def round_trip(source, target, inputs, tolerance=1e-5):
    model = load_onnx(source)
    assert_runs_like(source, model, inputs, tolerance)
    update_onnx(source, model, target)
    assert onnx.load(target) == onnx.load(source)
    train(model, inputs)
    update_onnx(source, model, target)
    assert_runs_like(target, model, inputs, tolerance)
    assert without_values(onnx.load(target)) == without_values(onnx.load(source))
    return model


def sequence():
    return torch.randn(STEPS, BATCH, INPUTS)


@pytest.mark.parametrize("name", CELLS)
def test_a_node_with_live_lengths_and_states(source, target, name):
    op_type, optional, attributes = CELLS[name]
    states = "hc" if op_type == "LSTM" else "h"
    node, constants = cell(op_type, " ".join([optional, "lengths", *states]), **attributes)
    lengths = torch.tensor([2, 5, 0], dtype=torch.int32)
    feeds = {"X": sequence(), "lengths": lengths, **{each: constants.pop(each) for each in states}}
    saved(single_node_model(node, feeds, constants), source)
    model = round_trip(source, target, list(feeds.values()))
    assert type(model.layers["cell"]) is getattr(torch_ext.nn, op_type) and not model.weights


def test_batch_major_layout(source):
    node, constants = cell("LSTM", "B c", **BOTH)
    x = sequence()
    y, h, c = run(single_node_model(node, X, constants), [x])  # It refuses layout = 1.
    node.attribute.append(onnx.helper.make_attribute("layout", 1))
    constants["c"] = constants["c"].transpose(0, 1)
    results = load_onnx(saved(single_node_model(node, X, constants), source))(x.transpose(0, 1))
    torch.testing.assert_close(results, (y.movedim(2, 0), h.transpose(0, 1), c.transpose(0, 1)))


def test_a_learned_state_is_a_weight_and_a_zero_one_is_not(source, target):
    node, constants = cell("LSTM", "h c")
    constants["c"].zero_()
    saved(single_node_model(node, X, constants), source)
    assert list(round_trip(source, target, [sequence()]).weights) == ["h"]


def sliced_weights():
    """As torch.nn's layers export: W is another order of a stored matrix's blocks."""
    node, values = cell("GRU")
    numbers = {"zero": 0, "split": SIZE, "end": 3 * SIZE}
    nodes = [
        constant_node("flat", values.pop("W")[0]),
        make_node("Slice", ["flat", "zero", "split"], ["first"]),
        make_node("Slice", ["flat", "split", "end"], ["rest"]),
        make_node("Concat", ["rest", "first"], ["joined"], axis=0),
        make_node("Unsqueeze", ["joined", "zero"], ["W"]),
        node,
    ]
    values |= {name: torch.tensor([number]) for name, number in numbers.items()}
    return model_of(nodes, X, values, ["Y"])


def computed_weights():
    node, values = cell("GRU")
    values |= {"direction": values.pop("W"), "length": torch.rand(3 * SIZE, 1)}
    return model_of([make_node("Mul", ["direction", "length"], ["W"]), node], X, values, ["Y"])


def tied_layers():
    (first, values), (second, _) = cell("GRU"), cell("GRU", name="second", direction="reverse")
    second.output[:] = ["Z"]
    return model_of([first, second], X, values, ["Y", "Z"])


def tied_biases():
    node, values = cell("GRU")
    values["half"] = values.pop("B")[:, : 3 * SIZE]
    return model_of([make_node("Concat", ["half"] * 2, ["B"], axis=1), node], X, values, ["Y"])


def shared_with_another_node():
    node, values = cell("GRU")
    return model_of([node, make_node("Tanh", ["B"], ["Z"])], X, values, ["Y", "Z"])


def out_of_order():
    model = sliced_weights()
    model.graph.node.reverse()
    return model


def function_called_twice():
    node, values = cell("GRU")
    body = [*(constant_node(name, value) for name, value in values.items()), node]
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("own", 1)]
    nodes = [make_node("Layer", [x], [y], domain="own") for x, y in ("XY", "NZ")]
    model = model_of([make_node("Neg", ["X"], ["N"]), *nodes], X, {}, ["Y", "Z"])
    model.functions.append(onnx.helper.make_function("own", "Layer", "X", "Y", body, opsets))
    model.opset_import.append(opsets[1])
    return model


def branches():
    """Both use the same names for different weights."""
    graphs = {}
    for name, op_type in (("then_branch", "GRU"), ("else_branch", "LSTM")):
        node, values = cell(op_type)
        graphs[name] = graph_of([node], {}, values, ["Y"])
    nodes = [constant_node("yes", torch.tensor(True)), make_node("Not", ["yes"], ["no"])]
    nodes += [make_node("If", [test], [f"{test}_y"], **graphs) for test in ("yes", "no")]
    model = model_of(nodes, X, {}, ["yes_y", "no_y"])
    for node, unused in zip(model.graph.node[2:], ("else_branch", "then_branch"), strict=True):
        (attribute,) = (each for each in node.attribute if each.name == unused)
        attribute.g.CopyFrom(graph_of([make_node("Identity", ["X"], ["Y"])], {}, {}, ["Y"]))
    return model


def loop():
    feeds = {"index": torch.tensor(0), "going": torch.tensor(True), "h": torch.zeros(1)}
    nodes = [
        make_node("Gather", ["X", "index"], ["x"]),
        make_node("Gemm", ["x", "weight", "h"], ["sums"]),
        make_node("Tanh", ["sums"], ["next"]),
        make_node("Less", ["index", "last"], ["on"]),
        make_node("Neg", ["next"], ["shown"]),
    ]
    body = graph_of(nodes, feeds, {"weight": torch.randn(INPUTS, SIZE)}, ["on", "next", "shown"])
    for scalar in body.input[:2]:
        scalar.type.tensor_type.shape.SetInParent()
    body.output[0].type.tensor_type.elem_type = onnx.TensorProto.BOOL
    values = {"start": torch.zeros(BATCH, SIZE), "last": torch.tensor(3), "yes": feeds["going"]}
    node = make_node("Loop", ["", "yes", "start"], ["final", "all"], body=body)
    return model_of([node], X, values, ["final", "all"])


def scan():
    nodes = [make_node("Gemm", ["x", "weight", "h"], ["next"]), make_node("Sin", ["next"], ["y"])]
    body = graph_of(nodes, {"h": X["X"], "x": X["X"]}, {}, ["next", "y"])
    settings = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
    settings |= {"scan_output_directions": [1], "num_scan_inputs": 1}
    node = make_node("Scan", ["start", "X"], ["final", "all"], body=body, **settings)
    values = {"start": torch.randn(STEPS, SIZE), "weight": torch.randn(INPUTS, SIZE)}
    return model_of([node], X, values, ["final", "all"])


def odd_names():
    names = ["a.b", "a/b", "a_b", "keys", "é", "0'\n", "training", "x0"]
    values = {name: torch.randn(INPUTS) for name in names}
    model = model_of([make_node("Sum", ["X", *names], ["y0"])], X, values, ["y0"])
    # Old files list their initializers as inputs too.
    model.graph.input.extend(graph_of([], values, {}, []).input)
    model.doc_string, model.graph.initializer[0].doc_string = "about it", "about that"
    model.metadata_props.add(key="rate", value="16000")
    return model


@pytest.mark.parametrize(
    ("make", "layers", "weights"),
    [
        (sliced_weights, 1, 0),
        (out_of_order, 1, 0),
        (computed_weights, 0, 4),
        (tied_layers, 0, 3),
        (tied_biases, 0, 3),
        (shared_with_another_node, 0, 3),
        (function_called_twice, 0, 3),
        (branches, 2, 0),
        (loop, 0, 1),
        (scan, 0, 2),
        (odd_names, 0, 8),
    ],
)
def test_round_trip(source, target, make, layers, weights):
    x = sequence()
    model = round_trip(saved(make(), source), target, [x])
    assert (len(model.layers), len(model.weights)) == (layers, weights)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        torch.testing.assert_close(other(x), model(x), rtol=0, atol=0)


@pytest.fixture(scope="module")
def exported():
    def call(layers, x):
        x = layers[0](x.permute(1, 2, 0)).relu().permute(2, 0, 1)
        return layers[2](layers[1](x)[0])

    lstm = torch_ext.nn.LSTM(96, 32, bidirectional=True)
    layers = [torch.nn.Conv1d(INPUTS, 96, 3), lstm, torch.nn.Linear(64, 3)]
    proto = export(Wrapped(call, torch.nn.ModuleList(layers)), [X["X"]], [[0, 1]])
    del proto.graph.value_info[:]  # ONNX Runtime's quantiser trips over it.
    return proto


def test_an_exported_model_with_external_data(exported, source, target):
    saved(exported, source, save_as_external_data=True, location="weights")
    before, x = source.with_name("weights").read_bytes(), torch.randn(9, 4, INPUTS)
    model = load_onnx(source)
    train(model, [x])
    for destination in (target, source, source):
        update_onnx(source, model, destination)
        assert_runs_like(destination, model, [x])
        assert destination.stat().st_size < len(before) / 4
    assert source.with_name("weights").read_bytes() == before
    with pytest.raises(ValueError, match="destination must leave the source's data alone"):
        update_onnx(source, model, source.with_name("source.onnx.data"))


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantisation(exported, source, target, per_channel):
    quantization = pytest.importorskip("onnxruntime.quantization")
    options = {"per_channel": per_channel, "weight_type": quantization.QuantType.QUInt8}
    quantization.quantize_dynamic(saved(exported, target), source, **options)
    kinds = op_counts(onnx.load(source))
    assert kinds["DynamicQuantizeLSTM"] == kinds["MatMulInteger"] == kinds["ConvInteger"] == 1
    (original,), (layer,) = from_onnx(target).values(), from_onnx(source).values()
    step = 1 / 32**0.5 / 127
    torch.testing.assert_close(layer.state_dict(), original.state_dict(), rtol=0, atol=0.51 * step)
    # ONNX Runtime also rounds the LSTM's inputs and states to 8 bits.
    model = round_trip(source, target, [torch.randn(9, 4, INPUTS)], tolerance=0.01)
    assert len(list(model.parameters())) == 12


@pytest.mark.filterwarnings("ignore:.*(_check_is_size|_flat_weights)")  # from torch.nn.LSTM
@pytest.mark.parametrize("exporter", [export, export_by_tracing])
def test_a_tagger_of_torch_s_layers(source, target, exporter):
    def call(layers, words):
        embedding, front, lstm, norm, scores = layers
        x = lstm(front(embedding(words).transpose(1, 2)).transpose(1, 2))[0]
        return scores(norm(x.transpose(1, 2)).transpose(1, 2)).log_softmax(-1)

    nn = torch.nn
    front = nn.Sequential(nn.Conv1d(6, 5, 3, padding=1), nn.BatchNorm1d(5), nn.ReLU())
    lstm = nn.LSTM(5, 4, 2, bidirectional=True, batch_first=True)
    layers = nn.ModuleList([nn.Embedding(9, 6), front, lstm, nn.BatchNorm1d(8), nn.Linear(8, 3)])
    for tensor in layers[3].state_dict().values():  # Exporters merge tensors that are equal.
        tensor.copy_(0.5 + torch.rand(tensor.shape))
    saved(exporter(Wrapped(call, layers), [torch.randint(9, (2, 5))], [[0]]), source)
    model = round_trip(source, target, [torch.randint(9, (3, 5))])
    assert len(model.layers) == 2 and len(model.weights) == 7


def test_a_quantised_embedding_is_a_weight(source, target):
    quantization = pytest.importorskip("onnxruntime.quantization")
    gru = torch_ext.nn.GRU(6, 4, batch_first=True)
    layers = torch.nn.ModuleList([torch.nn.Embedding(9, 6), gru])
    model, words = Wrapped(lambda x, words: x[1](x[0](words))[0], layers), torch.randint(9, (2, 5))
    quantization.quantize_dynamic(saved(export(model, [words]), target), source)
    kinds = [node.op_type for node in onnx.load(source).graph.node]
    assert kinds[:3] == ["Gather", "Transpose", "DequantizeLinear"]
    (table,) = round_trip(source, target, [words], tolerance=0.03).weights.values()
    assert table.shape == (9, 6)


def test_static_quantisation(source, target):
    nodes = [
        make_node("QuantizeLinear", ["X", "step", "zero"], ["x_codes"]),
        make_node("DequantizeLinear", ["x_codes", "step", "zero"], ["x"]),
        make_node("DequantizeLinear", ["codes", "scales"], ["weight"], axis=-1),
        make_node("Mul", ["x", "weight"], ["Y"]),
    ]
    values = {"step": torch.tensor(0.02), "zero": torch.tensor(3, dtype=torch.int8)}
    values |= {"codes": torch.tensor([[10, 127]]).char(), "scales": torch.tensor([0.02, 0.01])}
    saved(model_of(nodes, X, values, ["Y"]), source)
    model = round_trip(source, target, [3 * sequence()])
    (weight,) = model.parameters()
    weight.data[0, 1] = 2
    update_onnx(source, model, target)
    assert load_onnx(target).weights["codes"][0, 1].item() == pytest.approx(2)


def test_half_precision_stays_half_and_finite(source, target):
    nodes = [make_node("Cast", ["half"], ["w"], to=1), make_node("Mul", ["X", "w"], ["Y"])]
    model = load_onnx(saved(model_of(nodes, X, {"half": torch.ones(2).half()}, ["Y"]), source))
    model.weights["half_0"].data[0] = 3
    update_onnx(source, model, target)
    assert (
        onnx.load(target).graph.initializer[0].raw_data
        == torch.tensor([3, 1]).half().numpy().tobytes()
    )
    for value in (1e6, torch.nan):
        model.weights["half_0"].data[0] = value
        with pytest.raises(ValueError, match="'half' must stay finite as float16"):
            update_onnx(source, model, target)


def test_a_half_file_trains_in_float32(source, target):
    node, values = cell("GRU")
    half, one = onnx.TensorProto.FLOAT16, onnx.numpy_helper.from_array(torch.ones(1).half().numpy())
    nodes = [
        node,
        make_node("ConstantOfShape", ["square"], ["ones"], value=one),
        make_node("MatMul", ["Y", "ones"], ["sums"]),
        make_node("Cast", ["other"], ["narrow"], to=half),
        make_node("MatMul", ["narrow", "weight"], ["product"]),
        make_node("Add", ["sums", "product"], ["Z"]),
    ]
    values = {name: x.half() for name, x in (values | {"weight": torch.randn(2, SIZE)}).items()}
    feeds = {"X": sequence().half(), "other": torch.rand(1, 2)}
    proto = model_of(nodes, feeds, values | {"square": torch.tensor([SIZE, SIZE])}, ["Z"])
    proto.graph.output[0].type.tensor_type.elem_type = half
    model = load_onnx(saved(proto, source))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    train(model, feeds.values())
    update_onnx(source, model, target)
    assert without_values(onnx.load(target)) == without_values(proto)
    (expected,) = run(onnx.load(target), feeds.values())
    torch.testing.assert_close(model(*feeds.values()), expected.float(), rtol=0, atol=5e-3)


def test_a_mask_is_no_weight_and_a_scalar_trains_on_request(source, target):
    nodes = [make_node("Add", ["X", "mask"], ["a"]), make_node("Exp", ["a"], ["b"])]
    nodes.append(make_node("Mul", ["b", "gain"], ["Y"]))
    values = {"mask": torch.tensor([0, -torch.inf]), "gain": torch.tensor(2.0)}
    model, x = load_onnx(saved(model_of(nodes, X, values, ["Y"]), source)), sequence()
    assert not model.weights
    model.constants.gain = torch.nn.Parameter(model.constants.gain)
    train(model, [x])
    update_onnx(source, model, target)
    assert_runs_like(target, model, [x])


def perturbed(layers):
    for layer in layers.values():
        for parameter in layer.parameters():
            parameter.data += torch.randn_like(parameter) / 10
    return layers


@pytest.mark.parametrize("make", [sliced_weights, branches])
def test_layers_go_back_too(source, target, make):
    layers = perturbed(from_onnx(saved(make(), source)))
    update_onnx(source, layers, target)
    states = [{k: v.state_dict() for k, v in each.items()} for each in (from_onnx(target), layers)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert without_values(onnx.load(target)) == without_values(onnx.load(source))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (computed_weights, "'W' is computed by Mul"),
        (tied_layers, "training has moved them apart"),
        (tied_biases, "training has moved them apart"),
        (function_called_twice, "training has moved them apart"),
        (shared_with_another_node, "other nodes share"),
    ],
)
def test_layers_that_cannot_go_back(source, target, make, cause):
    layers = from_onnx(saved(make(), source))
    update_onnx(source, layers, target)
    with pytest.raises(ValueError, match=f"{cause}.*: train the whole model, from load_onnx"):
        update_onnx(source, perturbed(layers), target)
    assert target.read_bytes() == source.read_bytes()


def test_what_was_not_loaded_from_the_source(source, target):
    other = load_onnx(saved(loop(), source))
    saved(sliced_weights(), source)
    gru = torch_ext.nn.GRU
    for trained, error, message in [
        (other, ValueError, "load_onnx of this file"),
        (torch.nn.Linear(1, 1), TypeError, "trained must be .* got Linear"),
        ({"other": gru(INPUTS, SIZE)}, ValueError, r"keys of from_onnx, \['cell'\]"),
        ({"cell": torch_ext.nn.LSTM(INPUTS, SIZE)}, ValueError, "kind GRU, got LSTM"),
        ({"cell": gru(INPUTS, SIZE)}, ValueError, "must keep linear_before_reset=False"),
        ({"cell": gru(INPUTS, 9)}, ValueError, "must keep hidden_size=4, got 9"),
    ]:
        with pytest.raises(error, match=message):
            update_onnx(source, trained, target)
    assert not target.exists()


def test_all_unsupported_operators_are_named(source):
    inner = graph_of([make_node("Load", ["X"], ["y"])], {}, {}, ["y"])
    nodes = [
        make_node("Relu", ["X"], ["a"], domain="own"),
        make_node("If", ["a"], ["b"], then_branch=inner, else_branch=inner),
        make_node("Resize", ["b"], ["c"], mode="cubic"),
        make_node("Tanh", ["c"], ["Y"]),
    ]
    with pytest.raises(ValueError) as caught:
        load_onnx(saved(model_of(nodes, X, {}, ["Y"]), source))
    names = "Load, Resize (with mode = cubic), own.Relu"
    assert str(caught.value) == f"{source}: unsupported operators: {names}"


def test_constants_given_as_numbers_are_buffers(source, target):
    nodes = [
        make_node("Constant", [], ["shift"], value_floats=[1.0, 2.0]),
        make_node("Sum", ["X", "shift", "bias"], ["Y"]),
    ]
    saved(model_of(nodes, X, {"bias": torch.ones(2)}, ["Y"]), source)
    assert list(round_trip(source, target, [sequence()]).state_dict()) == [
        "weights.bias",
        "constants.shift",
    ]


def test_a_sparse_initializer_stops_only_the_whole_model(source):
    proto = sliced_weights()
    parts = [
        onnx.numpy_helper.from_array(x.numpy(), "few") for x in (torch.ones(1), torch.tensor([0]))
    ]
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2**40]))
    proto.graph.node.append(make_node("Neg", ["few"], ["other"]))
    assert list(from_onnx(saved(proto, source))) == ["cell"]
    with pytest.raises(ValueError, match="initializers must be dense"):
        load_onnx(source)


def test_a_loaded_model_freezes(source):
    model, x = load_onnx(saved(sliced_weights(), source)), sequence()
    torch.testing.assert_close(torch_ext.freeze(model)(x), model(x))


def test_an_rnn_node(source, target):
    node = make_node("RNN", ["X", "W", "R"], ["Y"], hidden_size=SIZE, activations=["Relu"])
    values = {"W": torch.randn(1, SIZE, INPUTS), "R": torch.randn(1, SIZE, SIZE) / 4}
    saved(single_node_model(node, X, values), source)
    assert type(round_trip(source, target, [sequence()]).layers["RNN_0"]) is torch_ext.nn.RNN


def test_a_failing_call_names_the_node(source):
    model = load_onnx(saved(sliced_weights(), source))
    with pytest.raises(RuntimeError, match="GRU node 'cell': .*got"):
        model(torch.ones(STEPS, BATCH, INPUTS + 1))
