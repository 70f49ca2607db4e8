"""Exported programs, with our ops replaced by torch's."""

import subprocess
import sys

import pytest
import torch
from layers import floats, make_layer, packed, random, with_gradients
from torch.export import Dim
from torch.nn.utils.rnn import PackedSequence
from torch.testing import assert_close

import torch_ext
from torch_ext._ops import movement


class Calls(torch.nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, *args):
        return floats(self.function(self.layer, *args))


def decomposed(model, args, shapes=None):
    program = torch.export.export(model, args, dynamic_shapes=shapes and {"args": shapes})
    assert "torch_ext" in program.graph_module.code
    program = program.run_decompositions(torch_ext.decompositions())
    assert not any(
        "torch_ext" in getattr(each, "code", "") for each in program.graph_module.modules()
    )
    return program


def ragged(layer, x, lengths, reset):
    return layer(x, lengths=lengths, reset=reset)


def batch(size, steps):
    lengths = torch.tensor([steps, 0, 1, 2][:size])
    return random(size, steps, 3), lengths, torch.rand(size, steps) < 0.3


@pytest.mark.parametrize("kind", ["gru", "rnn"])
def test_fixed_sizes_give_aten_ops_that_train(kind):
    model = Calls(ragged, make_layer(kind).eval())
    program = decomposed(model, batch(3, 2))
    assert "higher_order" not in program.graph_module.code
    x, lengths, reset = batch(3, 2)
    got, want = (each(x, lengths.flip(0), reset) for each in (program.module(), model))
    assert_close(with_gradients(got, x), with_gradients(want, x))
    with pytest.raises(RuntimeError, match="lengths must lie between"):
        program.module()(x, lengths + 1, reset)


@pytest.mark.parametrize("kind", ["lstm-options", "svdf"])
def test_dynamic_sizes(kind):
    model, both = Calls(ragged, make_layer(kind).eval()), {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    program = decomposed(model, batch(2, 5), (both, {0: Dim.DYNAMIC}, both))
    args = batch(4, 7)
    assert_close(*(with_gradients(each(*args), args[0]) for each in (program.module(), model)))


def test_a_cell():
    def run(cell, x):
        return cell(x, cell(x))

    model, x = Calls(run, torch_ext.nn.LSTMCell(3, 4)), torch.randn(2, 3)
    assert_close(decomposed(model, (x,)).module()(x), model(x))


def test_packed_input():
    model = Calls(lambda layer, *args: layer(PackedSequence(*args)), make_layer("gru"))
    program = decomposed(model, packed(random(3, 4, 3).detach(), [4, 2, 1])[:2])
    args = packed(random(2, 4, 3), [4, 3])[:2]
    assert_close(program.module()(*args), model(*args))


def test_masking_and_jagged_values():
    def run(layer, x, mask):
        offsets, counts = movement.mask_offsets(mask)
        values = movement.mask_pack(x, mask, offsets, None, counts.shape[0])
        weights = layer._weights(layer._layer_names[0])
        output, state = layer._op(values, weights, [None], offsets=offsets)
        return movement.mask_unpack(output, mask, offsets, None, x.new_ones(())), state

    model, x = Calls(run, make_layer("gru")), random(3, 5, 3).detach()
    program = decomposed(model, (x, torch.rand(3, 5) < 0.5))
    mask = torch.tensor([[1, 0, 1, 1, 0], [0] * 5, [0, 0, 0, 0, 1]]).bool()
    assert_close(program.module()(x, mask), model(x, mask))


def test_broadcasting():
    def run(_, x):
        wide = torch_ext.broadcast_to(x, [2, 3, 4])
        return wide.view(-1), movement.sum_to(wide, [3, 1])

    x = random(3, 1)
    assert_close(decomposed(Calls(run), (x,)).module()(x), run(None, x))


def test_a_frozen_layer_is_refused():
    model = Calls(lambda layer, x: layer(x), torch_ext.freeze(torch_ext.nn.LSTM(3, 5)))
    with pytest.raises(RuntimeError, match="export the model before freezing"):
        decomposed(model, (torch.randn(2, 2, 3),))


def test_the_file_runs_without_this_package(tmp_path):
    model, x = Calls(lambda layer, x: layer(x), make_layer("gru")), random(2, 6, 3).detach()
    program = decomposed(model, (random(2, 4, 3).detach(),), ({1: Dim.DYNAMIC},))
    torch.export.save(program, tmp_path / "program.pt2")
    torch.save((x, model(x)), tmp_path / "case.pt")
    code = """
import sys, torch
sys.modules["torch_ext"] = None
x, want = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("program.pt2").module()(x), want)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
