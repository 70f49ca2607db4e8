"""A frozen layer's stream."""

import copy
import gc

import pytest
import torch
from layers import floats
from torch.utils.flop_counter import FlopCounterMode

from torch_ext import freeze, nn
from torch_ext.interop._stored_inputs import store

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
    "rows",
    [[0, 2], [-1, 0], range(0, 3, 2)]
    + [torch.tensor([1, 0, 1], dtype=dtype) for dtype in (torch.bool, torch.uint8, torch.float32)],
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


class Learned(nn.LSTM):
    def __init__(self):
        super().__init__(5, 6, batch_first=True)
        self.start = torch.nn.Parameter(torch.randn(2, 1, 1, 6))

    def forward(self, input, hx=None):
        output, state = super().forward(input, hx or tuple(self.start.expand(-1, -1, 3, -1)))
        return output[..., :5] + input, state


def hooked():
    layer = nn.GRU(5, 6, batch_first=True)
    layer.register_forward_pre_hook(lambda _, args: (args[0].tanh(), *args[1:]))
    layer.register_forward_hook(lambda _, args, results: (-results[0], results[1]))
    return layer


def wrapped():
    layer = torch.nn.GRU(5, 6, batch_first=True)
    forward = layer.forward
    layer.forward = lambda input, hx=None: forward(2 * input, hx)
    return layer


def with_a_stored_state():
    layer = nn.LSTM(5, 6, batch_first=True)
    store(layer, {"initial_h": torch.randn(1, 1, 6), "initial_c": torch.randn(1, 1, 6)})
    return layer


@pytest.mark.parametrize("make", [Learned, hooked, wrapped, with_a_stored_state])
@torch.no_grad()
def test_runs_all_that_the_layer_s_call_does(make):
    layer, x = make(), torch.randn(3, 8, 5)
    stream, (want, state) = freeze(layer).stream(3), layer(x)
    torch.testing.assert_close(run(stream, x.unbind(1)), want.transpose(0, 1))
    torch.testing.assert_close(stream.state, state)
    stream.reset([0, 2])
    want[1] = layer(x, state)[0][1]
    torch.testing.assert_close(run(stream, x.unbind(1)), want.transpose(0, 1))


def test_follows_hooks_that_come_and_go():
    frozen, x = freeze(nn.GRU(5, 6)), torch.randn(3, 1, 5)
    stream, want = frozen.stream(), frozen(x)[0]
    assert_equal(stream(x[0]), want[0])
    with frozen.register_forward_hook(lambda _, args, results: (-results[0], results[1])):
        assert_equal(stream(x[1]), -want[1])
    assert_equal(stream(x[2]), want[2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda output, state: (output - output.mean(0), state), "other results than in one call"),
        (lambda output, state: (output[-1:], state), "must give 16 steps, got 1"),
        (lambda output, state: (output, 0.99 * state), "other results than in one call"),
        (lambda output, state: (output + (len(output) > 4), state), "other results than in one"),
        (lambda output, state: output, r"must return \(output, state\)"),
    ],
)
def test_a_hook_that_needs_the_whole_sequence_is_refused(change, message):
    frozen = freeze(nn.GRU(5, 6))
    stream = frozen.stream()
    frozen.register_forward_hook(lambda _, args, results: change(*results))
    for call in (frozen.stream, lambda: stream(torch.ones(1, 5))):
        with pytest.raises(ValueError, match=f"these hooks cannot stream: .*{message}"):
            call()


def test_its_products_are_counted():
    stream = freeze(nn.GRU(3, 4)).stream(2)
    with FlopCounterMode(display=False) as counter:
        stream(torch.ones(2, 3))
    assert counter.get_total_flops() == 2 * 2 * 12 * (3 + 4)


def test_stored_lengths_are_refused():
    store(layer := nn.GRU(5, 6), {"sequence_lens": torch.tensor([2])})
    with pytest.raises(ValueError, match="cannot stream: .*lengths"):
        freeze(layer).stream()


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
        (lambda s: s.reset(torch.tensor([1, 2], dtype=torch.uint8)), "only zeros and ones"),
        (lambda s: s.reset([0.0, torch.nan]), "only zeros and ones"),
        (lambda s: s.reset([1, 1]), "integers that could be either"),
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
