"""load_onnx's own kernels, one node at a time, against ONNX Runtime."""

import pytest
import torch
from onnx_helpers import onnx, run, single_node_model
from torch.utils._pytree import tree_leaves

from torch_ext.interop import load_onnx

pytest.importorskip("onnx2pytorch")
IMAGE, FAR = (2, 4, 7, 6), 2**63 - 1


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
