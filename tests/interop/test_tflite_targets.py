"""to_tflite's layers, in float32 and int8, checked in LiteRT and in TFLite Micro."""

import copy

import pytest
import torch
from tflite_helpers import (
    grid_of,
    in_real_numbers,
    litert,
    operator_kinds,
    read_model,
    run_stack,
    schema,
)
from torch import nn

from torch_ext import freeze
from torch_ext.interop import load_tflite, to_tflite
from torch_ext.nn import LSTM, RNN, SVDF

STEPS, INPUTS = 12, 6


def norm(features, **options):
    layer = nn.BatchNorm1d(features, **options)
    for tensor in [*layer.parameters(), layer.running_mean]:
        nn.init.uniform_(tensor, -1, 1)
    nn.init.uniform_(layer.running_var, 0.5, 2)
    return layer


def svdf(inputs=INPUTS, **options):
    layer = SVDF(inputs, 8, 4, **options)
    if layer.bias is not None:
        nn.init.uniform_(layer.bias, -0.5, 0.5)
    return layer


def prelu():
    layer = nn.PReLU(8)
    nn.init.uniform_(layer.weight, -0.5, 0.5)
    return layer


def counter(forget_bias):
    """Its cell state grows for as long as it remembers."""
    layer = LSTM(INPUTS, 8)
    layer.bias_ih_l0.data[:24] = torch.tensor([3, forget_bias, 2.0]).repeat_interleave(8)
    return layer


STACKS = {
    "svdf": lambda: [svdf(rank=2), svdf(8), nn.Linear(8, 3)],
    "svdf_without_bias": lambda: [svdf(bias=False), nn.Linear(8, 3, bias=False)],
    **{
        f"svdf_{name}": lambda name=name: [svdf(activation=name, batch_first=True)]
        for name in ("identity", "relu1", "relu6", "tanh")
    },
    "svdf_and_lstm": lambda: [svdf(), LSTM(8, 5, 2), nn.Linear(5, 3)],
    "lstm": lambda: [LSTM(INPUTS, 8), nn.Linear(8, 3)],
    "lstm_batch_first": lambda: [LSTM(INPUTS, 8, 2, bias=False, batch_first=True)],
    "lstm_coupled": lambda: [LSTM(INPUTS, 8, coupled=True, cell_clip=0.4)],
    "lstm_reverse": lambda: [LSTM(INPUTS, 8, 2, reverse=True)],
    "lstm_two_way": lambda: [LSTM(INPUTS, 8, 2, bidirectional=True, batch_first=True)],
    **{f"lstm_cell_{bias}": lambda bias=bias: [counter(bias)] for bias in (-3, 0, 1, 2, 6)},
    "torch_lstm": lambda: [nn.LSTM(INPUTS, 8, 2, dropout=0.5, bidirectional=True)],
    "norm_before_svdf": lambda: [norm(INPUTS), svdf(), norm(8), nn.ReLU(), svdf(8)],
    "norm_after_lstm": lambda: [norm(INPUTS), LSTM(INPUTS, 8, bidirectional=True), norm(16)],
    "folded": lambda: [
        *(nn.Linear(INPUTS, 7), norm(7), nn.Dropout(), nn.ReLU6(), nn.Identity()),
        *(svdf(7, rank=2, activation=None), norm(8, affine=False), nn.ReLU(), norm(8)),
        nn.Linear(8, 3),
    ],
    **{
        type(make()).__name__: lambda make=make: [
            svdf(activation="tanh"),
            norm(8),
            nn.Tanh(),
            make(),
        ]
        for make in (nn.ReLU, nn.ReLU6, nn.Hardtanh)
    },
    **{
        type(make()).__name__: lambda make=make: [svdf(activation=None), make()]
        for make in (
            *(nn.Sigmoid, nn.Tanh, nn.ELU, nn.SiLU, nn.Hardswish, prelu),
            *(lambda: nn.LeakyReLU(0.2), lambda: nn.Softmax(-1), lambda: nn.LogSoftmax(-1)),
        )
    },
    "softmax_of_a_sequence": lambda: [LSTM(INPUTS, 8), nn.Linear(8, 3), nn.Softmax(2)],
    "clamp_first": lambda: [nn.Hardtanh(), svdf()],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


def check(layers, path, runtime, target, quantize, batch=2, amplitude=1):
    first = next(each for each in layers if hasattr(each, "batch_first"))
    time_dim, by_frame = int(first.batch_first), any(type(each) is SVDF for each in layers)
    x = amplitude * torch.randn(STEPS, batch, INPUTS).movedim(0, time_dim)
    options = {"quantize": quantize, "calibration": [x] if quantize else None, "target": target}
    to_tflite(layers, path, batch_size=batch, steps=1 if by_frame else STEPS, **options)

    expected = run_stack([layer.eval() for layer in layers], x)
    calls = x.movedim(time_dim, 0) if by_frame else x[None]
    # In int8, a few roundings add up to a few steps of the output's 255.
    tolerance = 0.03 * (expected.max() - expected.min()).item() if quantize else 1e-5
    for outputs in (in_real_numbers(runtime, path, calls), load_tflite(path).unroll(calls)):
        actual = outputs.movedim(0, time_dim) if by_frame else outputs[0]
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
    if quantize:
        assert grid_of(path, "inputs")[2] == grid_of(path, "outputs")[2] == torch.int8
        tensors = read_model(path).subgraphs[0].tensors
        assert all(each.type != schema.TensorType.FLOAT32 or 0 in each.shape for each in tensors)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", STACKS)
def test_litert(path, name, quantize):
    check(STACKS[name](), path, litert, "litert", quantize)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", STACKS)
def test_micro(path, micro, name, quantize, batch):
    check(STACKS[name](), path, micro, "micro", quantize, batch)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu(path, approximate, quantize):
    check([svdf(activation=None), nn.GELU(approximate)], path, litert, "litert", quantize)


def test_what_only_float_litert_takes(path):
    layers = [norm(INPUTS), LSTM(INPUTS, 8, layer_norm=True), nn.LSTM(8, 8, proj_size=4)]
    check(layers, path, litert, "litert", None)


@pytest.mark.parametrize("amplitude", [1e-3, 1e3])
def test_int8_follows_the_size_of_the_input(path, micro, amplitude):
    check([svdf(bias=False), svdf(8, bias=False)], path, micro, "micro", "int8", 1, amplitude)


def test_int8_sums_do_not_overflow(path, micro):
    layer = SVDF(INPUTS, 2, 64, rank=4)
    nn.init.ones_(layer.weights_feature), nn.init.ones_(layer.weights_time)
    x = torch.ones(70, 1, INPUTS)
    to_tflite(layer, path, quantize="int8", calibration=[x], target="micro")
    expected = run_stack([layer], x)
    actual = in_real_numbers(micro, path, x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=expected.max().item() / 255)


def up_and_down():
    """Its cell state adds up the signs of the first input."""
    layer = counter(20)
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    layer.bias_ih_l0.data[:16], layer.bias_ih_l0.data[24:] = 7.9, 7.9
    layer.weight_ih_l0.data[16:24, 0] = 4
    return layer


def test_int8_refuses_a_cell_state_that_it_cannot_hold(path):
    x = torch.cat([torch.ones(100, INPUTS), -torch.ones(80, INPUTS)])
    layers = {"count": up_and_down(), "scores": nn.Linear(8, 3)}
    cause = "far off is 'count'. Its cell state 'count/c_l0' reaches 98, but saturates at 64"
    with pytest.raises(ValueError, match=cause):
        to_tflite(layers, path, quantize="int8", calibration=[x[:9], x])
    assert not path.exists()
    x = x[:100, None]  # While it only rises, its limit does no harm.
    to_tflite(layers["count"], path, steps=100, quantize="int8", calibration=[x])
    expected = run_stack([layers["count"]], x)
    torch.testing.assert_close(
        in_real_numbers(litert, path, x[None])[0], expected, rtol=0, atol=0.01
    )


def test_int8_refuses_gate_sums_that_it_cannot_hold(path):
    layer, x = up_and_down(), torch.ones(9, 1, INPUTS)
    layer.weight_ih_l0.data[24:, 0], layer.weight_hh_l0.data[24:] = 6, -1.8  # Their sum is small.
    options = {"steps": 9, "quantize": "int8", "calibration": [x]}
    with pytest.raises(ValueError, match="far off is '0'.* a gate's sum at 8") as caught:
        to_tflite(layer, path, **options)
    to_tflite(layer, path, **options, tolerance=2)
    error = (in_real_numbers(litert, path, x[None])[0] - run_stack([layer], x)).abs().max()
    assert f"off by {error:.3g} " in str(caught.value)


def test_int8_probabilities_may_be_far_off_at_a_rare_near_tie(path):
    layers = [SVDF(1, 1, 1, activation=None), nn.Sigmoid()]
    nn.init.ones_(layers[0].weights_feature), nn.init.ones_(layers[0].weights_time)
    clear, ties = torch.tensor([[-300.0], [300]]).repeat(100, 1), torch.ones(1, 1)
    to_tflite(layers, path, quantize="int8", calibration=[clear, ties])
    assert in_real_numbers(litert, path, ties[None]).item() == 0.5
    with pytest.raises(ValueError, match="'1' would be off by 0.231"):
        to_tflite(layers, path, quantize="int8", calibration=[clear, *[ties] * 3])


def test_int8_refuses_a_log_softmax_below_its_range(path):
    layers, x = [svdf(), nn.LogSoftmax(-1)], 20 * torch.randn(20, INPUTS)
    with pytest.raises(ValueError, match="far off is '1'. An int8 LogSoftmax saturates at -16"):
        to_tflite(layers, path, quantize="int8", calibration=[x])


def test_int8_refuses_a_feature_that_is_lost_beside_a_loud_one(path):
    layers, x = {"mix": nn.Linear(INPUTS, 4), "cell": svdf(4)}, torch.randn(50, INPUTS)
    x[:, 0] *= 1000
    layers["mix"].weight.data[:, 0] /= 1000
    with pytest.raises(ValueError, match="far off is 'mix'"):
        to_tflite(layers, path, quantize="int8", calibration=[x])


@pytest.mark.parametrize("name", ["svdf_and_lstm", "lstm_two_way", "norm_after_lstm"])
def test_sequences_of_several_lengths_calibrate_as_each_does_alone(path, monkeypatch, name):
    layers, calibration = STACKS[name](), [torch.randn(length, INPUTS) for length in (7, 9, 5, 2)]

    def scales():
        to_tflite(layers, path, quantize="int8", calibration=calibration)
        grids = [each.quantization for each in read_model(path).subgraphs[0].tensors]
        return [grid.scale.tolist() for grid in grids if grid]

    together = scales()
    monkeypatch.setattr("torch_ext.interop.litert._calibration._BATCH", 1)
    torch.testing.assert_close(together, scales(), rtol=1e-5, atol=0)


def test_int8_with_dead_weights_and_a_large_bias(path, micro):
    layers = [svdf(), nn.Linear(8, 3)]
    nn.init.zeros_(layers[0].weights_feature), nn.init.constant_(layers[0].bias, -1)
    layers[1].bias.data = torch.tensor([-500.0, 0, 500])
    check(layers, path, micro, "micro", "int8")


def test_folding_leaves_no_operator_and_changes_no_layer(path):
    layers = STACKS["folded"]()
    stack = nn.Sequential(nn.Sequential(*layers[:3], nn.Sequential()), *layers[3:])
    before = copy.deepcopy(stack.state_dict())
    to_tflite(stack, path, quantize="int8", calibration=[torch.randn(5, INPUTS)])
    assert operator_kinds(read_model(path)) == ["FULLY_CONNECTED", "SVDF", "FULLY_CONNECTED"]
    torch.testing.assert_close(stack.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in stack.modules())


@pytest.mark.parametrize("batch_first", [False, True])
def test_forms_of_calibration_agree(path, batch_first):
    layer, x = SVDF(INPUTS, 8, 4, batch_first=batch_first), torch.randn(5, 5, INPUTS)
    rows = x.unbind(0 if batch_first else 1)
    files = set()
    for calibration in ([x], x, iter(rows), [x.double().numpy(), x[:0]]):
        to_tflite(layer, path, quantize="int8", calibration=calibration)
        files.add(path.read_bytes())
    assert len(files) == 1


def not_finite():
    layer = svdf()
    layer.weights_time.data[0, 0] = torch.nan
    return layer


MICRO, INT8 = {"target": "micro"}, {"quantize": "int8", "calibration": [torch.ones(3, INPUTS)]}


@pytest.mark.parametrize("options", [MICRO, INT8], ids=["micro", "int8"])
@pytest.mark.parametrize(
    "option",
    [
        {"peephole": True},
        {"proj_size": 3},
        {"layer_norm": True},
        {"activations": ["sigmoid", "relu", "relu"]},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_lstm_option_is_refused_by_name(path, option, options):
    with pytest.raises(ValueError, match=f"layer 'cell': .* got {next(iter(option))}="):
        to_tflite({"cell": LSTM(INPUTS, 4, **option)}, path, **options)
    assert not path.exists()


@pytest.mark.parametrize(
    "options",
    [
        {"zoneout": 0.1},
        {"zoneout": (0, 0.1)},
        {"layer_norm": "ba"},
        {"layer_norm_eps": 1e-5, "layer_norm": True},
    ],
    ids=str,
)
def test_a_training_option_that_acts_in_eval_mode_is_refused(path, options):
    with pytest.raises(ValueError, match=f"layer '0': {next(iter(options))} must be .* got"):
        to_tflite(LSTM(INPUTS, 4, **options), path)


def test_training_options_that_change_nothing(path):
    options = {"recurrent_dropout": 0.5, "zoneout": (0, 0), "layer_norm_eps": 1e-8}
    check([LSTM(INPUTS, 8, layer_norm=True, **options)], path, litert, "litert", None)


def test_an_option_that_the_writers_do_not_know_is_refused(path, monkeypatch):
    defaults, layer = {**LSTM._SETTINGS, "novelty": 0}, LSTM(INPUTS, 4)
    monkeypatch.setattr(LSTM, "_SETTINGS", defaults)
    layer.novelty = 2
    with pytest.raises(ValueError, match="layer '0': novelty must be 0, .* got 2"):
        to_tflite(layer, path)


@pytest.mark.parametrize(
    ("make_last", "options", "error", "message"),
    [
        (nn.GELU, MICRO, ValueError, "layer '1': .* no GELU"),
        (lambda: nn.Softmax(1), {}, ValueError, "layer '1': dim must be -1"),
        (lambda: nn.ELU(2), {}, ValueError, "alpha must be 1"),
        (lambda: nn.Hardtanh(-2, 2), {}, ValueError, r"got \[-2, 2\]"),
        (lambda: nn.BatchNorm1d(8, track_running_stats=False), {}, ValueError, "track_running"),
        (lambda: nn.BatchNorm1d(7), {}, ValueError, "it takes 7 .* gives 8"),
        (lambda: RNN(8, 8), {}, TypeError, "RNN as layer '1'"),
        (lambda: freeze(LSTM(8, 8)), {}, TypeError, "Frozen.* as layer '1'"),
        (lambda: nn.LayerNorm(8), {}, TypeError, "LayerNorm as layer '1'"),
        (list, {"target": "tiny"}, ValueError, "target must be .* got 'tiny'"),
        (list, {"quantize": torch.int8}, ValueError, "quantize must be None or 'int8'"),
        (list, {"tolerance": 0}, ValueError, "tolerance must be a number above 0, got 0"),
        (list, {"quantize": "int8"}, ValueError, "needs calibration"),
        (list, {"calibration": []}, ValueError, "needs quantize"),
        (list, INT8 | {"calibration": []}, ValueError, "at least one step"),
        (list, INT8 | {"calibration": 3}, TypeError, "must be an iterable"),
        (list, INT8 | {"calibration": [(torch.ones(3, 6), 1)]}, TypeError, r"\[0\] must .*tuple"),
        (list, INT8 | {"calibration": [torch.ones(3, 1, 5)]}, ValueError, r"\[T, B, 6\]"),
        (list, INT8 | {"calibration": [torch.ones(3, 6) / 0]}, ValueError, "must be finite"),
    ],
)
def test_refusals(path, make_last, options, error, message):
    with pytest.raises(error, match=message):
        to_tflite([svdf(), make_last()], path, **options)


def test_int8_refuses_weights_that_are_not_finite(path):
    with pytest.raises(ValueError, match="'0/weights_time' must be finite"):
        to_tflite(not_finite(), path, **INT8)
