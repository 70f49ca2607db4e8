"""Our layers and cells, and torch.nn's, as parts of a step."""

import pytest
import torch
from steps import Cell, check
from torch import nn

import torch_ext
from torch_ext import nn as ours
from torch_ext.nn import Recurrent, StepError


def one_frame(cell, x, state):
    """The state's leaves are [B, layers, H]."""
    given = [each.transpose(0, 1).contiguous() for each in state]
    time = int(cell.layer.batch_first)
    output, new = cell.layer(x.unsqueeze(time), tuple(given) if len(given) > 1 else given[0])
    new = new if len(given) > 1 else [new]
    return output.squeeze(time), tuple(each.transpose(0, 1) for each in new)


CELLS = {
    "rnn": (lambda: ours.RNNCell(5, 6, nonlinearity="relu"), [6]),
    "gru": (lambda: ours.GRUCell(5, 6, linear_before_reset=False, clip=0.8), [6]),
    "gru, zoneout": (lambda: ours.GRUCell(5, 6, layer_norm="ba", zoneout=0.2).eval(), [6]),
    "lstm": (lambda: ours.LSTMCell(5, 6, proj_size=4, peephole=True, cell_clip=0.9), [4, 6]),
    "lstm, coupled": (lambda: ours.LSTMCell(5, 6, coupled=True, layer_norm=True), [6, 6]),
}
LAYERS = {
    "our gru": (lambda: ours.GRU(5, 6, 2, batch_first=True), [(2, 6)]),
    "our lstm": (lambda: ours.LSTM(5, 6, 2, proj_size=4, bidirectional=True), [(4, 4), (4, 6)]),
    "our rnn": (lambda: ours.RNN(5, 6, bias=False), [(1, 6)]),
}
TORCHS = {
    "gru": (lambda: nn.GRU(5, 6, 2), [(2, 6)]),
    "rnn": (lambda: nn.RNN(5, 6, nonlinearity="relu"), [(1, 6)]),
    "lstm": (lambda: nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True), [(4, 6), (4, 6)]),
    "lstm, projected": (lambda: nn.LSTM(5, 6, bias=False, proj_size=4), [(1, 4), (1, 6)]),
}


@pytest.mark.parametrize("name", CELLS)
def test_our_cells(name):
    make, widths = CELLS[name]
    state = tuple(torch.randn(2, width) for width in widths)
    check(make(), torch.randn(3, 2, 5), state if len(state) > 1 else state[0])


def check_layer(make, shapes, dtype=torch.float64):
    state = tuple(torch.randn(2, *shape) for shape in shapes)
    check(Cell(one_frame, layer=make()), torch.randn(3, 2, 5), state, dtype)


@pytest.mark.parametrize("name", LAYERS)
def test_our_layers(name):
    check_layer(*LAYERS[name])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", TORCHS)
def test_torchs_layers(name):
    check_layer(*TORCHS[name], torch.float32)
    with torch_ext.enable():
        check_layer(*TORCHS[name], torch.float32)


def test_torchs_cells_when_enabled():
    with torch_ext.enable():
        check(nn.GRUCell(5, 6), torch.randn(3, 2, 5), torch.randn(2, 6))
        check(nn.LSTMCell(5, 6), torch.randn(3, 2, 5), (torch.randn(2, 6), torch.randn(2, 6)))


@pytest.mark.parametrize("memory", [1, 4])
def test_svdf(memory):
    def whole(cell, x, state):
        output, state = cell.layer(x[None], state)
        return output[0], state

    def with_reset(cell, x, state):
        return cell.layer.step(x, state, reset=x[:, 0] > 0)

    for step in (whole, with_reset):
        cell = Cell(step, layer=ours.SVDF(5, 4, memory, rank=2))
        check(cell, torch.randn(5, 2, 5), torch.randn(2, 8 * memory))


def test_zoneout_keeps_each_state_at_its_rate():
    state = torch.randn(64, 32), torch.randn(64, 32)
    _, finals = Recurrent(ours.LSTMCell(5, 32, zoneout=(0.2, 0.7)))(torch.randn(1, 64, 5), state)
    kept = [(new == old).float().mean().item() for new, old in zip(finals, state, strict=True)]
    assert kept == pytest.approx([0.2, 0.7], abs=0.05)


def test_a_changed_option_takes_effect():
    cell, x, h = ours.GRUCell(5, 6), torch.randn(1, 2, 5), torch.randn(2, 6)
    for cell.clip in (None, 0.1, 0.2):
        torch.testing.assert_close(Recurrent(cell)(x, h)[1], cell(x[0], h))


def test_a_recurrent_layer_within_a_step_is_refused():
    cell = Cell(lambda c, x, h: c.inner(x[None], h)[1], inner=Recurrent(nn.GRUCell(5, 6)))
    with pytest.raises(StepError, match="another Recurrent layer"):
        Recurrent(cell)(torch.randn(3, 2, 5), torch.randn(2, 6))


def test_lengths_within_a_step_are_refused():
    def step(cell, x, h):
        return cell.layer(x[None], h[None], lengths=(x[:, 0] > 0).long())[1][0]

    with pytest.raises(StepError, match="several lengths"):
        Recurrent(Cell(step, layer=ours.GRU(5, 6)))(torch.randn(3, 2, 5), torch.randn(2, 6))
