"""load_tflite, checked against LiteRT's interpreter on models that the tests build."""

import copy
import io
import pkgutil
import weakref

import pytest
import torch
from tflite_helpers import (
    Builder,
    grid_of,
    in_real_numbers,
    interpreter_for,
    invoke,
    litert,
    quantised,
    schema,
)

from torch_ext.interop import from_tflite, load_tflite, to_tflite
from torch_ext.interop.litert.kernels import KERNELS
from torch_ext.nn import LSTM, SVDF


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_quantisation_saturates_and_codes_are_taken_too(tmp_path):
    builder = Builder()
    grids = [schema.QuantizationParametersT(scale=[s], zeroPoint=[-100]) for s in (0.04, 0.01)]
    x, narrow = (builder.tensor([9], "INT8", quantization=grid) for grid in grids)
    builder.operator("QUANTIZE", [x], [narrow])
    builder.operator("DEQUANTIZE", [narrow], [builder.tensor([9])])
    builder.graph.inputs = [x]
    path, real = builder.save(tmp_path), torch.linspace(-0.8, 5.6, 9)
    expected = invoke(interpreter_for(path), quantised(path, real))
    for input in (real, quantised(path, real)):
        torch.testing.assert_close(load_tflite(path)(input), expected)


def grid(scale, zero=0):
    return {"quantization": schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero])}


def test_real_inputs_are_rounded_and_gradients_pass(tmp_path):
    builder = Builder()
    builder.operator(
        "DEQUANTIZE", [builder.tensor([3], "INT8", **grid(0.5))], [builder.tensor([3])]
    )
    x = torch.tensor([0.3, -0.7, 100], requires_grad=True)
    y = load_tflite(builder.save(tmp_path))(x)
    assert y.tolist() == [0.5, -0.5, 63.5]
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize(("kind", "at_zero"), [("LOG", -16), ("RSQRT", 15.875), ("SQRT", 0)])
def test_zero_gives_a_finite_value_and_gradient(tmp_path, kind, at_zero):
    builder = Builder()
    x, y = (builder.tensor([2], "INT8", **grid(0.125)) for _ in range(2))
    builder.operator(kind, [x], [y])
    x = torch.tensor([0.0, 1], requires_grad=True)
    y = load_tflite(builder.save(tmp_path))(x)
    assert y[0] == at_zero
    assert torch.autograd.grad(y.sum(), x)[0].abs().tolist() == [0, 1 if kind == "LOG" else 0.5]


def test_weights_of_scale_zero_are_zero(tmp_path):
    builder = Builder()
    codes = builder.constant(torch.ones(2, dtype=torch.int8), [0.0], [0])
    apply(builder, "ADD", [builder.tensor([2]), apply(builder, "DEQUANTIZE", [codes], [2])], [2])
    x = torch.randn(2)
    assert load_tflite(builder.save(tmp_path))(x).equal(x)


def test_a_bias_has_the_scale_of_its_sum_whatever_it_declares(tmp_path):
    builder = Builder()
    weight = builder.constant(torch.ones(1, 1, dtype=torch.int8), [0.5], [0])
    x, y = (builder.tensor([1, 1], "INT8", **grid(0.25)) for _ in range(2))
    builder.operator("FULLY_CONNECTED", [x, weight, builder.constant(ints(16))], [y])
    assert load_tflite(builder.save(tmp_path))(torch.ones(1, 1)).item() == 2.5


@pytest.mark.parametrize(
    ("kind", "type", "options", "message"),
    [
        ("TANH", "INT8", None, "is INT8, so it needs a quantisation scale"),
        ("ADD", "FLOAT32", schema.AddOptionsT(4), "LiteRT leaves out a tanh"),
        ("MAX_POOL_2D", "FLOAT32", None, "strideH must be at least 1, got 0"),
        ("MIRROR_PAD", "FLOAT32", schema.MirrorPadOptionsT(2), "mode must be 0 or 1, got 2"),
        ("GATHER", "FLOAT32", schema.GatherOptionsT(1, 1), "batchDims must be 0, got 1"),
        ("IF", "FLOAT32", schema.IfOptionsT(-1, -1), "index must be below 1, got -1"),
    ],
)
def test_what_litert_cannot_compute_is_refused(tmp_path, kind, type, options, message):
    builder = Builder()
    apply(builder, kind, [builder.tensor([1], type)] * 2, [1], type, options)
    with pytest.raises(ValueError, match=f"{kind} operator .*{message}"):
        load_tflite(builder.save(tmp_path))


@pytest.mark.parametrize("kind", ["GATHER", "EMBEDDING_LOOKUP"])
def test_a_negative_index_is_an_error(tmp_path, kind):
    builder = Builder()
    indices, table = builder.tensor([1], "INT32"), builder.constant(torch.ones(3, 2))
    apply(builder, kind, [table, indices] if kind == "GATHER" else [indices, table], [1, 2])
    builder.graph.inputs = [indices]
    with pytest.raises(RuntimeError, match=f"{kind} operator .* (out of|must be)"):
        load_tflite(builder.save(tmp_path))(ints(-1))


def test_a_value_is_dropped_after_its_last_use(tmp_path, monkeypatch):
    builder, results, most = Builder(), weakref.WeakValueDictionary(), 0
    x = first = builder.tensor([4])
    for _ in range(20):
        x = apply(builder, "NEG", [x], [4])
    builder.graph.inputs = [first]

    def negate(options, x):
        nonlocal most
        y, most = -x, max(most, len(results))
        results[id(y)] = y
        return y

    monkeypatch.setitem(KERNELS, "NEG", negate)
    assert load_tflite(builder.save(tmp_path))(torch.ones(4)).sum() == 4 and most == 1


def subgraph(builder):
    builder.graph = schema.SubGraphT(tensors=[], operators=[])
    builder.model.subgraphs.append(builder.graph)


def apply(builder, kind, inputs, shape, type="FLOAT32", options=None):
    builder.operator(kind, inputs, [output := builder.tensor(shape, type)], options)
    return output


def looped_cell():
    builder = Builder()

    def carried():
        return [builder.tensor([1, 3]), builder.tensor([1], "INT32")]

    x, start = builder.tensor([1, 3]), builder.constant(ints(0))
    builder.operator("WHILE", [x, start], results := carried(), schema.WhileOptionsT(1, 2))
    builder.graph.outputs = results[:1]
    subgraph(builder)
    inputs = carried()
    apply(builder, "LESS", [inputs[1], builder.constant(ints(4))], [1], "BOOL")
    builder.graph.inputs = inputs
    subgraph(builder)
    h, count = inputs = carried()
    options = schema.FullyConnectedOptionsT()
    h = apply(
        builder,
        "FULLY_CONNECTED",
        [h, builder.constant(torch.randn(3, 3)), -1],
        [1, 3],
        options=options,
    )
    h = apply(builder, "TANH", [h], [1, 3])
    count = apply(
        builder, "ADD", [count, builder.constant(ints(1))], [1], "INT32", schema.AddOptionsT()
    )
    builder.graph.inputs, builder.graph.outputs = inputs, [h, count]
    return builder


def branches():
    builder = Builder()
    x = builder.tensor([1])
    test = apply(builder, "LESS", [x, builder.constant(torch.zeros(1))], [1], "BOOL")
    apply(builder, "IF", [test, x], [1], options=schema.IfOptionsT(1, 2))
    builder.graph.inputs = [x]
    for kind in ("EXP", "TANH"):
        subgraph(builder)
        apply(builder, kind, [builder.tensor([1])], [1])
    return builder


def running_sum():
    """A resource variable, as streaming convolutions keep their past frames in."""
    builder = Builder()

    def handle():
        options = schema.VarHandleOptionsT("", "total")
        return apply(builder, "VAR_HANDLE", [], [], "RESOURCE", options)

    builder.operator("CALL_ONCE", [], [], schema.CallOnceOptionsT(1))
    x, variable = builder.tensor([2]), handle()
    old = apply(builder, "READ_VARIABLE", [variable], [2])
    new = apply(builder, "ADD", [old, x], [2], options=schema.AddOptionsT())
    builder.operator("ASSIGN_VARIABLE", [variable, new], [])
    builder.graph.inputs, builder.graph.outputs = [x], [new]
    subgraph(builder)
    builder.operator("ASSIGN_VARIABLE", [handle(), builder.constant(torch.ones(2))], [])
    builder.graph.inputs = []
    return builder


def two_setups():
    builder = running_sum()
    builder.graph = main = builder.model.subgraphs[0]
    ends = main.inputs, main.outputs
    builder.operator("CALL_ONCE", [], [], schema.CallOnceOptionsT(2))
    main.inputs, main.outputs = ends
    subgraph(builder)
    builder.graph.inputs = builder.graph.outputs = []
    return builder


@pytest.mark.parametrize(
    ("make", "weights"), [(looped_cell, 1), (branches, 1), (running_sum, 0), (two_setups, 0)]
)
def test_control_flow_and_variables(tmp_path, make, weights):
    path = make().save(tmp_path)
    model = load_tflite(path)
    calls = torch.randn(8, *model.inputs[0].shape)
    torch.testing.assert_close(torch.stack([model(x) for x in calls]), litert(path, calls))
    assert len(list(model.parameters())) == weights


@pytest.fixture
def spotter(tmp_path):
    layers = [torch.nn.Linear(3, 4), SVDF(4, 5, 3), LSTM(5, 4), torch.nn.Linear(4, 2)]
    to_tflite(layers, tmp_path / "spotter.tflite")
    return tmp_path / "spotter.tflite"


def test_a_file_of_frames_keeps_its_states(spotter):
    model, frames = load_tflite(spotter), torch.randn(6, 1, 3)
    expected = litert(spotter, frames)
    for _ in range(2):
        torch.testing.assert_close(torch.stack([model(frame) for frame in frames]), expected)
        torch.testing.assert_close(model.unroll(frames), expected)
        model.reset_state()


def test_a_file_of_sequences_keeps_them_if_asked(tmp_path):
    to_tflite(LSTM(3, 4, bidirectional=True), path := tmp_path / "model.tflite", steps=5)
    model, calls = load_tflite(path), torch.randn(5, 1, 3).expand(2, -1, -1, -1).contiguous()
    assert model(calls[0]).equal(model(calls[1]))
    model.stateful = True
    torch.testing.assert_close(torch.stack([model(x) for x in calls]), litert(path, calls))


def test_training_on_a_batch_of_streams(spotter):
    model, streams = load_tflite(spotter), torch.randn(4, 6, 1, 3)
    outputs = torch.vmap(model.unroll)(streams)
    torch.testing.assert_close(outputs, torch.stack([litert(spotter, each) for each in streams]))
    outputs.square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    assert [type(layer) for layer in model.layers.values()] == [SVDF, LSTM]
    for frame in streams[0]:  # Each call's graph is its own.
        model(frame).sum().backward()


def test_copies_and_other_dtypes(spotter):
    model, frames = load_tflite(spotter), torch.randn(6, 1, 3)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert other.unroll(frames).equal(model.unroll(frames))
    expected = model.unroll(frames)
    torch.testing.assert_close(model.double().unroll(frames.double()).float(), expected)


@pytest.fixture
def int8_spotter(tmp_path):
    layers = [torch.nn.Linear(3, 4), SVDF(4, 5, 3), LSTM(5, 4), torch.nn.Linear(4, 2)]
    to_tflite(layers, tmp_path / "int8.tflite", quantize="int8", calibration=[torch.randn(99, 3)])
    return tmp_path / "int8.tflite"


def test_an_integer_file_gives_the_codes_of_litert(int8_spotter):
    model, frames = load_tflite(int8_spotter), torch.randn(30, 1, 3)
    expected = in_real_numbers(litert, int8_spotter, frames)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for each in (model, torch.load(file, weights_only=False), copy.deepcopy(model).double()):
        actual = each.unroll(frames.to(next(each.parameters()).dtype)).float()
        step = grid_of(int8_spotter, "outputs")[0]
        torch.testing.assert_close(actual, expected, rtol=0, atol=1.01 * step)


def test_fine_tuning_an_integer_file_is_quantisation_aware(int8_spotter):
    model, streams = load_tflite(int8_spotter), torch.randn(8, 4, 1, 3)
    before = torch.vmap(model.unroll)(streams).detach()
    torch.testing.assert_close(before[3], model.unroll(streams[3]))
    with torch.no_grad():  # Less than half a step changes no code.
        for weight in model.parameters():
            weight *= 1 + 1e-6 * (weight.dim() == 2)
    assert torch.vmap(model.unroll)(streams).equal(before)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(15):
        optimizer.zero_grad()
        outputs = torch.vmap(model.unroll)(streams)
        losses.append((outputs - before.mean((0, 1))).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert all(weight.grad.any() for weight in model.parameters()) and losses[-1] < losses[0] / 2
    codes = outputs / grid_of(int8_spotter, "outputs")[0]
    torch.testing.assert_close(codes, codes.round())


@pytest.mark.parametrize("loader", [from_tflite, load_tflite])
@pytest.mark.parametrize("failing", ["numpy.frombuffer", "torch.from_numpy"])
def test_too_little_memory_is_not_taken_for_damage(spotter, monkeypatch, loader, failing):
    empty = pkgutil.resolve_name(f"{failing.split('.')[0]}.empty")
    monkeypatch.setattr(failing, lambda *_, **__: empty(2**55))
    with pytest.raises(MemoryError, match="spotter.tflite: there is not enough memory"):
        loader(spotter)


def test_any_name_will_do(tmp_path):
    builder = Builder()
    terms = [builder.constant(torch.full([1], 2.0**power)) for power in range(7)]
    for term, name in zip(terms, ["a.b", "a/b", "a_b", "keys", "", "é", "0'\n"], strict=True):
        builder.graph.tensors[term].name = name
    apply(builder, "ADD_N", [builder.tensor([1]), *terms], [1])
    model = load_tflite(builder.save(tmp_path))
    assert model(torch.zeros(1)).item() == 127 and len(model.state_dict()) == 7


def test_wrong_calls(spotter):
    model = load_tflite(spotter)
    with pytest.raises(TypeError, match=r"takes the inputs \['input'\], got 2"):
        model(torch.ones(1, 3), torch.ones(1, 3))
    with pytest.raises(RuntimeError, match=r"'input' must have 2 dims, as in \[1, 3\]"):
        model(torch.ones(6, 1, 3))
    with pytest.raises(RuntimeError, match="RESHAPE operator '2/sequence': "):
        model(torch.ones(2, 3))
    with pytest.raises(ValueError, match="same number of calls, above 0"):
        model.unroll(torch.ones(0, 1, 3))


def test_all_unsupported_operators_are_named(tmp_path):
    builder = Builder()
    x = builder.tensor([1])
    for kind in ("RFFT2D", "TANH", "CUSTOM", "RFFT2D"):
        x = apply(builder, kind, [x], [1])
    builder.model.operatorCodes[2].customCode = "Mfcc"
    with pytest.raises(ValueError, match="unsupported operators: CUSTOM 'Mfcc', RFFT2D$"):
        load_tflite(builder.save(tmp_path))
