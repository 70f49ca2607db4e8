"""from_onnx, checked against ONNX Runtime on models that the tests build."""

import copy
import pickle

import pytest
import torch
from onnx_cells import BATCH, BOTH, CELLS, INPUTS, SIZE, STEPS, X, cell, make_node
from onnx_helpers import (
    Wrapped,
    assert_same_results,
    constant_node,
    export,
    export_by_tracing,
    graph_of,
    model_of,
    onnx,
    run,
    run_like_node,
    single_node_model,
)

import torch_ext
from torch_ext.interop import from_onnx


@pytest.fixture
def load(tmp_path):
    def save_and_load(model, **options):
        onnx.save(copy.deepcopy(model), tmp_path / "model.onnx", **options)
        return from_onnx(tmp_path / "model.onnx")

    return save_and_load


def assert_matches(model, layer):
    x = torch.randn(STEPS, BATCH, INPUTS)
    expected = run(model, [x])
    torch.testing.assert_close(
        run_like_node(layer, x)[: len(expected)], expected, rtol=1e-5, atol=1e-5
    )


@pytest.mark.parametrize("name", CELLS)
def test_attributes_with_live_lengths_and_states(load, name):
    op_type, optional, attributes = CELLS[name]
    state_names = ["h"] if op_type == "GRU" else ["h", "c"]
    node, constants = cell(op_type, " ".join([optional, "lengths", *state_names]), **attributes)
    states = {each: constants.pop(each) for each in state_names}
    x, lengths = torch.randn(STEPS, BATCH, INPUTS), torch.tensor([2, 5, 1], dtype=torch.int32)
    feeds = {"X": x, "lengths": lengths, **states}
    model = single_node_model(node, feeds, constants)

    layer = load(model)["cell"]
    results = run_like_node(layer, x, list(states.values()), lengths)
    torch.testing.assert_close(results, run(model, feeds.values()), rtol=1e-5, atol=1e-5)
    results[0].sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


def test_clip_gives_the_known_value(load):
    node = make_node("GRU", ["X", "W", "W", "B"], ["Y"], clip=1.0)
    constants = {"W": torch.zeros(1, 3, 1), "B": torch.tensor([[10.0, 0, 0, 0, 0, 0]])}
    (layer,) = load(single_node_model(node, X, constants)).values()
    _, h = layer(torch.zeros(1, 1, 1), torch.ones(1, 1, 1))
    assert h.item() == pytest.approx(0.731059, abs=1e-6)


def test_batch_major_layout(load):
    node, constants = cell("LSTM", "B h c", **BOTH)
    x = torch.randn(STEPS, BATCH, INPUTS)
    expected = run(single_node_model(node, X, constants), [x])[0]  # It refuses layout = 1.
    node.attribute.append(onnx.helper.make_attribute("layout", 1))
    constants |= {name: constants[name].transpose(0, 1) for name in "hc"}
    output, _ = load(single_node_model(node, X, constants))["cell"](x.transpose(0, 1))
    torch.testing.assert_close(output, expected.permute(2, 0, 1, 3).flatten(2))


@pytest.mark.parametrize(("op_type", "optional"), [("GRU", "h"), ("LSTM", "c"), ("LSTM", "h c")])
def test_constant_states_and_lengths_are_defaults(load, op_type, optional):
    node, constants = cell(op_type, f"lengths {optional}", **BOTH)
    constants["lengths"] = torch.tensor([2, 5, 1], dtype=torch.int32)
    model = single_node_model(node, X, constants)
    layer = pickle.loads(pickle.dumps(load(model)["cell"]))
    assert_matches(model, layer)

    x = torch.randn(7, 2, INPUTS)
    states = [torch.zeros(2, 2, SIZE)] * (len(node.output) - 1)
    assert run_like_node(layer, x, states, [7, 7])[0][-1].all()


def test_a_state_stored_for_one_sequence_serves_any_batch_and_exports(load):
    node, constants = cell("GRU", "h")
    h = constants["h"] = constants["h"][:, :1]
    layer = load(single_node_model(node, X, constants))["cell"]
    x = torch.randn(STEPS, BATCH, INPUTS)
    expected = layer(x, h.repeat(1, BATCH, 1))[1]
    rows = list(x.unbind(1))
    packed = torch.nn.utils.rnn.pack_sequence(rows)
    for form in (x, packed, torch.nested.nested_tensor(rows, layout=torch.jagged)):
        torch.testing.assert_close(layer(form)[1], expected)
    torch.testing.assert_close(layer(rows[0])[1], expected[:, 0])
    model = Wrapped(lambda layer, x: layer(x), layer)
    assert_same_results(export(model, [x], [[0, 1]]), model, [torch.randn(2, 5, INPUTS)])


def test_a_zero_state_does_not_fix_the_batch_size(load):
    node, constants = cell("GRU", "h")
    constants["h"].zero_()
    layer = load(single_node_model(node, X, constants))["cell"]
    assert not list(layer.buffers())
    layer(torch.randn(STEPS, BATCH + 1, INPUTS))


def test_subgraph_with_weights_behind_other_nodes(load):
    node, values = cell("GRU")
    weight = values.pop("W")[0]
    numbers = {"zero": 0, "split": SIZE, "end": 3 * SIZE}
    inner = [
        *(constant_node(name, torch.tensor([number])) for name, number in numbers.items()),
        make_node("Slice", ["flat", "zero", "split"], ["first"]),
        make_node("Slice", ["flat", "split", "end"], ["rest"]),
        make_node("Concat", ["rest", "first"], ["joined"], axis=0),
        make_node("Unsqueeze", ["joined", "zero"], ["W"]),
        node,
    ]
    branches = {
        "then_branch": graph_of(inner, {}, {"B": values.pop("B")}, ["Y"]),
        "else_branch": graph_of([make_node("Identity", ["X"], ["other"])], {}, {}, ["other"]),
    }
    outer = [
        constant_node("flat", weight),
        constant_node("condition", torch.tensor(True)),
        make_node("If", ["condition"], ["result"], **branches),
    ]
    model = model_of(outer, X, values, ["result"])
    assert_matches(model, load(model)["cell"])


def test_node_inside_a_function(load):
    node, constants = cell("LSTM")
    opsets = [onnx.helper.make_opsetid("", 17)]
    function = onnx.helper.make_function("own", "Layer", node.input, node.output, [node], opsets)
    call = make_node("Layer", node.input, node.output, domain="own")
    model = single_node_model(call, X, constants)
    model.functions.append(function)
    model.opset_import.append(onnx.helper.make_opsetid("own", 1))
    assert_matches(model, load(model)["cell__1"])


@pytest.mark.parametrize(
    ("outer_default", "given", "clip"), [(None, None, 0.5), (0.25, None, 0.25), (0.25, 2.0, 2.0)]
)
def test_a_function_gives_its_attributes_defaults(load, outer_default, given, clip):
    node, constants = cell("GRU")
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("own", 1)]

    def function(name, body, attribute, default):
        body.attribute.add(name=attribute, ref_attr_name="limit", type=onnx.AttributeProto.FLOAT)
        own = [[], [onnx.helper.make_attribute("limit", default)]] if default else [["limit"], []]
        return onnx.helper.make_function("own", name, node.input, node.output, [body], opsets, *own)

    inner, outer = (make_node(name, node.input, node.output, domain="own") for name in "IO")
    if given:
        outer.attribute.append(onnx.helper.make_attribute("limit", given))
    model = single_node_model(outer, X, constants)
    model.functions.extend(
        [function("I", node, "clip", 0.5), function("O", inner, "limit", outer_default)]
    )
    assert load(model)["cell__2"].clip == clip


@pytest.mark.parametrize("opset", [13, 21])
def test_quantised_weights(load, opset):
    node, constants = cell("GRU")
    constants |= {"codes": (constants.pop("W") * 50).to(torch.int8), "scale": torch.tensor(0.02)}
    nodes = [make_node("DequantizeLinear", ["codes", "scale"], ["W"]), node]
    model = model_of(nodes, X, constants, ["Y"], opset)
    assert_matches(model, load(model)["cell"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtype_is_kept(load, dtype):
    node, constants = cell("GRU", "")
    code = {torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16", torch.float64: "DOUBLE"}[dtype]
    casts = [make_node("Cast", [f"{n}32"], [n], to=getattr(onnx.TensorProto, code)) for n in "WR"]
    model = model_of([*casts, node], X, {f"{n}32": w for n, w in constants.items()}, ["Y"])
    assert {parameter.dtype for parameter in load(model)["cell"].parameters()} == {dtype}


def test_names_follow_the_graph_and_never_collide(load):
    nodes = []
    for index, name in enumerate(["b", "", "a", "b"]):
        node, constants = cell("GRU", name=name)
        node.output[:] = [f"Y{index}"]
        nodes.append(node)
    seed = torch.get_rng_state()
    assert list(load(model_of(nodes, X, constants, ["Y0"]))) == ["b", "GRU_1", "a", "b_2"]
    assert torch.equal(torch.get_rng_state(), seed)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("LSTM", {"peephole": True, "coupled": True}), ("RNN", {"nonlinearity": "relu"})],
)
def test_our_own_export_comes_back(tmp_path, kind, options):
    layer = getattr(torch_ext.nn, kind)(64, 48, bidirectional=True, **options).eval()
    torch.onnx.export(layer, (torch.randn(5, 2, 64),), tmp_path / "model.onnx", verbose=False)
    (loaded,) = from_onnx(str(tmp_path / "model.onnx")).values()
    torch.testing.assert_close(loaded.state_dict(), layer.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded(x := torch.randn(7, 3, 64)), layer(x))


REPEATS = {
    "expand": lambda h, batch: h.expand(-1, batch, -1),
    "repeat": lambda h, batch: h.repeat(1, batch, 1),
    "full": lambda h, batch: h.new_full((len(h), batch, SIZE), 0.5),
    "broadcast_to": lambda h, batch: torch_ext.broadcast_to(h, [-1, batch, -1]),
}


@pytest.mark.parametrize(
    ("repeat", "exporter", "num_layers"),
    [
        ("expand", export, 1),
        *((name, export, 2) for name in REPEATS),
        *((name, export_by_tracing, n) for name in ("expand", "repeat", "full") for n in (1, 2)),
    ],
)
def test_a_learned_state_repeated_over_a_live_batch(load, repeat, exporter, num_layers):
    def call(layers, x):
        return layers[0](x, REPEATS[repeat](layers[1][0], x.shape[1]))[0]

    h = torch.nn.ParameterList([torch.randn(num_layers, 1, SIZE)])
    gru = (torch_ext.nn if exporter is export else torch.nn).GRU(INPUTS, SIZE, num_layers)
    model = Wrapped(call, torch.nn.ModuleList([gru, h]))
    output = x = torch.randn(7, 6, INPUTS)
    for layer in load(exporter(model, [X["X"]], [[0, 1]])).values():
        output = layer(output)[0]
    torch.testing.assert_close([output], model([x]))


def with_made_state(nodes, values=()):
    """A GRU whose state `h` comes from these nodes, which may read the input's sizes."""
    node, constants = cell("GRU", "h")
    numbers = {"zero": [0], "one": [1], "two": [2], "size": [SIZE], "far": [5], "six": [6]}
    constants |= {name: torch.tensor(each) for name, each in numbers.items()}
    constants |= {"learned": constants.pop("h")[:, :1], **dict(values)}
    sizes = [
        make_node("Shape", ["X"], ["shape"]),
        make_node("Slice", ["shape", "one", "two"], ["batch"]),
        make_node("Concat", ["one", "batch", "size"], ["extent"], axis=0),
    ]
    return model_of([*sizes, *nodes, node], X, constants, ["Y"])


UNKNOWN_STATES = {
    "only for large batches": [
        make_node("Div", ["batch", "far"], ["fifths"]),
        make_node("Cast", ["fifths"], ["value"], to=1),
        make_node("Expand", ["value", "extent"], ["h"]),
    ],
    "by the number of elements": [
        make_node("Size", ["X"], ["count"]),
        make_node("Cast", ["count"], ["value"], to=1),
        make_node("Expand", ["value", "extent"], ["h"]),
    ],
    "random": [make_node("RandomNormal", [], ["h"], shape=[1, BATCH, SIZE])],
    "from a branch": [
        make_node("Less", ["batch", "far"], ["small"]),
        make_node(
            *("If", ["small"], ["value"]),
            then_branch=graph_of([make_node("Neg", ["learned"], ["a"])], {}, {}, ["a"]),
            else_branch=graph_of([make_node("Abs", ["learned"], ["b"])], {}, {}, ["b"]),
        ),
        make_node("Expand", ["value", "extent"], ["h"]),
    ],
}


@pytest.mark.parametrize("name", UNKNOWN_STATES)
def test_a_state_that_cannot_be_worked_out_is_refused(load, name):
    with pytest.raises(ValueError, match="initial state 'h' must be a constant.*use load_onnx"):
        load(with_made_state(UNKNOWN_STATES[name]))


def test_a_state_that_takes_its_type_from_the_input(load):
    nodes = [make_node("CastLike", ["learned", "X"], ["value"])]
    model = with_made_state([*nodes, make_node("Expand", ["value", "extent"], ["h"])])
    assert_matches(model, load(model)["cell"])


def test_zeros_of_any_extent_are_no_state(load):
    nodes = [
        make_node("Gather", ["shape", "six"], ["count"]),  # Its input would have seven dims.
        make_node("Concat", ["two", "count", "size"], ["both"], axis=0),
        make_node("ConstantOfShape", ["both"], ["zeros"]),
        make_node("Slice", ["zeros", "zero", "one"], ["h"]),
    ]
    assert not list(load(with_made_state(nodes))["cell"].buffers())


def test_external_data(load, tmp_path):
    node, constants = cell("LSTM")
    model = single_node_model(node, X, constants)
    layers = load(model, save_as_external_data=True, location="weights", size_threshold=0)
    assert_matches(model, layers["cell"])

    weights = tmp_path / "weights"
    for damage in (lambda: weights.write_bytes(weights.read_bytes()[:-8]), weights.unlink):
        damage()
        with pytest.raises(ValueError, match="external data file is missing or truncated"):
            from_onnx(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("GRU", {"dropout": 0.5}, "GRU node 'cell': unknown attributes: dropout"),
        ("GRU", {"input_forget": 1}, "unknown attributes: input_forget"),
        ("GRU", {"direction": "up"}, "direction must be one of .* got 'up'"),
        ("GRU", {"layout": 2}, "layout must be one of .* got 2"),
        ("GRU", {"clip": -1.0}, "clip must be a positive number"),
        ("GRU", {"hidden_size": 5}, r"W must have shape \[1, 15, input_size\], got \[1, 12, 2\]"),
        ("GRU", {"activations": ["Tanh"]}, "activations must list 2 functions"),
        ("GRU", {"activations": ["Sigmoid", "Swish"]}, "must be one of .* got 'Swish'"),
        ("GRU", {"activations": ["Sigmoid", "Affine"]}, "Affine needs a value in activation_alpha"),
        ("GRU", {"activations": ["Sigmoid", "ThresholdedRelu"]}, "1 in ONNX and 0 in ONNX Runtime"),
        (
            "GRU",
            {"activations": ["Sigmoid", "Elu"], "activation_alpha": [0.0, 0.5]},
            "activation_alpha must list values only for the activations that take one",
        ),
        ("LSTM", {"input_forget": 1, "activations": ["Relu"] * 3}, "input_forget needs gates"),
        ("AttnLSTM", {}, "AttnLSTM node 'cell': only the standard operators"),
    ],
)
def test_what_cannot_be_expressed(load, op_type, attributes, message):
    node, constants = cell(op_type, **attributes)
    with pytest.raises(ValueError, match=message):
        load(single_node_model(node, X, constants))


@pytest.mark.parametrize(
    "attributes",
    [
        {"activation_alpha": [0.5]},
        {"activations": ["HardSigmoid", "Tanh"], "activation_alpha": [0.3, 0.0]},
    ],
)
def test_activation_parameters_that_are_left_over(load, attributes):
    node, constants = cell("GRU", **attributes)
    model = single_node_model(node, X, constants)
    assert_matches(model, load(model)["cell"])


def test_weights_that_are_model_inputs(load):
    node, constants = cell("GRU")
    feeds = {**X, "R": constants.pop("R")}
    with pytest.raises(ValueError, match="R must be a constant, but 'R' is only known at run time"):
        load(single_node_model(node, feeds, constants))


def test_no_recurrent_layer(load):
    with pytest.raises(ValueError, match="model.onnx: the model has no recurrent layer"):
        load(single_node_model(make_node("Relu", ["X"], ["Y"]), X, {}))


@pytest.mark.parametrize(
    ("op_type", "end"), [("Tanh", "runs the whole model"), ("Odd", "recognised")]
)
def test_load_onnx_is_suggested_if_it_would_work(load, op_type, end):
    pytest.importorskip("onnx2pytorch")
    with pytest.raises(ValueError, match=f"unrolled or in a loop .*{end}$"):
        load(single_node_model(make_node(op_type, ["X"], ["Y"]), X, {}))


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_stays_in_the_folder(tmp_path, way):
    node, constants = cell("GRU", "")
    model, folder = single_node_model(node, X, constants), tmp_path / "model"
    folder.mkdir()
    tensor = model.graph.initializer[0]
    (tmp_path / "outside").write_bytes(tensor.raw_data)
    (folder / "link").symlink_to(tmp_path / "outside")
    location = {"parent": "../outside", "absolute": str(tmp_path / "outside"), "link": "link"}[way]
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="external data must lie in the model's folder"):
        from_onnx(folder / "model.onnx")


def test_bad_files(tmp_path):
    node, constants = cell("GRU")
    data, path = single_node_model(node, X, constants).SerializeToString(), tmp_path / "model.onnx"
    with pytest.raises(FileNotFoundError):
        from_onnx(path)
    for size in range(1, len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match="truncated"):
            from_onnx(path)
    for other in (b"", b"PK\x03\x04", b"\x1c\0\0\0TFL3", b"version https://git-lfs"):
        path.write_bytes(other)
        with pytest.raises(ValueError, match="not an ONNX model"):
            from_onnx(path)


@pytest.mark.parametrize(
    ("direction", "names"),
    [("forward", None), ("reverse", ["Relu", "Relu"]), ("bidirectional", ["Sigmoid", "Relu"])],
)
def test_an_rnn_node(direction, names, tmp_path):
    count = 2 if direction == "bidirectional" else 1
    shapes = {"W": (count, 4, 3), "R": (count, 4, 4), "B": (count, 8)}
    constants = {name: torch.randn(shape) / 2 for name, shape in shapes.items()}
    feeds = {"X": torch.randn(5, 2, 3), "lengths": torch.tensor([3, 5], dtype=torch.int32)}
    feeds["h"] = torch.randn(count, 2, 4)
    attributes = {"hidden_size": 4, "direction": direction, "activations": names, "clip": 0.9}
    inputs = ["X", *constants, "lengths", "h"]
    node = onnx.helper.make_node("RNN", inputs, ["Y", "Y_h"], **attributes)
    model = single_node_model(node, feeds, constants)
    onnx.save(model, tmp_path / "rnn.onnx")
    (layer,) = torch_ext.interop.from_onnx(tmp_path / "rnn.onnx").values()
    x, lengths, h = feeds.values()
    torch.testing.assert_close(run_like_node(layer, x, [h], lengths), run(model, feeds.values()))
    assert layer.nonlinearity == ("relu" if direction == "reverse" else "tanh")
