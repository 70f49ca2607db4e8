"""Chunks, lengths and single rows, for every kind of stream."""

import pytest
import torch
from steps import gallery, tree_leaves, tree_map

from torch_ext import freeze, nn

B = 5


def hooked():
    layer = nn.GRU(6, 19)
    layer.register_forward_hook(lambda _, __, results: (results[0] * 2, results[1]))
    return layer


def hooked_cell():
    cell = nn.LSTMCell(6, 19)
    cell.register_forward_pre_hook(lambda _, given: (given[0] * 2, *given[1:]))
    return cell


KINDS = {
    "gru": lambda: torch.nn.GRU(6, 19, 3),
    "lstm": lambda: torch.nn.LSTM(6, 19, 2, proj_size=7),
    "svdf": lambda: nn.SVDF(6, 19, 4, rank=2),
    "cell": lambda: torch.nn.LSTMCell(6, 19),
    "hooked": hooked,
    "hooked-cell": hooked_cell,
    "recurrent": lambda: nn.Recurrent(gallery.SLSTM(6, 20)),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def opened(kind, dtype=torch.float32):
    """A layer, a random first state for B rows, and the dim of those."""
    frozen = freeze(KINDS[kind](), dtype)
    like = frozen.cell.first_state(B) if kind == "recurrent" else frozen.stream(B).state
    return frozen, tree_map(torch.rand_like, like), 0 if kind == "recurrent" else -2


def rows_of(state, rows, dim):
    return tree_map(lambda each: each.index_select(dim, torch.tensor(rows)), state)


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_any_cutting_equals_frame_by_frame(kind, dtype):
    (frozen, state, _), x = opened(kind, dtype), torch.randn(12, B, 6)
    whole, cut = frozen.stream(state=state), frozen.stream(B, state)
    want, done = torch.stack([whole(frame) for frame in x]), torch.zeros(B, dtype=torch.int64)
    while done.min() < len(x):
        steps = int(torch.randint(5, ()))
        lengths = torch.randint(steps + 1, (B,)).minimum(len(x) - done)
        chunk, expected = torch.full((steps, B, 6), torch.nan), torch.zeros(steps, *want.shape[1:])
        for row, (start, length) in enumerate(zip(done, lengths, strict=True)):
            chunk[:length, row] = x[start : start + length, row]
            expected[:length, row] = want[start : start + length, row]
        assert_equal(cut.run(chunk, lengths.tolist() if steps % 2 else lengths), expected)
        done += lengths
    assert_equal(cut.state, whole.state)
    cut.reset()
    assert_equal(cut.run(x), want)


@pytest.mark.parametrize("kind", ["gru", "lstm", "svdf", "hooked", "recurrent"])
def test_a_chunk_is_the_layer_s_call(kind):
    (frozen, state, _), x, lengths = opened(kind), torch.randn(4, B, 6), [4, 0, 1, 0, 3]
    stream = frozen.stream(B, state)
    assert_equal((stream.run(x, lengths), stream.state), frozen(x, state, lengths=lengths))


@every_kind
def test_rows_come_and_go(kind):
    (frozen, state, dim), x = opened(kind), torch.randn(6, B, 6)
    stream, alone = frozen.stream(B, state), frozen.stream(1, rows_of(state, [0], dim))
    stream.run(x[:3])
    before = stream.state
    alone.state = stream.get_state(3)
    stream.set_state([-1, 0], stream.get_state([3, 1]))
    stream.reset(1)
    assert_equal(stream.get_state([4, 0, 2, 3]), rows_of(before, [3, 1, 2, 3], dim))
    assert_equal(stream.get_state(torch.arange(B) == 1), rows_of(state, [1], dim))
    assert_equal(stream.run(x[3:])[:, 4:], alone.run(x[3:, 4:]))


@every_kind
def test_one_row_is_the_first_state_of_all(kind):
    frozen, state, dim = opened(kind)
    stream = frozen.stream(3, rows_of(state, [2], dim))
    assert_equal(stream.state, rows_of(state, [2, 2, 2], dim))


@every_kind
def test_a_refusal_leaves_the_state(kind):
    (frozen, state, _), x = opened(kind), torch.randn(2, B, 6)
    stream = frozen.stream(B, state)
    for error, message, call in [
        (
            RuntimeError,
            r"lengths\[1\] must lie in \[0, 2\]",
            lambda: stream.run(x, [0, 3, 0, 0, 0]),
        ),
        (RuntimeError, r"lengths\[0\] must lie in", lambda: stream.run(x, [-1] * B)),
        (RuntimeError, "one entry for each of the 5", lambda: stream.run(x, [1])),
        (ValueError, "chunk must have shape", lambda: stream.run(x[0])),
        (ValueError, "chunk must have shape", lambda: stream.run(x[:, :2])),
        (RuntimeError, "chunk must be float32", lambda: stream.run(x.double())),
        (RuntimeError, "no gradient", lambda: stream.run(x.clone().requires_grad_())),
        (TypeError, "chunk", lambda: stream.run(None)),
        (ValueError, "must have shape", lambda: stream.set_state(0, state)),
        (ValueError, "each row once", lambda: stream.set_state([2, -3], stream.get_state([0, 1]))),
        (IndexError, "rows must be", lambda: stream.get_state(B)),
        (ValueError, "must have shape", lambda: frozen.stream(2, state)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_equal(tree_leaves(stream.state), tree_leaves(state))
