"""load_onnx's own kernels, one node at a time, against ONNX Runtime."""

import pytest
import torch
from onnx_helpers import graph_of, model_of, onnx, run, single_node_model
from torch.utils._pytree import tree_leaves

from torch_ext.interop import load_onnx

pytest.importorskip("onnx2pytorch")
IMAGE, FAR = (2, 4, 7, 6), 2**63 - 1
make_node = onnx.helper.make_node


def case(op_type, *inputs, outputs=1, opset=19, **attributes):
    """A tuple stands for a random tensor of that shape, and a list for a tensor of its numbers."""
    return pytest.param(op_type, inputs, outputs, opset, attributes, id=op_type)


PADS = ("SAME_UPPER", "SAME_LOWER", "VALID")
STATISTICS = ((4,), [0.5, 1.0, 2.0, 3.0])
CASES = [
    case("Conv", IMAGE, (6, 2, 2, 3), (6,), group=2, pads=[2, 0, 0, 1], dilations=[2, 1]),
    *(case("Conv", (2, 4, 9), (3, 4, 4), strides=[2], auto_pad=each) for each in PADS),
    case("ConvTranspose", IMAGE, (4, 3, 2, 3), (6,), group=2, pads=[1, 0, 0, 2], dilations=[2, 1]),
    case("ConvTranspose", (2, 4, 5), (4, 3, 3), (3,), strides=[3], output_padding=[2], pads=[0, 1]),
    *(case("ConvTranspose", (2, 4, 5), (4, 3, 5), strides=[2], auto_pad=each) for each in PADS),
    *(case("ConvTranspose", (2, 4, 5), (4, 3, 3), strides=[2], output_shape=[n]) for n in (8, 12)),
    case("Gemm", (3, 2), (4, 3), (2, 1), transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Gemm", (2, 3), (3, 4)),
    case("MatMul", (2, 3), (5, 3, 4)),
    case("BatchNormalization", IMAGE, (4,), (4,), *STATISTICS, epsilon=0.1),
    case("InstanceNormalization", IMAGE, (4,), (4,)),
    case("LayerNormalization", IMAGE, (6,), (6,)),
    case("LpNormalization", [[0.0, 3], [0, 4]], axis=0),
    case("PRelu", IMAGE, (4, 1, 1)),
    case("Gather", IMAGE, [[0, -1], [2, 2]], axis=-1),
    case("Gather", IMAGE, torch.tensor(-2), axis=1),
    case("Slice", IMAGE, [-1, 1], [-FAR, FAR], [2, -1], [-2, 3]),
    case("Slice", IMAGE, [1, 9], [FAR, 3]),
    case("Slice", IMAGE, [-50], [-FAR], [2], [-1]),
    case("Slice", IMAGE, opset=9, starts=[1], ends=[-1], axes=[2]),
    case("Split", IMAGE, outputs=3, axis=2, num_outputs=3),
    case("Split", IMAGE, [1, 5], outputs=2, axis=-1),
    case("Split", IMAGE, outputs=2, opset=11, axis=1, split=[3, 1]),
    *(case("Pad", (3, 5), [1, 2, 0, 3], mode=each) for each in ("reflect", "edge", "wrap")),
    case("Pad", IMAGE, [1, -2], torch.tensor(0.5), [-2]),
    case("Pad", (3, 5), opset=10, pads=[1, 0, 0, 2], value=2.0),
    *(
        case(
            *("Resize", IMAGE, None, *sizes),
            mode=mode,
            coordinate_transformation_mode=coordinates,
            nearest_mode=rounding,
        )
        for mode in ("nearest", "linear")
        for sizes, coordinates, rounding in [
            ([[1, 1, 2, 0.6]], "half_pixel", "round_prefer_floor"),
            ([[1, 1, 1.5, 2]], "asymmetric", "floor"),
            ([None, [2, 4, 13, 4]], "align_corners", "round_prefer_ceil"),
            ([None, [2, 4, 1, 8]], "pytorch_half_pixel", "ceil"),
        ]
    ),
    case("Resize", IMAGE, [1.0, 1, 2, 3], opset=10),
    case("STFT", (2, 12), torch.tensor(3), [0.1, 0.9, 1, 0.4], torch.tensor(4)),
    case("STFT", (2, 12, 1), torch.tensor(2), None, torch.tensor(5)),
    case("STFT", (1, 4, 2), torch.tensor(4), [0.1, 0.9, 1, 0.4], onesided=0),
    case("DFT", (2, 6, 3, 1), onesided=1),
    case("DFT", (2, 3, 6, 2), torch.tensor(8), axis=2, inverse=1),
    case("DFT", (2, 3, 6, 1), torch.tensor(4), opset=20),
    case("DFT", (2, 4, 3, 1), None, torch.tensor(-3), opset=20, inverse=1),
    case("DFT", (2, 5, 2), torch.tensor(8), opset=20, inverse=1, onesided=1),
    case("Range", torch.tensor(5.0), torch.tensor(-1.0), torch.tensor(-0.75)),
]


@pytest.mark.parametrize(("op_type", "inputs", "outputs", "opset", "attributes"), CASES)
def test_operator(tmp_path, op_type, inputs, outputs, opset, attributes):
    values = {
        f"input{index}": torch.randn(each) if isinstance(each, tuple) else torch.as_tensor(each)
        for index, each in enumerate(inputs)
        if each is not None
    }
    names = ["" if each is None else f"input{index}" for index, each in enumerate(inputs)]
    node = onnx.helper.make_node(op_type, names, [f"y{i}" for i in range(outputs)], **attributes)
    feeds = {"input0": values.pop("input0")}
    onnx.save(proto := single_node_model(node, feeds, values, opset), tmp_path / "model.onnx")

    model = load_onnx(tmp_path / "model.onnx")
    results = tree_leaves(model(feeds["input0"]))
    torch.testing.assert_close(results, run(proto, feeds.values()), rtol=1e-5, atol=1e-5)
    weights = [index for index, each in enumerate(inputs[1:], 1) if isinstance(each, tuple)]
    if op_type == "BatchNormalization":
        weights.pop()  # the mean
    assert list(model.weights) == [f"input{index}" for index in weights]
    if weights:
        results[0].square().sum().backward()
        assert all(parameter.grad.any() for parameter in model.parameters())


def test_an_even_split_follows_its_input(tmp_path):
    node = onnx.helper.make_node("Split", ["x"], ["a", "b"])
    onnx.save(single_node_model(node, {"x": torch.ones(2)}, {}, 13), tmp_path / "model.onnx")
    model = load_onnx(tmp_path / "model.onnx")
    assert [len(model(torch.ones(size))[0]) for size in (4, 6)] == [2, 3]


def loaded(tmp_path, nodes, feeds, constants, opset=19):
    proto = model_of(nodes, feeds, constants, nodes[-1].output, opset)
    for output in proto.graph.output:
        output.ClearField("type")
    onnx.save(proto, tmp_path / "model.onnx")
    return load_onnx(tmp_path / "model.onnx"), proto


def assert_like_runtime(tmp_path, nodes, feeds, constants):
    model, proto = loaded(tmp_path, nodes, feeds, constants)
    results = tree_leaves(model(*feeds.values()))
    torch.testing.assert_close(results, run(proto, feeds.values()), rtol=0, atol=0)
    return results[0]


def test_integer_division_is_exact(tmp_path):
    feeds, constants = {"x": torch.tensor([57_600_159, -7])}, {"hop": torch.tensor(160)}
    y = assert_like_runtime(tmp_path, [make_node("Div", ["x", "hop"], ["y"])], feeds, constants)
    assert y.tolist() == [360_000, 0]


def test_resize_rounds_its_size_as_float32(tmp_path):
    feeds, constants = {"x": torch.randn(1, 1, 100)}, {"by": torch.tensor([1, 1, 1.3])}
    y = assert_like_runtime(
        tmp_path, [make_node("Resize", ["x", "", "by"], ["y"])], feeds, constants
    )
    assert y.shape[2] == 130


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.uint32])
@pytest.mark.parametrize("by_shifts", [False, True])
def test_nibbles_unpack_from_words(tmp_path, dtype, by_shifts):
    shifts = 4 * torch.arange(2 * dtype.itemsize)
    words = torch.tensor([[0x7654_32F1], [0x7FFF_FFFF]]).to(dtype)
    nodes = [make_node("Div", ["x", "steps"], ["low"]), make_node("Mod", ["low", "size"], ["y"])]
    constants = {"steps": 2**shifts, "size": torch.tensor(16)}
    if by_shifts and dtype != torch.int32:
        nodes[0] = make_node("BitShift", ["x", "steps"], ["low"], direction="RIGHT")
        nodes[1] = make_node("BitwiseAnd", ["low", "size"], ["y"])
        constants = {"steps": shifts, "size": torch.tensor(15)}
    constants = {name: x.to(dtype) for name, x in constants.items()}
    y = assert_like_runtime(tmp_path, nodes, {"x": words}, constants)
    assert y[0].tolist() == [1, 15, 2, 3, 4, 5, 6, 7][: len(shifts)]


@pytest.mark.parametrize("op_type", ["Div", "Mul", "BitwiseAnd"])
def test_codes_are_integers_where_that_matters(tmp_path, op_type):
    nodes = [
        make_node("QuantizeLinear", ["x", "step"], ["codes"]),
        make_node("Flatten", ["codes"], ["flat"]),
        make_node(op_type, ["flat", "seven"], ["y"]),
    ]
    constants = {"step": torch.tensor(0.01), "seven": torch.tensor(7, dtype=torch.uint8)}
    assert_like_runtime(tmp_path, nodes, {"x": torch.rand(3, 4)}, constants)


def test_a_crop_may_reach_into_the_padding(tmp_path):
    nodes, constants = [make_node("Pad", ["x", "pads"], ["y"])], {"pads": torch.tensor([-3, 3])}
    assert loaded(tmp_path, nodes, {"x": torch.ones(2)}, constants)[0](torch.ones(2)).tolist() == [
        0,
        0,
    ]


def test_sequences_of_tensors(tmp_path):
    nodes = [
        make_node("SplitToSequence", ["x"], ["rows"], keepdims=0),
        make_node("SequenceAt", ["rows", "last"], ["row"]),
        make_node("SequenceErase", ["rows", "last"], ["fewer"]),
        make_node("SequenceInsert", ["fewer", "row", "last"], ["swapped"]),
        make_node("ConcatFromSequence", ["swapped"], ["y"], axis=-1, new_axis=1),
    ]
    assert_like_runtime(tmp_path, nodes, {"x": torch.rand(3, 4)}, {"last": torch.tensor(-1)})


def test_a_counted_loop_heeds_its_body(tmp_path):
    feeds = {"index": torch.tensor(0), "going": torch.tensor(True)}
    nodes = [make_node("Less", ["index", "two"], ["on"]), make_node("Neg", ["x"], ["step"])]
    body = graph_of(nodes, feeds, {}, ["on", "step"])
    for scalar in body.input:
        scalar.type.tensor_type.shape.SetInParent()
    body.output[0].type.tensor_type.elem_type = onnx.TensorProto.BOOL
    nodes = [make_node("Loop", ["five", ""], ["y"], body=body)]
    constants = {"two": torch.tensor(2), "five": torch.tensor(5)}
    assert len(assert_like_runtime(tmp_path, nodes, {"x": torch.rand(2)}, constants)) == 3


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Pad", "x x", {"mode": "mirror"}, r"Pad \(with mode = mirror"),
        ("Resize", "x x x", {"nearest_mode": "up"}, "with nearest_mode = up"),
        ("Conv", "x x", {"auto_pad": "SAME"}, "with auto_pad = SAME"),
        ("MaxPool", "x", {"kernel_shape": [1] * 4}, "in more than three dims"),
        ("ScatterElements", "x x x", {"reduction": "mean"}, "with reduction = mean"),
        ("Cast", "x", {"to": onnx.TensorProto.INT4}, "with to = 22"),
        ("Dropout", "x x yes", {}, "with training_mode"),
        ("Gather", "x x", {"batch_dims": 1}, "Unrecognized attribute: batch_dims"),
        ("Relu", "x", {"alpha": 0.1}, "Unrecognized attribute: alpha"),
        ("Concat", "x x", {}, "'axis' is missing"),
        ("GRU", "x x x", {"direction": "up"}, "direction must be one of"),
    ],
)
def test_what_is_not_implemented_is_refused_at_load(tmp_path, op_type, inputs, attributes, message):
    nodes = [make_node(op_type, inputs.split(), ["y"], **attributes)]
    with pytest.raises(ValueError, match=message):
        loaded(tmp_path, nodes, {"x": torch.ones(1)}, {"yes": torch.tensor(True)})


def test_class_weights_are_a_setting_and_older_state_dicts_load(tmp_path):
    nodes = [make_node("SoftmaxCrossEntropyLoss", ["x", "labels", "classes"], ["y"])]
    feeds = {"x": torch.randn(2, 3), "labels": torch.tensor([0, 2])}
    model, _ = loaded(tmp_path, nodes, feeds, {"classes": torch.ones(3)})
    model.load_state_dict({"weights.classes": torch.tensor([1.0, 2, 3])})
    assert not model.weights and model.constants.classes.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("first", "dtype"),
    [
        (make_node("Identity", ["x"], ["a"]), torch.uint8),
        (make_node("Cast", ["x"], ["a"], to=onnx.TensorProto.INT32), torch.float32),
        (make_node("QuantizeLinear", ["x", "scale"], ["a"]), torch.float32),
    ],
)
def test_linear_resizing_of_integers_is_refused_at_load(tmp_path, first, dtype):
    nodes = [first, make_node("Transpose", ["a"], ["b"])]
    nodes.append(make_node("Resize", ["b", "", "by"], ["y"], mode="linear"))
    constants = {"by": torch.full((2,), 2.0), "scale": torch.tensor(0.1)}
    proto = model_of(nodes, {"x": torch.ones(2, 2, dtype=dtype)}, constants, ["y"])
    onnx.save(proto, tmp_path / "model")
    with pytest.raises(ValueError, match=r"Resize \(linear, of integers\)"):
        load_onnx(tmp_path / "model")
