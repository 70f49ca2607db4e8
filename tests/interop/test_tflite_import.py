"""from_tflite, checked against LiteRT's interpreter on models that the tests build."""

import pytest
import torch
from tflite_helpers import (
    Builder,
    in_real_numbers,
    interpreter_for,
    invoke,
    read_model,
    run_stack,
    schema,
    write_model,
)

from torch_ext.interop import from_tflite, load_tflite, to_tflite
from torch_ext.nn import LSTM, SVDF

STEPS, BATCH, INPUTS, CELLS = 4, 2, 3, 5
Codes = schema.ActivationFunctionType


def as_float(builder, value):
    return builder.constant(value)


def as_float16(builder, value):
    output = builder.tensor(value.shape)
    builder.operator("DEQUANTIZE", [builder.constant(value.half())], [output])
    return output


def as_int8(builder, value):
    return builder.constant((value * 127).round().to(torch.int8), [1 / 127], [0])


def as_uint8(builder, value):
    """Old converters gave this type to int8 codes."""
    codes = (value * 127).round().to(torch.int8)
    return builder.constant(codes.view(torch.uint8), [1 / 127], [0])


def as_int8_by_row(builder, value):
    scale, zero = (torch.rand(len(value)) + 1) / 100, torch.randint(-20, 20, [len(value)])
    codes = ((value / scale[:, None]).round() + zero[:, None]).to(torch.int8)
    output = builder.tensor(value.shape)
    builder.operator(
        "DEQUANTIZE", [builder.constant(codes, scale.tolist(), zero.tolist())], [output]
    )
    return output


def random(*shape):
    return torch.rand(shape) * 2 - 1


def svdf_model(store=as_float, rank=2, activation=Codes.RELU):
    builder = Builder()
    inputs = [
        builder.tensor([BATCH, INPUTS]),
        store(builder, random(6, INPUTS)),
        store(builder, random(6, 4)),
        builder.constant(random(3)),
        builder.tensor([BATCH, 24], isVariable=True),
    ]
    output = builder.tensor([BATCH, 3], name="filtered")
    builder.operator("SVDF", inputs, [output], schema.SVDFOptionsT(rank, activation))
    return builder


def lstm_weights(
    builder, store=as_float, coupled=False, extras=False, diagonal=False, inputs=INPUTS
):
    """The 17 weights of one direction."""

    def gates(count, *shape, store=as_float):
        return [-1 if coupled and i == 0 else store(builder, random(*shape)) for i in range(count)]

    width = 2 if extras else CELLS
    return [
        *gates(4, CELLS, inputs, store=store),
        *(gates(4, CELLS) if diagonal else gates(4, CELLS, width, store=store)),
        *(gates(3, CELLS) if extras else [-1] * 3),
        *gates(4, CELLS),
        *([builder.constant(random(*s)) for s in ([2, CELLS], [2])] if extras else [-1] * 2),
    ]


def lstm_model(*directions, time_major=True, activation=Codes.TANH, merge=True, aux=False):
    """Each direction is given by its arguments for `lstm_weights`."""
    builder = Builder()
    leading = [STEPS, BATCH] if time_major else [BATCH, STEPS]
    width = 2 if directions[0].get("extras") else CELLS
    inputs = [builder.tensor([*leading, INPUTS])]
    for direction in directions:
        inputs += lstm_weights(builder, **direction)
    inputs += [
        builder.tensor([BATCH, n], isVariable=True) for n in [width, CELLS] * len(directions)
    ]
    options = {"fusedActivationFunction": activation, "timeMajor": time_major}
    options |= {"cellClip": 0.8, "projClip": 0.6}
    if len(directions) == 1:
        diagonal = directions[0].get("diagonal", False)
        kind, widths = "UNIDIRECTIONAL_SEQUENCE_LSTM", [width]
        options = schema.UnidirectionalSequenceLSTMOptionsT(
            diagonalRecurrentTensors=diagonal, **options
        )
    else:
        inputs += [builder.tensor([*leading, INPUTS]) if aux else -1, *[-1] * 8]
        kind, widths = "BIDIRECTIONAL_SEQUENCE_LSTM", [2 * width] if merge else [width] * 2
        options = schema.BidirectionalSequenceLSTMOptionsT(mergeOutputs=merge, **options)
    builder.operator(kind, inputs, [builder.tensor([*leading, n]) for n in widths], options)
    return builder


# With int8 weights, LiteRT rounds the data to 8 bits too, and a float layer does not.
STORES = [
    (as_float, 1e-5),
    (as_float16, 1e-5),
    (as_int8_by_row, 1e-5),
    (as_int8, 0.03),
    (as_uint8, 0.03),
]


@pytest.mark.parametrize(("store", "tolerance"), STORES)
def test_svdf(tmp_path, store, tolerance):
    path = svdf_model(store).save(tmp_path)
    interpreter, x = interpreter_for(path), random(9, BATCH, INPUTS)
    expected = torch.stack([invoke(interpreter, frame) for frame in x])
    output, _ = from_tflite(path)["filtered"](x)
    torch.testing.assert_close(output, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("zero_point", "activation"), [(-128, "relu"), (0, "identity")])
def test_an_integer_svdf_has_a_relu_only_by_saturation(tmp_path, zero_point, activation):
    def quantisation(scale, zero=0):
        return {"quantization": schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero])}

    builder = Builder()
    inputs = [
        builder.tensor([1, INPUTS], "INT8", **quantisation(0.01)),
        as_int8(builder, random(6, INPUTS)),
        builder.constant((random(6, 4) * 500).to(torch.int16), [0.001], [0]),
        builder.constant((random(3) * 5e5).to(torch.int32), [1e-6], [0]),
        builder.tensor([1, 24], "INT16", isVariable=True, **quantisation(0.001)),
    ]
    output = builder.tensor([1, 3], "INT8", **quantisation(0.03, zero_point))
    builder.operator("SVDF", inputs, [output], schema.SVDFOptionsT(2, Codes.RELU))
    path = builder.save(tmp_path)

    interpreter, codes = interpreter_for(path), (random(9, 1, INPUTS) * 100).to(torch.int8)
    expected = torch.stack([invoke(interpreter, frame) for frame in codes]).float() - zero_point
    layer = from_tflite(path)["SVDF_0"]
    assert layer.activation == activation
    torch.testing.assert_close(layer(codes * 0.01)[0], expected * 0.03, rtol=0, atol=0.03)


def assert_lstm_matches(path, tolerance=1e-5):
    (layer,) = from_tflite(path).values()
    x = random(*((BATCH, STEPS) if layer.batch_first else (STEPS, BATCH)), INPUTS)
    expected = invoke(interpreter_for(path), x)
    torch.testing.assert_close(run_stack([layer], x), expected, rtol=0, atol=tolerance)
    whole = load_tflite(path)(x)
    whole = torch.cat(whole, -1) if isinstance(whole, tuple) else whole
    torch.testing.assert_close(whole, expected, rtol=0, atol=tolerance)
    assert all(parameter.requires_grad for parameter in layer.parameters())


@pytest.mark.parametrize(("store", "tolerance"), STORES)
def test_lstm_weight_types(tmp_path, store, tolerance):
    assert_lstm_matches(lstm_model({"store": store}).save(tmp_path), tolerance)


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("coupled", [False, True])
@pytest.mark.parametrize(
    ("count", "options"),
    [
        (1, {"activation": Codes.RELU6}),
        (1, {"time_major": False}),
        (2, {}),
        (2, {"time_major": False, "merge": False, "activation": Codes.RELU_N1_TO_1}),
    ],
)
def test_lstm_options(tmp_path, count, options, coupled, extras):
    directions = [{"coupled": coupled, "extras": extras}] * count
    assert_lstm_matches(lstm_model(*directions, **options).save(tmp_path))


def test_diagonal_recurrent_weights(tmp_path):
    assert_lstm_matches(lstm_model({"diagonal": True}).save(tmp_path))


def test_diagonal_recurrent_weights_of_a_hybrid_lstm(tmp_path):
    path, x = (
        lstm_model({"diagonal": True, "store": as_int8}).save(tmp_path),
        random(STEPS, BATCH, INPUTS),
    )
    expected = invoke(interpreter_for(path), x)
    torch.testing.assert_close(load_tflite(path)(x), expected, rtol=0, atol=1e-5)


def test_an_lstm_with_16_bit_activations_as_micro_has_it(tmp_path, micro):
    path, x = tmp_path / "model", random(1, 20, 1, INPUTS)
    to_tflite(LSTM(INPUTS, 8), path, steps=20, quantize="int8", calibration=x, target="micro")
    model = read_model(path)
    graph = model.subgraphs[0]
    (op,) = graph.operators
    for tensor in (graph.tensors[index] for index in (op.inputs[0], op.inputs[18], op.outputs[0])):
        tensor.type, grid = schema.TensorType.INT16, tensor.quantization
        grid.scale, grid.zeroPoint = grid.scale / 128, [0]
    for tensor in (graph.tensors[index] for index in op.inputs[12:16]):
        buffer, tensor.type = model.buffers[tensor.buffer], schema.TensorType.INT64
        buffer.data = (buffer.data.view("i4").astype("i8") * 128).view("u1")
        tensor.quantization.scale = tensor.quantization.scale / 128
    op.intermediates = None
    expected = in_real_numbers(micro, write_model(model, path), x)
    # Micro takes the gates' functions from other tables than LiteRT, which has no such kernel.
    torch.testing.assert_close(load_tflite(path).unroll(x), expected, rtol=0, atol=5e-4)


def test_int64_biases(tmp_path):
    builder = lstm_model({})
    expected = from_tflite(builder.save(tmp_path))["UNIDIRECTIONAL_SEQUENCE_LSTM_0"]
    inputs = builder.graph.operators[0].inputs
    for position, bias in enumerate(expected.bias_ih_l0.detach().chunk(4), 12):
        inputs[position] = builder.constant((bias.double() * 2**40).long(), [2**-40], [0])
    (layer,) = from_tflite(builder.save(tmp_path)).values()
    torch.testing.assert_close(layer.state_dict(), expected.state_dict())


def chain(links, axis=0):
    """Each "f" is a flip, "s" one by a slice, "c" a cast and "L" an LSTM. "!" marks an output."""
    builder, outputs = Builder(), []
    x = first = builder.tensor([STEPS, BATCH, INPUTS])
    for index, link in enumerate(links):
        if link == "!":
            outputs.append(x)
            continue
        y = builder.tensor([STEPS, BATCH, CELLS if "L" in links[: index + 1] else INPUTS])
        if link == "f":
            builder.operator("REVERSE_V2", [x, builder.constant(torch.tensor([axis]).int())], [y])
        elif link == "s":
            bounds = [builder.constant(torch.tensor([n, 1, 1]).int()) for n in (0, 0, -1)]
            builder.operator("STRIDED_SLICE", [x, *bounds], [y], schema.StridedSliceOptionsT(7, 7))
        elif link == "c":
            builder.operator("CAST", [x], [y])
        else:
            weights = lstm_weights(builder, inputs=builder.graph.tensors[x].shape[-1])
            states = [builder.tensor([BATCH, CELLS], isVariable=True) for _ in "hc"]
            options = schema.UnidirectionalSequenceLSTMOptionsT(Codes.TANH, timeMajor=True)
            builder.operator("UNIDIRECTIONAL_SEQUENCE_LSTM", [x, *weights, *states], [y], options)
        x = y
    builder.graph.inputs, builder.graph.outputs = [first], [*outputs, x]
    return builder


# "R" is a reversed module, and None a file with a flip that no module stands for.
@pytest.mark.parametrize(
    ("links", "axis", "modules"),
    [
        ("fLf", -3, "R"),
        ("fLfL", 0, "RL"),
        ("fLffLf", 0, "RR"),
        ("fLfLfL", 0, None),
        ("fLfLfLf", 0, "RLR"),
        ("LfLfLf", 0, None),
        ("fL", 0, None),
        ("fLf", 1, None),
        ("fL!f", 0, None),
        ("ffLf", 0, None),
        ("fcLcf", 0, None),
        ("sL", 0, None),
    ],
)
def test_each_flip_belongs_to_at_most_one_module(tmp_path, links, axis, modules):
    path, x = chain(links, axis).save(tmp_path), random(STEPS, BATCH, INPUTS)
    expected = invoke(interpreter_for(path), x)[..., -CELLS:]
    whole = load_tflite(path)(x)
    torch.testing.assert_close(whole[-1] if "!" in links else whole, expected)
    if modules is None:
        with pytest.raises(ValueError, match="the file flips the .*put of .* load_tflite runs"):
            from_tflite(path)
    else:
        layers = from_tflite(path).values()
        assert [layer.reverse for layer in layers] == [m == "R" for m in modules]
        torch.testing.assert_close(run_stack(layers, x), expected)


@pytest.mark.parametrize("loader", [from_tflite, load_tflite])
def test_an_lstm_without_activation_is_refused(tmp_path, loader):
    with pytest.raises(ValueError, match="it must have an activation, got none"):
        loader(lstm_model({}, activation=Codes.NONE).save(tmp_path))


@pytest.mark.parametrize("activation", ["identity", "relu", "relu1", "relu6"])
def test_an_integer_svdf_comes_back_with_its_clamp(tmp_path, activation):
    layer, x = SVDF(INPUTS, 4, 3, activation=activation), 9 * random(40, 1, INPUTS)
    to_tflite(layer, tmp_path / "model", quantize="int8", calibration=[x], tolerance=1)
    assert from_tflite(tmp_path / "model")["0"].activation == activation


def test_an_integer_lstm_comes_back_with_the_limit_of_its_cell_state(tmp_path):
    to_tflite(
        LSTM(INPUTS, 4), path := tmp_path / "model", quantize="int8", calibration=[random(9, 3)]
    )
    (cell,) = (each for each in read_model(path).subgraphs[0].tensors if each.name == b"0/c_l0")
    assert from_tflite(path)["0"].cell_clip == cell.quantization.scale.item() * 2**15


def test_layers_of_one_name_are_numbered(tmp_path):
    builder = chain("L" * 7)
    for tensor in builder.graph.tensors:
        tensor.name = "a"
    assert list(from_tflite(builder.save(tmp_path))) == ["a", *(f"a_{n}" for n in range(2, 8))]


def test_weights_after_the_flatbuffer(tmp_path):
    builder = svdf_model()
    expected = from_tflite(builder.save(tmp_path))["filtered"].state_dict()
    start, tail = 4096, b""
    for buffer in builder.model.buffers[1:]:
        buffer.offset, buffer.size = start + len(tail), len(buffer.data)
        buffer.data, tail = None, tail + buffer.data.tobytes()
    path = builder.save(tmp_path)
    path.write_bytes(path.read_bytes().ljust(start, b"\0") + tail)
    torch.testing.assert_close(from_tflite(path)["filtered"].state_dict(), expected)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        from_tflite(path)


def lone_operator(kind):
    builder = Builder()
    builder.operator(kind, [builder.tensor([1])], [builder.tensor([1])])
    return builder


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda: lstm_model({}, {}, aux=True), "it has an aux input"),
        (lambda: lstm_model({}, {"coupled": True}), "directions must be alike"),
        (lambda: svdf_model(activation=Codes.SIGN_BIT), "operator 'filtered': .* got SIGN_BIT"),
        (lambda: svdf_model(rank=4), "rank must divide the 6 filters, got 4"),
        (lambda: svdf_model(rank=0), "rank must divide the 6 filters, got 0"),
        (lambda: svdf_model(lambda b, w: b.tensor(w.shape)), "input 1 must be a constant"),
        (lambda: svdf_model(lambda b, w: b.constant(w.cfloat())), "1 must be .* got COMPLEX64"),
        (lambda: svdf_model(lambda b, w: b.constant(w.char())), "needs a quantisation scale"),
        (lambda: lone_operator("RNN"), "RNN operator 'RNN_0': only SVDF"),
        (lambda: lone_operator("RELU"), "model.tflite: the model has no recurrent layer"),
        (lambda: lone_operator("RELU"), "but load_tflite runs the whole model$"),
        (lambda: lone_operator("RFFT2D"), "are not recognised$"),
    ],
)
def test_what_cannot_be_expressed(tmp_path, make_model, message):
    with pytest.raises(ValueError, match=message):
        from_tflite(make_model().save(tmp_path))


def test_bad_files(tmp_path):
    path = svdf_model().save(tmp_path)
    data = path.read_bytes()
    for size in range(8, len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match="truncated"):
            from_tflite(path)
    for other in (b"", b"\x08\x08\x12\x07pytorch", b"PK\x03\x04"):
        path.write_bytes(other)
        with pytest.raises(ValueError, match="not a TFLite model"):
            from_tflite(path)
