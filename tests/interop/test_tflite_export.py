"""to_tflite, checked in LiteRT's interpreter."""

from functools import partial

import pytest
import torch
from tflite_helpers import interpreter_for, invoke, operator_kinds, read_model, run_stack
from torch.nn import Linear, utils
from torch.nn.utils import prune

from torch_ext.interop import from_tflite, svdf_state_from_tflite, svdf_state_to_tflite, to_tflite
from torch_ext.nn import GRU, LSTM, SVDF

ONE_WAY, TWO_WAY = "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM"
REVERSED = ["REVERSE_V2", ONE_WAY, "REVERSE_V2"]
EXTRAS = {"peephole": True, "proj_size": 6, "proj_bias": True, "cell_clip": 0.4, "proj_clip": 0.3}
UNLIKE = ["sigmoid", "relu1", "relu1", "sigmoid", "relu6", "relu6"]
CELLS = {
    "plain": ({}, [ONE_WAY]),
    "layers_without_bias": ({"num_layers": 2, "bias": False}, [ONE_WAY] * 2),
    "extras": (EXTRAS, [ONE_WAY]),
    "layer_norm": ({"layer_norm": True, **EXTRAS}, [ONE_WAY]),
    "coupled": ({"coupled": True, "layer_norm": True, "peephole": True}, [ONE_WAY]),
    "relu": ({"activations": ["sigmoid", "relu", "relu"]}, [ONE_WAY]),
    "reverse": ({"reverse": True}, REVERSED),
    "two_way": ({"bidirectional": True, "num_layers": 2}, [TWO_WAY] * 2),
    "two_way_extras": ({"bidirectional": True, "coupled": True, **EXTRAS}, [TWO_WAY]),
    "two_way_layer_norm": ({"bidirectional": True, "layer_norm": True}, [ONE_WAY, *REVERSED]),
    "two_way_unlike": (
        {"bidirectional": True, "activations": UNLIKE},
        [ONE_WAY, *REVERSED],
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


def randomised(layer):
    """Gains start as ones and SVDF biases as zeros, which would hide a mix-up."""
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, -0.7, 0.7)
    return layer


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("name", CELLS)
def test_lstm(path, name, batch_first, batch):
    options, kinds = CELLS[name]
    layer = randomised(LSTM(3, 5, batch_first=batch_first, **options))
    to_tflite(layer, path, batch_size=batch, steps=4)
    assert [kind for kind in operator_kinds(read_model(path)) if kind != "CONCATENATION"] == kinds
    x = torch.randn((batch, 4, 3) if batch_first else (4, batch, 3))
    assert_close(invoke(interpreter_for(path), x), run_stack([layer], x))
    loaded = from_tflite(path).values()
    if layer.bidirectional and "REVERSE_V2" in kinds:  # one module per direction
        assert_close(
            torch.cat([run_stack([half], x) for half in loaded], -1), run_stack([layer], x)
        )
    else:
        assert_close(run_stack(loaded, x), run_stack([layer], x))


def test_sequences_can_be_resized_and_continued(path):
    layers = [Linear(2, 3), LSTM(3, 4, batch_first=True), Linear(4, 2, bias=False)]
    to_tflite(torch.nn.Sequential(*layers), str(path), batch_size=2)
    interpreter = interpreter_for(path)
    interpreter.resize_tensor_input(0, [2, 5, 2], strict=True)
    interpreter.allocate_tensors()
    x = torch.randn(2, 10, 2)
    chunks = [invoke(interpreter, chunk) for chunk in x.chunk(2, 1)]
    assert_close(torch.cat(chunks, 1), run_stack(layers, x))
    interpreter.reset_all_variables()
    assert_close(invoke(interpreter, x[:, :5]), chunks[0])


@pytest.mark.parametrize("activation", [None, "relu", "relu1", "relu6", "tanh"])
def test_svdf_stack_streams(path, activation):
    layers = {
        "first": SVDF(3, 4, 5, rank=2, activation=activation, batch_first=True),
        "middle": LSTM(4, 3, 2, batch_first=True),
        "last": SVDF(3, 6, 1, bias=False, batch_first=True),
        "scores": Linear(6, 2),
    }
    randomised(layers["first"])
    to_tflite(layers, path, batch_size=2)
    interpreter, x = interpreter_for(path), 5 * torch.randn(2, 9, 3)
    frames = [invoke(interpreter, frame) for frame in x.unbind(1)]
    assert_close(torch.stack(frames, 1), run_stack(layers.values(), x))
    assert list(from_tflite(path)) == ["first", "middle/l0", "middle/l1", "last"]


def test_svdf_rank_is_not_memory(path):
    layer = SVDF(1, 1, 3, rank=2, bias=False, activation=None)
    layer.weights_feature.data = torch.tensor([[1.0], [2.0]])
    layer.weights_time.data = torch.tensor([[1.0, 2, 3], [4, 5, 6]])
    to_tflite([layer], path)
    assert operator_kinds(read_model(path)) == ["SVDF"] and from_tflite(path)["0"].bias is None
    interpreter = interpreter_for(path)
    outputs = [invoke(interpreter, x).item() for x in torch.tensor([1.0, 0, 0, 0]).view(4, 1, 1)]
    assert outputs == [15, 12, 9, 0]


def test_a_stream_changes_hands(path):
    layer, x = SVDF(3, 4, 5, rank=2), torch.randn(9, 1, 3)
    to_tflite(layer, path)
    interpreter = interpreter_for(path)
    (index,) = (t["index"] for t in interpreter.get_tensor_details() if t["name"] == "0/state")
    with torch.no_grad():
        interpreter.set_tensor(index, svdf_state_to_tflite(layer(x[:3])[1], 5).numpy())
    for frame in x[3:6]:
        invoke(interpreter, frame)
    state = svdf_state_from_tflite(torch.from_numpy(interpreter.get_tensor(index)), 5)
    assert_close(layer(x[6:], state)[0], layer(x)[0][6:])
    with pytest.raises(ValueError, match=r"state must have shape \[B, filters \* 7\]"):
        svdf_state_from_tflite(state, 7)


def test_other_dtypes_parametrizations_and_shared_layers(path):
    layer = torch.nn.utils.parametrizations.weight_norm(LSTM(3, 3), "weight_hh_l0").bfloat16()
    to_tflite(torch.nn.Sequential(layer, torch.nn.ModuleList([layer])), path, steps=4)
    x = torch.randn(4, 1, 3)
    torch.nn.utils.parametrize.remove_parametrizations(layer, "weight_hh_l0")
    assert_close(invoke(interpreter_for(path), x), run_stack([layer.float()] * 2, x))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "hook",
    [partial(prune.l1_unstructured, amount=0.5), utils.weight_norm, utils.spectral_norm],
    ids=["prune", "weight_norm", "spectral_norm"],
)
def test_weights_that_hooks_compute_are_not_stale(path, hook):
    def make():
        stack = torch.nn.ModuleList([LSTM(3, 4), torch.nn.LSTM(4, 4), Linear(4, 2)])
        for layer, name in zip(stack, ["weight_hh_l0", "weight_ih_l0", "weight"], strict=True):
            hook(layer, name)
        return stack.eval()

    layers, x = make(), torch.randn(4, 1, 3)
    layers.load_state_dict(make().state_dict())
    to_tflite(layers, path, steps=4)
    assert_close(invoke(interpreter_for(path), x), run_stack(layers, x))


class Residual(torch.nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def test_a_container_with_its_own_forward_is_refused(path):
    stack = torch.nn.Sequential(LSTM(3, 4), Residual(Linear(4, 4)))
    with pytest.raises(ValueError, match=r"Residual \(layer '1'\) has a forward .* as a list"):
        to_tflite(stack, path)
    to_tflite([stack[0], list(stack[1])], path)
    assert operator_kinds(read_model(path)) == [ONE_WAY, "FULLY_CONNECTED"]


def extra(*arguments):
    return None


@pytest.mark.parametrize("name", ["", "0", "1", "1.0", "1.1"])
@pytest.mark.parametrize(
    ("attach", "message"),
    [
        (lambda module: module.register_forward_hook(extra), "the forward hook 'extra'"),
        (lambda module: module.register_forward_pre_hook(extra), "the forward hook 'extra'"),
        (lambda module: setattr(module, "forward", extra), "a forward of its own"),
    ],
)
def test_code_that_the_file_cannot_hold_is_refused(path, name, attach, message):
    stack = torch.nn.Sequential(LSTM(3, 4), torch.nn.Sequential(torch.nn.Dropout(), Linear(4, 2)))
    attach(stack.get_submodule(name))
    with pytest.raises(ValueError, match=f"{name}.* {message}"):
        to_tflite(stack, path)
    assert not path.exists()


def test_a_hook_for_all_modules_is_refused(path):
    with (
        torch.nn.modules.module.register_module_forward_hook(extra),
        pytest.raises(ValueError, match="the forward hook 'extra'"),
    ):
        to_tflite(LSTM(3, 4), path)


def test_a_parametrization_is_read_in_eval_mode(path):
    layer, x = LSTM(3, 4), torch.randn(4, 1, 3)
    utils.parametrize.register_parametrization(layer, "weight_hh_l0", torch.nn.Dropout(0.5))
    to_tflite(layer, path, steps=4)
    assert all(module.training for module in layer.modules())
    assert_close(invoke(interpreter_for(path), x), run_stack([layer.eval()], x))


@pytest.mark.parametrize("options", [{}, {"quantize": "int8", "calibration": [torch.ones(2, 3)]}])
def test_a_private_file_stays_private(path, options):
    path.touch(0o600)
    to_tflite(LSTM(3, 4), path, **options)
    assert path.stat().st_mode & 0o777 == 0o600 and operator_kinds(read_model(path)) == [ONE_WAY]


def with_stored_state():
    layer = LSTM(3, 4)
    layer.register_buffer("initial_h", torch.ones(1, 1, 4))
    return layer


@pytest.mark.parametrize(
    ("make_layers", "error", "message"),
    [
        (lambda: [SVDF(3, 4, 2), GRU(4, 4)], TypeError, "got torch_ext.nn.gru.GRU as layer '1'"),
        (lambda: torch.nn.GRU(3, 4), TypeError, "no GRU operator.* got torch.nn.modules.rnn.GRU$"),
        (lambda: [], ValueError, "no recurrent layer"),
        (lambda: [Linear(3, 4)], ValueError, "no recurrent layer"),
        (lambda: [SVDF(3, 4, 2), Linear(5, 2)], ValueError, "'1': it takes 5 .* gives 4"),
        (lambda: SVDF(3, 4, 2, activation="gelu"), ValueError, "activation must .* got gelu"),
        (lambda: LSTM(3, 4, clip=1), ValueError, "clip must be None"),
        (lambda: LSTM(3, 4, activations=["tanh"] * 3), ValueError, "must be sigmoid, then"),
        (lambda: LSTM(3, 4, activations=["sigmoid", "tanh", "relu"]), ValueError, "twice"),
        (lambda: LSTM(3, 4, activations=["sigmoid"] + ["identity"] * 2), ValueError, "twice"),
        (lambda: [SVDF(3, 4, 2), LSTM(4, 4, reverse=True)], ValueError, "must run forward"),
        (lambda: [LSTM(3, 4), LSTM(4, 4, batch_first=True)], ValueError, "agree on batch_first"),
        (with_stored_state, ValueError, "has the buffers initial_h"),
    ],
)
def test_refusals_leave_the_file_intact(path, make_layers, error, message):
    path.write_bytes(b"earlier")
    with pytest.raises(error, match=message):
        to_tflite(make_layers(), path)
    assert path.read_bytes() == b"earlier"


def test_a_full_disk_leaves_the_file_intact(path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    path.write_bytes(b"earlier")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        to_tflite(LSTM(3, 4), path)
    assert path.read_bytes() == b"earlier"
    assert list(path.parent.iterdir()) == [path]


def test_bad_arguments(path):
    with pytest.raises(ValueError, match="batch_size must be at least 1, got 0"):
        to_tflite(LSTM(3, 4), path, batch_size=0)
    with pytest.raises(ValueError, match="steps must be 1, .* one frame; got 5"):
        to_tflite(SVDF(3, 4, 2), path, steps=5)
    with pytest.raises(FileNotFoundError, match="path must lie in an existing folder"):
        to_tflite(LSTM(3, 4), path / "model.tflite")
