"""The arguments and results that are particular to torch_ext.gru, lstm or svdf."""

import math

import pytest
import torch
from layers import FEATURES, gru_weights, jagged, lstm_weights, random, to_padded, with_gradients
from torch.testing import assert_close

from torch_ext import Activation, gru, lstm, nn, svdf

LENGTHS = [3, 0, 5]


def test_gru_takes_directml_ranks(device):
    x, h = random(5, 3, FEATURES, device=device), random(2, 3, 4, device=device)
    tensors = [x, *gru_weights(2, device=device), h, torch.tensor(LENGTHS, dtype=torch.uint32)]
    sequence, single = gru(*tensors, direction="bidirectional")
    assert (sequence.shape, single.shape) == ((5, 2, 3, 4), (2, 3, 4))
    padded = [t[(None,) * (4 - t.dim())] for t in tensors]
    assert_close(gru(*padded, direction="bidirectional"), (sequence, single[None]))
    reset = torch.rand(5, 3, device=device) < 0.4
    want = gru(*tensors, direction="bidirectional", reset=reset).sequence
    assert_close(gru(*padded, direction="bidirectional", reset=reset[None]).sequence, want)


@pytest.mark.parametrize(("wanted", "other"), [("sequence", "single"), ("single", "sequence")])
def test_gru_output_options(wanted, other, device):
    tensors = [random(5, 3, FEATURES, device=device), *gru_weights(1, device=device)]
    part, both = gru(*tensors, outputs=wanted), gru(*tensors)
    assert getattr(part, other) is None
    assert_close(with_gradients(part, tensors), with_gradients(getattr(both, wanted), tensors))


@pytest.mark.parametrize("own", [["hard_sigmoid", "relu"], []], ids=["own", "shared"])
def test_gru_directions_are_independent(own, device):
    x, weights = random(5, 3, FEATURES, device=device), gru_weights(2, device=device)
    first = ["sigmoid", Activation("elu", 0.5)]
    got = gru(x, *weights, None, LENGTHS, direction="bidirectional", activations=first + own)
    for d, (direction, pair) in enumerate([("forward", first), ("backward", own or first)]):
        alone = [weight[d, None] for weight in weights]
        want = gru(x, *alone, None, LENGTHS, direction=direction, activations=pair)
        assert_close((got.sequence[:, d, None], got.single[d, None]), want)


def test_gru_layouts(device):
    x, weights = random(3, 5, FEATURES, device=device), gru_weights(2, device=device)
    shared = {"direction": "bidirectional"}
    sequence, single = gru(x.transpose(0, 1), *weights, None, LENGTHS, **shared)
    want = sequence.permute(2, 0, 1, 3), single
    assert_close(gru(x, *weights, None, LENGTHS, batch_first=True, **shared), want)
    nested, single = gru(jagged(x, LENGTHS), *weights, **shared)
    assert_close((to_padded(nested, 5), single), want)


@pytest.mark.parametrize(
    "backward_sizes", [{}, {"cells": 5, "outputs": 2}, {"coupled": True}], ids=str
)
@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("states", [0, 1, 2])
def test_lstm_directions_are_independent(backward_sizes, merge, states, device):
    x = random(5, 3, FEATURES, device=device)
    weights = lstm_weights(device=device), lstm_weights(**backward_sizes, device=device)
    f, b = (
        lstm(x, own).forward_state if index < states else None for index, own in enumerate(weights)
    )
    sets = ["sigmoid", "relu", "tanh"], ["hard_sigmoid", "tanh", "softsign"]
    shared = {"sequence_lengths": LENGTHS, "merge_outputs": merge}
    got = lstm(
        x, *weights, forward_state=f, backward_state=b, activations=sets[0] + sets[1], **shared
    )
    forward = lstm(x, weights[0], forward_state=f, activations=sets[0], **shared)
    backward = lstm(x, backward=weights[1], backward_state=b, activations=sets[1], **shared)
    assert forward.backward_state is None and backward.forward_state is None
    if merge:
        output = torch.cat([forward.output, backward.output], -1)
    else:
        assert forward.output[1] is None and backward.output[0] is None
        output = forward.output[0], backward.output[1]
    want = output, forward.forward_state, backward.backward_state
    assert_close(with_gradients(got, x, weights), with_gradients(want, x, weights))


def test_lstm_cross_linking_adds_the_aux_product(device):
    x, aux = random(5, 3, FEATURES, device=device), random(5, 3, 2, device=device)
    weights = [lstm_weights(aux=2, coupled=True, device=device) for _ in range(2)]
    identity = torch.eye(12, dtype=x.dtype, device=device)
    got = lstm(x, *weights, aux_input=aux, merge_outputs=False).output
    want = [
        lstm(x @ w.input.T + aux @ w.aux.T, **{side: w._replace(input=identity, aux=None)}).output
        for side, w in zip(("forward", "backward"), weights, strict=True)
    ]
    assert_close(with_gradients(got, x, aux, weights), with_gradients(want, x, aux, weights))


@pytest.mark.parametrize("width", [2, FEATURES])
def test_lstm_parallel_linking_feeds_aux_to_the_backward_cell(width, device):
    x, aux = random(5, 3, FEATURES, device=device), random(5, 3, width, device=device)
    forward, backward = lstm_weights(device=device), lstm_weights(features=width, device=device)
    got = lstm(x, forward, backward, aux_input=aux, merge_outputs=False).output
    want = lstm(x, forward).output, lstm(aux, backward=backward).output
    assert_close(with_gradients(got, x, aux), with_gradients(want, x, aux))


@pytest.mark.parametrize("aux_weights", [None, FEATURES], ids=["parallel", "cross"])
def test_lstm_with_jagged_aux_input(aux_weights, device):
    x, aux = (random(3, 5, FEATURES, device=device) for _ in range(2))
    weights = [lstm_weights(aux=aux_weights, device=device) for _ in range(2)]
    shared = {"batch_first": True, "merge_outputs": False}
    pair, *states = lstm(jagged(x, LENGTHS), *weights, aux_input=jagged(aux, LENGTHS), **shared)
    want = lstm(x, *weights, aux_input=aux, sequence_lengths=LENGTHS, **shared)
    assert_close(([to_padded(output, 5) for output in pair], *states), want)


def test_svdf_step_by_hand(device):
    tensors = [
        [[1, 2]],
        [[1, 0], [0, 1], [1, 1], [1, -1]],
        [[1, 2, 3], [1, 0, -1], [0, 1, 0], [2, 0, 1]],
        [0.5, -20],
        [[1, 2, 9, 3, 4, 9, 5, 6, 9, 7, 8, 9]],
    ]
    output, state = svdf(*(torch.tensor(t, device=device).float() for t in tensors), rank=2)
    assert output.tolist() == [[9.5, -1]]
    assert state.tolist() == [[2, 1, 0, 4, 2, 0, 6, 3, 0, 8, -1, 0]]


@pytest.mark.parametrize("memory", [1, 4])
def test_svdf_steps_equal_the_sequence_with_gradients_through_the_state(memory, device):
    layer = nn.SVDF(FEATURES, 5, memory, 2, activation="tanh").to(device, torch.float64)
    x, initial = random(6, 2, FEATURES, device=device), random(2, 10 * memory, device=device)
    options = {"rank": 2, "activation": "tanh"}
    want = with_gradients(svdf(x, *layer.parameters(), initial, **options), x, initial, layer)
    for step in (layer.step, lambda x, state: svdf(x, *layer.parameters(), state, **options)):
        outputs, state = [], initial
        for frame in x:
            output, state = step(frame, state)
            outputs.append(output)
        assert_close(with_gradients((torch.stack(outputs), state), x, initial, layer), want)


SELU = 1.05070102214813232421875
AT_MINUS_TWO_HALF_AND_SEVEN = {
    "identity": [-2, 0.5, 7],
    "relu": [0, 0.5, 7],
    "leaky_relu": [-0.02, 0.5, 7],
    "thresholded_relu": [0, 0, 7],
    "hard_sigmoid": [0.1, 0.6, 1],
    "scaled_tanh": [math.tanh(-1), math.tanh(0.25), math.tanh(3.5)],
    "elu": [math.expm1(-2), 0.5, 7],
    "scaled_elu": [SELU * 1.67326319217681884765625 * math.expm1(-2), SELU / 2, SELU * 7],
    "celu": [math.expm1(-2), 0.5, 7],
    "softplus": [math.log1p(math.exp(x)) for x in (-2, 0.5, 7)],
    "shrink": [-2, 0, 7],
    "relu1": [-1, 0.5, 1],
    "relu6": [0, 0.5, 6],
}


@pytest.mark.parametrize("name", AT_MINUS_TWO_HALF_AND_SEVEN)
def test_activation_defaults(name, device):
    x = torch.tensor([[-2], [0.5], [7]], dtype=torch.float64, device=device)
    for activation in (name, Activation(name)):
        output = svdf(x, x.new_ones(1, 1), x.new_ones(1, 1), activation=activation).output
        assert output[:, 0].tolist() == pytest.approx(AT_MINUS_TWO_HALF_AND_SEVEN[name], abs=1e-12)
