"""load_tflite, checked against LiteRT's interpreter on models that the tests build."""

import copy
import io

import pytest
import torch
from tflite_helpers import Builder, interpreter_for, invoke, litert, quantised, schema

from torch_ext.interop import load_tflite, to_tflite
from torch_ext.interop.litert.kernels import KERNELS
from torch_ext.nn import LSTM, SVDF

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
RELU = schema.ActivationFunctionType.RELU
IMAGE = (2, 7, 6, 4)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def case(kind, *inputs, options=None, outputs=1, type="FLOAT32"):
    """A tuple stands for a random tensor of that shape. The first tensor is the model's input."""
    return pytest.param(kind, inputs, options, outputs, type, id=kind)


def sliced(begin, end, strides, **masks):
    bounds = (ints(*begin), ints(*end), ints(*strides))
    return case("STRIDED_SLICE", IMAGE, *bounds, options=schema.StridedSliceOptionsT(**masks))


POSITIVE, FLAGS = torch.arange(1.0, 7).view(2, 3), torch.tensor([True, False, True])
CASES = [
    *(
        case(kind, IMAGE)
        for kind in (
            *("ABS", "COS", "ELU", "EXP", "FLOOR", "HARD_SWISH", "LOG_SOFTMAX", "LOGISTIC", "NEG"),
            *(
                "RELU",
                "RELU6",
                "RELU_0_TO_1",
                "RELU_N1_TO_1",
                "SIN",
                "SQUARE",
                "TANH",
                "ZEROS_LIKE",
            ),
        )
    ),
    *(case(kind, POSITIVE) for kind in ("LOG", "RSQRT", "SQRT")),
    *(
        case(kind, IMAGE, (6, 1))
        for kind in ("MAXIMUM", "MINIMUM", "PRELU", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD")
    ),
    *(
        case(kind.upper(), IMAGE, (4,), options=getattr(schema, f"{kind}OptionsT")(RELU))
        for kind in ("Add", "Sub", "Mul", "Div")
    ),
    case("DIV", ints(7, -7), ints(2, 2), options=schema.DivOptionsT(), type="INT32"),
    *(
        case(kind, POSITIVE, torch.tensor(3.0), type="BOOL")
        for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    ),
    *(case(kind, FLAGS, FLAGS.roll(1), type="BOOL") for kind in ("LOGICAL_AND", "LOGICAL_OR")),
    case("LOGICAL_NOT", FLAGS, type="BOOL"),
    case("SELECT", FLAGS, (3, 3), (3, 3)),
    case("SELECT_V2", FLAGS, (3, 3), (3, 1)),
    case("POW", POSITIVE, torch.tensor([1.5])),
    case("ADD_N", (2, 3), (2, 3), (2, 3)),
    case("L2_NORMALIZATION", IMAGE, options=schema.L2NormOptionsT()),
    case("SOFTMAX", IMAGE, options=schema.SoftmaxOptionsT(0.5)),
    case("LEAKY_RELU", IMAGE, options=schema.LeakyReluOptionsT(0.3)),
    *(case("GELU", IMAGE, options=schema.GeluOptionsT(flag)) for flag in (False, True)),
    *(
        case(kind, IMAGE, ints(1, -1), options=schema.ReducerOptionsT(kind == "MEAN"))
        for kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
    ),
    case("ARG_MAX", IMAGE, ints(2), options=schema.ArgMaxOptionsT(2), type="INT32"),
    case("FULLY_CONNECTED", IMAGE, (5, 24), (5,), options=schema.FullyConnectedOptionsT(RELU)),
    case("FULLY_CONNECTED", IMAGE, (5, 4), None, options=schema.FullyConnectedOptionsT(0, 0, True)),
    case("BATCH_MATMUL", (2, 3, 4), (5, 3), options=schema.BatchMatMulOptionsT(True, True)),
    *(
        each
        for pad in (SAME, VALID)
        for each in (
            case("CONV_2D", IMAGE, (3, 4, 3, 4), (3,), options=schema.Conv2DOptionsT(pad, 2, 3, 1)),
            case(
                *("CONV_2D", IMAGE, (6, 2, 2, 2), (6,)),
                options=schema.Conv2DOptionsT(pad, 1, 1, 0, 2, 3),
            ),
            case(
                *("DEPTHWISE_CONV_2D", IMAGE, (1, 3, 2, 8), (8,)),
                options=schema.DepthwiseConv2DOptionsT(pad, 1, 2, 2),
            ),
            case("MAX_POOL_2D", IMAGE, options=schema.Pool2DOptionsT(pad, 2, 1, 3, 2)),
            case("AVERAGE_POOL_2D", IMAGE, options=schema.Pool2DOptionsT(pad, 2, 2, 3, 4)),
            case(
                "TRANSPOSE_CONV",
                *(ints(2, 14, 18, 3) if pad == SAME else ints(2, 17, 17, 3), (3, 5, 2, 4), IMAGE),
                (3,),
                options=schema.TransposeConvOptionsT(pad, 3, 2),
            ),
        )
    ),
    case("RESHAPE", IMAGE, ints(-1, 8)),
    case("RESHAPE", IMAGE, options=schema.ReshapeOptionsT([2, -1])),
    case("SQUEEZE", (1, 3, 1), options=schema.SqueezeOptionsT([-1])),
    case("SQUEEZE", (1, 3, 1), options=schema.SqueezeOptionsT()),
    case("EXPAND_DIMS", (2, 3), ints(-2)),
    case("TRANSPOSE", IMAGE, ints(2, 0, 3, 1)),
    case("REVERSE_V2", IMAGE, ints(1)),
    case("CONCATENATION", (2, 3), (2, 1), options=schema.ConcatenationOptionsT(-1)),
    case("PACK", (2, 3), (2, 3), options=schema.PackOptionsT(2, 1)),
    case("UNPACK", IMAGE, options=schema.UnpackOptionsT(4, -1), outputs=4),
    case("SPLIT", ints(2), IMAGE, options=schema.SplitOptionsT(3), outputs=3),
    case("SPLIT_V", IMAGE, ints(2, -1), ints(1), options=schema.SplitVOptionsT(2), outputs=2),
    case("SLICE", IMAGE, ints(0, 2, 1, 0), ints(1, -1, 3, 4)),
    sliced([0, -1, 0, 0], [0, 0, 0, 0], [1, 1, 1, 1], endMask=13, shrinkAxisMask=2),
    sliced([0, 5, 1, 0], [9, 0, -1, 0], [1, -2, 2, -1], beginMask=8, endMask=8),
    sliced([0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsisMask=1, newAxisMask=2),
    sliced([0, 1, 2, 1], [1, 3, 2, 2], [1, 1, 1, 1], offset=True),
    case("GATHER", IMAGE, ints(5, 0, 0, 2).view(2, 2), options=schema.GatherOptionsT(2)),
    case("EMBEDDING_LOOKUP", ints(3, 0), (5, 4)),
    case("PAD", (2, 3), ints(1, 0, 2, 3).view(2, 2)),
    case("PADV2", (2, 3), ints(1, 0, 2, 3).view(2, 2), (1,)),
    *(
        case("MIRROR_PAD", (2, 3), ints(1, 0, 2, 1).view(2, 2), options=schema.MirrorPadOptionsT(m))
        for m in (0, 1)
    ),
    case("TILE", (2, 3), ints(2, 3)),
    case("BROADCAST_TO", (2, 1), ints(3, 2, 4)),
    case("FILL", ints(2, 3), ()),
    case("SHAPE", IMAGE, options=schema.ShapeOptionsT(2), type="INT32"),
    case("CAST", IMAGE, type="INT32"),
    case("DYNAMIC_UPDATE_SLICE", (4, 5), (2, 2), ints(1, 4)),
    case("SPACE_TO_BATCH_ND", IMAGE, ints(2, 3), ints(1, 0, 2, 1).view(2, 2)),
    case("SPACE_TO_BATCH_ND", (2, 7, 3), ints(2), ints(0, 1).view(1, 2)),
    case("BATCH_TO_SPACE_ND", (12, 3, 2, 2), ints(2, 3), ints(1, 0, 2, 1).view(2, 2)),
]


def test_every_kernel_has_a_case():
    assert set(KERNELS) - {each.values[0] for each in CASES} == {"QUANTIZE", "DEQUANTIZE"}


@pytest.mark.parametrize(("kind", "inputs", "options", "outputs", "type"), CASES)
def test_operator(tmp_path, kind, inputs, options, outputs, type):
    builder = Builder()
    values = [3 * torch.randn(each) if isinstance(each, tuple) else each for each in inputs]
    live = {"SPLIT": 1, "TRANSPOSE_CONV": 2, "FILL": 1}.get(kind, 0)
    x = values[live]
    slots = [-1 if each is None else builder.constant(each) for each in values]
    slots[live] = builder.tensor(x.shape, str(x.dtype).removeprefix("torch.").upper())
    builder.operator(kind, slots, [builder.tensor([], type) for _ in range(outputs)], options)
    builder.graph.inputs = [slots[live]]
    path = builder.save(tmp_path)

    resolver = pytest.importorskip("ai_edge_litert.interpreter").OpResolverType
    plain = resolver.BUILTIN_WITHOUT_DEFAULT_DELEGATES  # The outputs' shapes are not declared.
    interpreter = interpreter_for(path, experimental_op_resolver_type=plain)
    interpreter.set_tensor(slots[live], x.numpy())
    interpreter.invoke()
    expected = [torch.tensor(interpreter.get_tensor(index)) for index in builder.graph.outputs]
    actual = load_tflite(path)(x)
    torch.testing.assert_close(actual if outputs > 1 else [actual], expected, rtol=1e-5, atol=1e-4)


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


@pytest.mark.parametrize(("make", "weights"), [(looped_cell, 1), (branches, 1), (running_sum, 0)])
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
