"""The functions against ONNX Runtime's GRU and LSTM nodes."""

import pytest
import torch
from torch.testing import assert_close

import torch_ext
from torch_ext import Activation, LSTMWeights

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

T, B, FEATURES, H = 5, 3, 4, 6
LENGTHS = torch.tensor([3, 5, 1], dtype=torch.int32)
DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
ONNX_ACTIVATIONS = {
    "Affine": Activation("linear", 0.4, 0.1),
    "Relu": Activation("relu"),
    "LeakyRelu": Activation("leaky_relu", 0.2),
    "ThresholdedRelu": Activation("thresholded_relu", 0.3),
    "Sigmoid": Activation("sigmoid"),
    "HardSigmoid": Activation("hard_sigmoid", 0.3, 0.4),
    "Tanh": Activation("tanh"),
    "ScaledTanh": Activation("scaled_tanh", 0.9, 1.3),
    "Elu": Activation("elu", 0.7),
    "Softsign": Activation("softsign"),
    "Softplus": Activation("softplus"),
}


def run_node(kind, inputs, **attributes):
    helper = onnx.helper
    feeds = {f"input{index}": tensor.numpy() for index, tensor in enumerate(inputs)}
    outputs = ["Y", "Y_h", "Y_c"][: 2 if kind == "GRU" else 3]
    given = {name: value for name, value in attributes.items() if value not in (None, [])}
    graph = helper.make_graph(
        [helper.make_node(kind, feeds, outputs, hidden_size=H, **given)],
        kind,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return [torch.from_numpy(result) for result in session.run(None, feeds)]


def activation_attributes(names):
    ours = [ONNX_ACTIVATIONS[name] for name in names]
    return ours, {
        "activations": names,
        "activation_alpha": [each.alpha for each in ours if each.alpha is not None],
        "activation_beta": [each.beta for each in ours if each.beta is not None],
    }


def draw_inputs(count, gates):
    shapes = [(gates * H, FEATURES), (gates * H, H), (2 * gates * H,), (B, H)]
    return torch.randn(T, B, FEATURES), *(0.3 * torch.randn(count, *shape) for shape in shapes)


def check_gru(device, direction, names, linear_before_reset, clip):
    *tensors, h = draw_inputs(DIRECTIONS[direction], 3)
    activations, attributes = activation_attributes(names)
    shared = {"direction": direction, "linear_before_reset": linear_before_reset, "clip": clip}
    want = run_node("GRU", [*tensors, LENGTHS, h], **shared, **attributes)
    tensors = [t.to(device) for t in (*tensors, h, LENGTHS)]
    got = torch_ext.gru(*tensors, activations=activations or None, **shared)
    assert_close(list(got), want, check_device=False)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("linear_before_reset", [0, 1])
@pytest.mark.parametrize("clip", [None, 0.5])
def test_gru(direction, linear_before_reset, clip, device):
    check_gru(device, direction, [], linear_before_reset, clip)


@pytest.mark.parametrize("name", ONNX_ACTIVATIONS)
def test_gru_activations(name, device):
    check_gru(device, "bidirectional", ["Sigmoid", name, name, "Tanh"], 1, 1.0)


def check_lstm(device, direction, names, input_forget, clip):
    count = DIRECTIONS[direction]
    x, weight, recurrence, bias, h = draw_inputs(count, 4)
    c, peephole = torch.randn(count, B, H), 0.3 * torch.randn(count, 3 * H)
    activations, attributes = activation_attributes(names)
    attributes |= {"direction": direction, "input_forget": input_forget, "clip": clip}
    want = run_node("LSTM", [x, weight, recurrence, bias, LENGTHS, h, c, peephole], **attributes)

    def reorder(tensor):
        """ONNX's blocks are i, o, f, c, and its coupled cell keeps i where ours keeps f."""
        i, o, f, *candidate = tensor.to(device).split(H)
        return torch.cat([*([-i] if input_forget else [i, f]), *candidate, o])

    sides = {"forward": ["forward"], "reverse": ["backward"]}.get(
        direction, ["forward", "backward"]
    )
    arguments = {"activations": activations or None, "clip": clip, "sequence_lengths": LENGTHS}
    for d, side in enumerate(sides):
        parts = weight[d], recurrence[d], bias[d].view(2, -1).sum(0), peephole[d]
        arguments[side] = LSTMWeights(*map(reorder, parts), coupled=bool(input_forget))
        arguments[f"{side}_state"] = h[d].to(device), c[d].to(device)
    output, *states = torch_ext.lstm(x.to(device), **arguments)
    finals = map(torch.stack, zip(*filter(None, states), strict=True))
    got = [output.unflatten(2, (count, H)).transpose(1, 2), *finals]
    assert_close(got, want, check_device=False)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("input_forget", [0, 1])
@pytest.mark.parametrize("clip", [None, 0.5])
def test_lstm(direction, input_forget, clip, device):
    check_lstm(device, direction, [], input_forget, clip)


@pytest.mark.parametrize("name", ONNX_ACTIVATIONS)
def test_lstm_activations(name, device):
    check_lstm(device, "bidirectional", ["Sigmoid", name, "Tanh", name, "Tanh", name], 0, 1.0)
