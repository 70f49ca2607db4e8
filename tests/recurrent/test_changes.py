"""Whatever changes a step takes effect at the next call, and nothing else traces it again."""

import numpy
import pytest
import torch
from steps import Cell, assert_near, loop, with_gradients
from torch import nn
from torch.nn.utils import parametrize, prune

from torch_ext.nn import Recurrent
from torch_ext.program import tracing

SETTINGS = {"leak": 0.1}
SCALE = 1.0


class Surrogate(torch.autograd.Function):
    slope = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad * Surrogate.slope


class Changeable(nn.Module):
    offset = 0

    def __init__(self):
        super().__init__()
        self.linear, self.activation = nn.Linear(4, 4), nn.Tanh()
        self.other, self.gain, self.order, self.spikes = nn.Linear(4, 4), 0.5, [0, 1, 2, 3], False
        self.register_buffer("mask", torch.ones(4))
        self.outer, self.array, self.extra = lambda h: h, numpy.ones(4), torch.empty(0)

    def forward(self, x, h):
        h = self.activation(x * SCALE + self.linear(h)) * self.gain + SETTINGS["leak"] * h
        h = self.outer(h[:, self.order] * self.mask + self.offset + self.other(x))
        h = torch.cat([self.extra.expand(len(h), -1), h * h.new_tensor(self.array)], 1)[:, :4]
        h = h + Surrogate.apply(h) if self.spikes else h
        return h if self.training else h * float(self.mask.sum())


def _closure():
    factor = torch.tensor(2.0, requires_grad=True)
    return lambda h: h * factor


CHANGES = {
    "weights in place": lambda c, m: c.linear.weight.data.mul_(2),
    "a new parameter": lambda c, m: setattr(c.linear, "weight", nn.Parameter(torch.randn(4, 4))),
    "a transposed parameter": lambda c, m: setattr(c.linear.weight, "data", c.linear.weight.data.T),
    "tied weights": lambda c, m: setattr(c.other, "weight", c.linear.weight),
    "no bias": lambda c, m: setattr(c.linear, "bias", None),
    "a buffer": lambda c, m: setattr(c, "mask", torch.tensor([3.0])),
    "a float": lambda c, m: setattr(c, "gain", 0.7),
    "a float that becomes one": lambda c, m: setattr(c, "gain", 1.0),
    "a float that becomes a tensor": lambda c, m: setattr(c, "gain", torch.rand(4)),
    "a list in place": lambda c, m: c.order.reverse(),
    "an array in place": lambda c, m: c.array.fill(0.5),
    "a tensor that was empty": lambda c, m: setattr(c, "extra", torch.ones(1)),
    "a class attribute": lambda c, m: m.setattr(Changeable, "offset", 2),
    "a global": lambda c, m: m.setitem(globals(), "SCALE", 3.0),
    "a global dict": lambda c, m: m.setitem(SETTINGS, "leak", 0.4),
    "a closure": lambda c, m: setattr(c, "outer", _closure()),
    "a submodule": lambda c, m: setattr(c, "activation", nn.ELU()),
    "eval": lambda c, m: c.eval(),
    "requires_grad": lambda c, m: c.linear.requires_grad_(False),
    "a forward hook": lambda c, m: c.linear.register_forward_hook(lambda _, x, y: y * 2),
    "a pre-hook on the cell": lambda c, m: c.register_forward_pre_hook(lambda _, a: (-a[0], a[1])),
    "a hook that detaches": lambda c, m: c.linear.register_forward_hook(lambda _, x, y: y.detach()),
    "a backward hook": lambda c, m: c.activation.register_full_backward_hook(
        lambda _, g, __: (g[0] * 3,)
    ),
    "pruning": lambda c, m: prune.l1_unstructured(c.linear, "weight", 0.5),
    "a parametrization": lambda c, m: parametrize.register_parametrization(
        c.linear, "weight", nn.Tanh()
    ),
    "a custom function": lambda c, m: setattr(c, "spikes", True),
}


def assert_equals_loop(layer):
    x, h = torch.randn(3, 2, 4, requires_grad=True), torch.randn(2, 4)
    sources = x, list(layer.parameters())
    got = with_gradients(layer(x, h), sources)
    assert_near(got, with_gradients(loop(layer.cell, x, h), sources), 1e-5)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect(name, monkeypatch):
    layer = Recurrent(Changeable())
    assert_equals_loop(layer)
    CHANGES[name](layer.cell, monkeypatch)
    assert_equals_loop(layer)
    assert_equals_loop(layer)


def test_a_change_to_backward_alone_takes_effect(monkeypatch):
    layer = Recurrent(Changeable())
    layer.cell.spikes = True
    assert_equals_loop(layer)
    monkeypatch.setattr(Surrogate, "slope", 0.25)
    assert_equals_loop(layer)


def test_untying_weights_and_thawing_them_take_effect():
    layer = Recurrent(Changeable())
    layer.cell.other.weight = layer.cell.linear.weight
    assert_equals_loop(layer.requires_grad_(False))
    assert_equals_loop(layer.requires_grad_(True))
    layer.cell.other.weight = nn.Parameter(torch.randn(4, 4))
    assert_equals_loop(layer)


def test_a_tensor_that_is_closed_over_gets_its_gradient():
    base = torch.randn(4, requires_grad=True)
    cell = Cell(lambda c, x, h: h * c.context[0] + x, context=[None])
    x, h = torch.randn(3, 2, 4), torch.randn(2, 4)
    for _ in "12":
        cell.context[0] = base.sigmoid()
        got = with_gradients(Recurrent(cell)(x, h), base)
        cell.context[0] = base.sigmoid()
        assert_near(got, with_gradients(loop(cell, x, h), base), 1e-5)


def _count(monkeypatch, name):
    calls, original = [], getattr(tracing, name)
    monkeypatch.setattr(tracing, name, lambda *args: calls.append(0) or original(*args))
    return calls


def test_new_sizes_and_weights_trace_nothing(monkeypatch):
    layer = Recurrent(Changeable())
    layer(torch.randn(3, 2, 4), torch.randn(2, 4))
    recordings = _count(monkeypatch, "Recording")
    for steps, batch in ((1, 1), (50, 7)):
        nn.init.normal_(layer.cell.linear.weight)
        layer(torch.randn(steps, batch, 4), torch.randn(batch, 4), lengths=[1] * batch)
    assert not recordings


def test_annealing_a_float_makes_no_new_program(monkeypatch):
    layer = Recurrent(Changeable())
    assert_equals_loop(layer)
    lowerings = _count(monkeypatch, "lower")
    for layer.cell.gain in (0.45, 0.4):
        assert_equals_loop(layer)
    assert not lowerings


def test_an_attribute_that_a_step_sets_before_reading_is_left_as_it_was():
    def step(c, x, h):
        c.membrane, c.batch = h + x, len(x)
        return c.membrane.tanh()

    cell = Cell(step, membrane=torch.zeros(1))
    before, x, h = cell.membrane, torch.randn(3, 2, 4), torch.randn(2, 4)
    results = [Recurrent(cell)(x, h) for _ in "12"]
    assert cell.membrane is before and not hasattr(cell, "batch")
    assert_near(results, [loop(cell, x, h)] * 2, 1e-6)
