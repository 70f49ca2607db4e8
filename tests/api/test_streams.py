"""A frozen layer's stream."""

import copy
import gc

import pytest
import torch
from layers import floats

from torch_ext import freeze, nn

LAYERS = {
    "gru": lambda: torch.nn.GRU(5, 19, 3),
    "lstm": lambda: torch.nn.LSTM(5, 19, 2, proj_size=7, dropout=0.5),
    "rnn": lambda: torch.nn.RNN(5, 19, 2, nonlinearity="relu"),
    "zoneout": lambda: nn.LSTM(5, 19, 2, zoneout=(0.1, 0.4), layer_norm="ba"),
    "svdf": lambda: nn.SVDF(5, 19, 4, rank=2),
    "gru-options": lambda: nn.GRU(5, 19, linear_before_reset=False, clip=0.7),
    "lstm-options": lambda: nn.LSTM(5, 19, 2, peephole=True, layer_norm=True, coupled=True),
}
every_layer = pytest.mark.parametrize("kind", LAYERS)


def run(stream, frames):
    return torch.stack([stream(frame) for frame in frames])


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@every_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("batch", [1, 7])
def test_equals_the_whole_run(kind, dtype, batch):
    frozen, x = freeze(LAYERS[kind](), dtype), torch.randn(9, 5, batch).mT
    stream = frozen.stream(batch)
    assert_equal((run(stream, x), stream.state), frozen(x, lengths=[9] * batch))


def test_a_frame_is_the_same_with_batch_first():
    frozen, x = freeze(nn.GRU(5, 6, 2, batch_first=True)), torch.randn(3, 4, 5)
    assert_equal(run(frozen.stream(3), x.unbind(1)), frozen(x)[0].transpose(0, 1))


@every_layer
def test_the_state_is_read_and_set_by_copy(kind):
    frozen, x = freeze(LAYERS[kind]()), torch.randn(8, 2, 5)
    with torch.inference_mode():
        first, second = frozen.stream(2), frozen.stream(2)
    run(first, x[:4])
    state = first.state
    before = copy.deepcopy(state)
    second.state = state
    assert_equal(run(second, x[4:]), run(first, x[4:]))
    assert_equal(state, before)
    second.state = None
    assert_equal(run(second, x), frozen(x)[0])


@every_layer
@pytest.mark.parametrize(
    "rows", [[0, 2], [-1, 0], torch.tensor([True, False, True]), range(0, 3, 2)]
)
def test_reset_of_some_rows(kind, rows):
    frozen, x = freeze(LAYERS[kind]()), torch.randn(8, 3, 5)
    stream = frozen.stream(3)
    run(stream, x[:4])
    stream.reset([])
    stream.reset(rows)
    want = frozen(x[4:])[0]
    want[:, 1] = frozen(x)[0][4:, 1]
    assert_equal(run(stream, x[4:]), want)
    stream.reset()
    assert not any(state.any() for state in floats(stream.state))


def test_outlives_its_layer_and_follows_loaded_weights():
    layer, x = nn.LSTM(5, 6), torch.randn(4, 1, 5)
    frozen = freeze(nn.LSTM(5, 6))
    stream = frozen.stream()
    frozen.load_state_dict(layer.state_dict())
    del frozen
    gc.collect()
    assert_equal(run(stream, torch._neg_view(-x)), freeze(layer)(x)[0])


def test_takes_half_types_under_autocast():
    frozen, x = freeze(nn.GRU(5, 6)), torch.randn(4, 1, 5).bfloat16()
    stream, state = frozen.stream(), torch.randn(1, 1, 6).bfloat16()
    with torch.autocast("cpu"):
        stream.state = state
        assert_equal(run(stream, x), frozen(x, state)[0])


@pytest.mark.parametrize("setting", ["reverse", "bidirectional"])
def test_a_backward_direction_is_refused(setting):
    with pytest.raises(ValueError, match=f"{setting}=True cannot stream: .* the last frame"):
        freeze(nn.GRU(3, 4, **{setting: True})).stream()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s(torch.ones(3, 5)), r"frame must have shape \[2, 5\]"),
        (lambda s: s(torch.ones(1, 2, 5)), r"frame must have shape \[2, 5\]"),
        (lambda s: s(torch.ones(2, 5).double()), "frame must be float32"),
        (lambda s: s(torch.ones(2, 5).numpy()), "frame must be a tensor"),
        (lambda s: s(torch.ones(2, 5, requires_grad=True)), "has no gradient"),
        (lambda s: s(torch.ones(2, 5, device="meta")), "plain tensors"),
        (lambda s: setattr(s, "state", torch.ones(1, 2, 6)), "state must be a pair"),
        (lambda s: setattr(s, "state", (s.state[0] + 1, torch.ones(6))), r"state\[1\] must have"),
        (lambda s: s.reset([2]), r"rows must be indices in \[-2, 2\).* got \[2\]"),
        (lambda s: s.reset([0.5]), "rows must be indices"),
        (lambda s: s.reset("all"), "rows must be indices"),
        (lambda s: s.reset([True]), r"got a mask of shape \[1\]"),
        (copy.deepcopy, "cannot be pickled"),
        (lambda s: freeze(nn.GRU(3, 4)).stream(0), "batch_size must"),
    ],
)
def test_bad_arguments_leave_the_state(call, message):
    stream = freeze(nn.LSTM(5, 6)).stream(2)
    stream(torch.ones(2, 5))
    before = stream.state
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError), match=message):
        call(stream)
    assert_equal(stream.state, before)
