"""update_onnx writes every change or raises, and no failure of it breaks a model."""

import errno
import itertools
import os
import shutil

import pytest
import torch
from onnx_cells import BATCH, INPUTS, SIZE, STEPS, X, cell, make_node
from onnx_helpers import model_of, onnx, run, run_like_node, single_node_model, without_values
from torch.nn.utils import parametrizations, parametrize, prune, spectral_norm, weight_norm
from torch.utils._pytree import tree_leaves

from torch_ext.interop import from_onnx, load_onnx, update_onnx

pytest.importorskip("onnx2pytorch")
EXTERNAL = {"save_as_external_data": True, "location": "model.onnx.data", "size_threshold": 0}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def x():
    return torch.randn(STEPS, BATCH, INPUTS)


def save_gru(path, optional="B", **options):
    node, values = cell("GRU", optional)
    onnx.save(single_node_model(node, X, values), path, **options)


def results(path, x):
    return run(onnx.load(path), [x])[0]


def step(module, call, rate=0.1):
    optimizer = torch.optim.Adam(module.parameters(), rate)
    (tree_leaves(call())[0] - 1).square().sum().backward()
    optimizer.step()


def trained(path, x):
    model = load_onnx(path)
    step(model, lambda: model(x))
    return model


def assert_written(path, model, x, tolerance=1e-5):
    """Writes before it calls, since a call brings pruned weights up to date."""
    before = without_values(onnx.load(path))
    update_onnx(path, model, path)
    y = run_like_node(model["cell"].eval(), x) if isinstance(model, dict) else model.eval()(x)
    torch.testing.assert_close(results(path, x), tree_leaves(y)[0], rtol=0, atol=tolerance)
    assert without_values(onnx.load(path)) == before


def test_a_failure_at_any_write_leaves_the_old_model_or_the_new(path, x, monkeypatch):
    save_gru(path, **EXTERNAL)
    model, old, sync = trained(path, x), results(path, x), os.fsync
    for failing in itertools.count():
        calls = itertools.count()

        def fail(descriptor, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            sync(descriptor)

        (folder := path.parent / str(failing)).mkdir()
        copy, _ = (shutil.copy(each, folder) for each in sorted(path.parent.glob("model.*")))
        monkeypatch.setattr(os, "fsync", fail)
        try:
            update_onnx(copy, model, copy)
            break
        except OSError:
            y = results(copy, x)
            assert y.equal(old) or y.allclose(model(x)[0], atol=1e-5)
            assert len(list(folder.iterdir())) == 2
    assert failing > 1 and sorted(os.listdir(folder)) == ["model.onnx", "model.onnx.data"]
    torch.testing.assert_close(results(copy, x), model(x)[0])


@pytest.mark.parametrize("other", ["backup", "../above.onnx"])
@pytest.mark.parametrize("source", ["model.onnx", "other"])
def test_a_model_that_shares_the_data_file_stays_whole(tmp_path, x, other, source):
    (folder := tmp_path / "inner").mkdir()
    save_gru(path := folder / "model.onnx", **EXTERNAL)
    proto, other = onnx.load(path, load_external_data=False), (folder / other).resolve()
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = str((folder / "model.onnx.data").relative_to(other.parent))
    other.write_bytes(proto.SerializeToString())
    model, old = trained(path, x), results(path, x)
    for _ in range(3):
        update_onnx(other if source == "other" else path, model, path)
    assert results(other, x).equal(old) and len(list(folder.glob("*.data"))) == 2
    torch.testing.assert_close(results(path, x), model(x)[0])


def test_private_files_stay_private(path, x):
    save_gru(path, **EXTERNAL)
    for each in path.parent.iterdir():
        each.chmod(0o600)
    shutil.copy(path, path.with_name("backup.onnx"))
    update_onnx(path, trained(path, x), path)
    assert [each.stat().st_mode & 0o777 for each in path.parent.iterdir()] == [0o600] * 4


@pytest.mark.parametrize("form", ["raw", "typed", "external", "half"])
def test_large_tensors_in_each_form(path, x, form):
    """They go past protobuf, at any depth."""
    weights = {name: torch.randn(INPUTS, 600) for name in ("outer", "inner", "same")}
    dtype = torch.float16 if form == "half" else torch.float32
    tensors = {
        name: onnx.helper.make_tensor(name, 1, each.shape, each.flatten().tolist())
        if form == "typed"
        else onnx.numpy_helper.from_array(each.to(dtype).numpy(), name)
        for name, each in weights.items()
    }
    nodes = [
        make_node("Constant", [], ["inner"], value=tensors.pop("inner")),
        make_node("Sum", list(weights), ["sum"]),
        make_node("Cast", ["sum"], ["weight"], to=1),
        make_node("MatMul", ["X", "weight"], ["Y"]),
    ]
    proto = model_of(nodes, X, {}, ["Y"])
    proto.graph.initializer.extend(tensors.values())
    onnx.save(proto, path, **(EXTERNAL | {"convert_attribute": True} if form == "external" else {}))
    before, model = onnx.load(path), load_onnx(path)
    update_onnx(path, model, path)
    assert onnx.load(path) == before
    model.weights["same"].requires_grad_(False)
    step(model, lambda: model(x))
    assert_written(path, model, x, 0.03 if form == "half" else 1e-5)
    assert onnx.load(path).graph.initializer[1] == before.graph.initializer[1]


REWRITERS = {
    "pruned": lambda module, name: prune.l1_unstructured(module, name, 0.3),
    "weight norm": weight_norm,
    "spectral norm": spectral_norm,
    "parametrised norm": parametrizations.weight_norm,
    "dropped": lambda module, name: parametrize.register_parametrization(
        module, name, torch.nn.Dropout()
    ),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("rewriter", REWRITERS)
@pytest.mark.parametrize("owner", ["from_onnx", "layers", "weights"])
def test_weights_that_are_computed_from_parameters(path, x, rewriter, owner):
    node, values = cell("GRU")
    nodes = [make_node("MatMul", ["X", "front"], ["Z"])] * (owner == "weights")
    node.input[0] = "Z" if nodes else "X"
    onnx.save(model_of([*nodes, node], X, values | {"front": torch.randn(2, 2)}, ["Y"]), path)
    model = from_onnx(path) if owner == "from_onnx" else load_onnx(path)
    module = model["cell"] if owner == "from_onnx" else model
    layer = module if owner == "from_onnx" else model.layers["cell"]
    REWRITERS[rewriter](*((model.weights, "front") if nodes else (layer, "weight_hh_l0")))
    for _ in range(2):
        step(module, lambda: module(x))
    assert_written(path, model, x)


def test_a_parameter_that_has_no_place_is_refused(path):
    save_gru(path)
    layer = from_onnx(path)["cell"]
    layer.weight_hh_l0_raw = layer._parameters.pop("weight_hh_l0")
    layer.weight_hh_l0 = layer.weight_hh_l0_raw * 2
    with pytest.raises(ValueError, match="weight_hh_l0 must be a parameter, or be pruned"):
        update_onnx(path, {"cell": layer}, path)
    layer.weight_hh_l0 = layer.weight_hh_l0.detach()
    with pytest.raises(ValueError, match=r"only the node's parameters, got \['weight_hh_l0_raw"):
        update_onnx(path, {"cell": layer}, path)
    layer = from_onnx(path)["cell"]
    layer.initial_h = torch.nn.Parameter(torch.ones(1, 1, SIZE))
    with pytest.raises(ValueError, match="must have no initial_h, since the file does not store"):
        update_onnx(path, {"cell": layer}, path)


@pytest.mark.parametrize("value", [{"value_float": 2.0}, {"value_floats": [1.0, 2.0]}])
def test_a_trained_constant(path, x, value):
    nodes = [make_node("Constant", [], ["gain"], **value), make_node("Mul", ["X", "gain"], ["Y"])]
    onnx.save(model_of(nodes, X, {}, ["Y"]), path)
    model = load_onnx(path)
    model.constants.gain = torch.nn.Parameter(model.constants.gain)
    step(model, lambda: model(x))
    update_onnx(path, model, path)
    assert results(path, x).equal(model(x)) and model.constants.gain.flatten()[-1] != 2


def test_a_changed_table_of_integers(path, x):
    nodes = [make_node("Gather", ["X", "order"], ["Y"])]
    onnx.save(model_of(nodes, X, {"order": torch.tensor([0, 1])}, ["Y"]), path)
    model = load_onnx(path)
    model.constants.order[0] = 3
    assert_written(path, model, x)


def repeated_state(source):
    node, values = cell("LSTM", "h c")
    values |= {"learned": values.pop("h")[:, :1], "ones": torch.tensor([1])}
    nodes = [
        make_node("Shape", ["X"], ["batch"], start=1, end=2),
        make_node("Concat", ["ones", "batch", "ones"], ["extent"], axis=0),
        make_node(source, ["learned", "extent"], ["h"]),
    ]
    return model_of([*nodes, node], X, values, ["Y"])


@pytest.mark.parametrize("source", ["Expand", "Tile"])
def test_a_trained_initial_state(path, x, source):
    onnx.save(repeated_state(source), path)
    layers = from_onnx(path)
    layer = layers["cell"]
    layer.initial_h = torch.nn.Parameter(layer.initial_h)
    layer.initial_c.mul_(2)
    step(layer, lambda: layer(x))
    assert_written(path, layers, x)


def test_a_state_that_the_file_ties_to_another(path):
    node, values = cell("LSTM", "h c")
    node.input[6] = "h"
    onnx.save(single_node_model(node, X, values), path)
    layers = from_onnx(path)
    layers["cell"].initial_h += 1
    with pytest.raises(ValueError, match="initial_c of LSTM node 'cell' together with other"):
        update_onnx(path, layers, path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("initial_h", None, "must have an initial_h, since the file stores one"),
        ("sequence_lens", torch.zeros(BATCH), "sequence_lens must be the file's or None"),
    ],
)
def test_a_stored_input_that_cannot_be_written_is_refused(path, name, value, message):
    save_gru(path, "h")
    layers = from_onnx(path)
    setattr(layers["cell"], name, value)
    with pytest.raises(ValueError, match=message):
        update_onnx(path, layers, path)


@pytest.mark.parametrize("load", [from_onnx, load_onnx])
def test_a_hook_that_could_set_weights_is_refused(path, load):
    save_gru(path)
    trained = load(path)
    layer = getattr(trained, "layers", trained)["cell"]
    layer.register_forward_pre_hook(lambda own, _: own.weight_hh_l0.data.zero_())
    with pytest.raises(ValueError, match="runs the forward hook '<lambda>'"):
        update_onnx(path, trained, path)


def other_attribute(proto):
    proto.graph.node[0].attribute[0].f = 0.5


def other_opset(proto):
    proto.opset_import[0].version = 11


def other_output(proto):
    proto.graph.output[0].name = "Z"


@pytest.mark.parametrize("change", [other_attribute, other_opset, other_output])
def test_a_source_that_computes_something_else(path, change):
    nodes = [make_node("LeakyRelu", ["X"], ["Z"], alpha=0.1), make_node("Softmax", ["Z"], ["Y"])]
    onnx.save(proto := model_of(nodes, X, {}, ["Y"]), path)
    model = load_onnx(path)
    change(proto)
    onnx.save(proto, path)
    with pytest.raises(ValueError, match="its graph had other attributes"):
        update_onnx(path, model, path)


def quantised(path, scales, zeros, more=(), outputs=()):
    """X times a matrix whose first column is zero."""
    codes = (zeros + torch.tensor([[0, 50], [0, 100]])).to(zeros.dtype)
    nodes = [
        make_node("DequantizeLinear", ["codes", "scales", "zeros"], ["weight"]),
        make_node("MatMul", ["X", "weight"], ["Y"]),
    ]
    values = {"codes": codes, "scales": torch.tensor(scales), "zeros": zeros, "other": codes}
    onnx.save(model_of([*nodes, *more], X, values, ["Y", *outputs]), path)
    return load_onnx(path)


@pytest.mark.parametrize("scale", [0.0, 1.0])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_quantised_channels_follow_their_weights(path, x, scale, dtype):
    model = quantised(path, [scale, 0.01], torch.zeros(2, dtype=dtype))
    weight = model.weights["codes"]
    step(model, lambda: model(x), 0.02)
    assert weight[:, 0].all()
    for values in ([[0.02, -0.3], [-0.01, 4]], [[0.03, 0.1], [0.04, 9]]):
        weight.data = torch.tensor(values)
        update_onnx(path, model, path)
        error = (load_onnx(path).weights["codes"] - weight).abs()
        assert (error < weight.abs().amax(0) / 200).all()


@pytest.mark.parametrize(
    "reader",
    [
        make_node("DequantizeLinear", ["other", "scales", "zeros"], ["Z"]),
        make_node("Mul", ["X", "scales"], ["Z"]),
        make_node("Cast", ["codes"], ["Z"], to=1),
    ],
)
@pytest.mark.parametrize(("column", "value"), [(1, 2.0), (0, 0.02)])
def test_a_scale_that_another_node_depends_on_stays(path, reader, column, value):
    model = quantised(path, [1.0, 0.01], torch.zeros(2, dtype=torch.int8), [reader], ["Z"])
    model.weights["codes"].data[0, column] = value
    with pytest.raises(ValueError, match="1 weights of 'codes' do not fit their quantised range"):
        update_onnx(path, model, path)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_bias_follows_the_scale_of_its_weights(path, per_channel):
    """ONNX Runtime fuses these nodes, and then goes by the weights' scale alone."""
    quantization = pytest.importorskip("onnxruntime.quantization")
    x, values = torch.rand(1, 2, 9), {"W": torch.randn(3, 2, 2), "B": torch.randn(3)}
    proto = model_of([make_node("Conv", ["X", "W", "B"], ["Y"])], {"X": x}, values, ["Y"])
    onnx.save(proto, floats := path.with_name("float.onnx"))

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"X": x.numpy()}, {"X": 9 * x.numpy()}, {"X": -9 * x.numpy()}])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(floats, path, Reader(), per_channel=per_channel)
    model = load_onnx(path)
    model.weights["W_quantized"].data *= 2
    for _ in range(2):
        update_onnx(path, model, path)
        tuned = load_onnx(path)
        torch.testing.assert_close(dict(tuned.weights), dict(model.weights), rtol=0, atol=0.03)
        scales = tuned.constants
        product = scales.X_scale * scales.W_scale
        torch.testing.assert_close(scales.B_quantized_scale, product.reshape(-1))


def test_names_that_are_not_utf8(path, x):
    save_gru(path, "B h")
    old = path.read_bytes().replace(b"cell", b"\xe9t\xe9s")
    for length_and_name in (b"\x01X", b"\x01W", b"\x01h"):
        for key in (b"\n", b"B"):
            old = old.replace(key + length_and_name, key + bytes([1, length_and_name[1] | 0x80]))
    expected = load_onnx(path)(x)
    path.write_bytes(old)
    assert list(from_onnx(path)) == [r"\xe9t\xe9s"]
    torch.testing.assert_close(load_onnx(path)(x), expected)
    update_onnx(path, model := trained(path, x), path)
    torch.testing.assert_close(load_onnx(path)(x), model(x))
    assert b"\xe9t\xe9s" in path.read_bytes()
