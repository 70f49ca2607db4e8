"""torch.compile gives one graph for all sizes, and never a stale step."""

import pytest
import torch
from steps import Cell, assert_near, gallery, loop, with_gradients
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from torch_ext.nn import Recurrent, StepError

pytestmark = pytest.mark.usefixtures("fresh_compiler")
SLOPE = 2.0


def assert_same(compiled, plain, module, *given, **options):
    sources = given, list(module.parameters())
    results = [with_gradients(each(*given, **options), sources) for each in (compiled, plain)]
    assert_near(*results, 1e-5)


def frames(steps=5, batch=3):
    return torch.randn(steps, batch, 4, requires_grad=True), torch.randn(batch, 4)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_one_graph_for_all_sizes(backend):
    layer, counter = Recurrent(gallery.SLSTM(4, 8, 2)), CompileCounterWithBackend(backend)
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for steps, batch in ((5, 3), (9, 2), (2, 7)):
        x, state = frames(steps, batch)[0], layer.cell.first_state(batch)
        assert_same(compiled, layer, layer, x, state, lengths=torch.arange(batch) % steps)
    assert counter.frame_count == 1


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad * SLOPE / (1 + ctx.saved_tensors[0].abs())


class Changeable(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain, self.outer = nn.Linear(4, 4), 0.5, lambda h: h

    def forward(self, x, h):
        h = self.outer(self.linear(h) * (1 - self.gain) + x + torch.ones(len(x), 4))
        return h.tanh() if self.training else h.sin()


def test_changes_take_effect(monkeypatch):
    cell, factor = Changeable(), torch.rand(4)
    compiled = torch.compile(Recurrent(cell), backend="aot_eager", fullgraph=True, dynamic=True)
    for change in (
        lambda: None,
        lambda: setattr(cell, "gain", 0.25) or cell.linear.weight.data.mul_(2),
        cell.eval,
        lambda: cell.linear.register_forward_hook(lambda _, x, y: y * 2),
        lambda: setattr(cell, "outer", lambda h: Spike.apply(h) * factor),
        lambda: monkeypatch.setitem(globals(), "SLOPE", 3.0) or factor.add_(1),
    ):
        change()
        assert_same(compiled, lambda *given: loop(cell, *given), cell, *frames())


def test_what_the_compiled_code_sets_on_the_cell():
    cell = Cell(lambda c, x, h: (x + h * c.context * c.gain).tanh())
    layer = Recurrent(cell)

    def model(x, h, gain):
        cell.context, cell.gain = x.mean((0, 1)), gain
        return layer(x, h)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for gain in (0.5, 0.7, 0.9):
        assert_same(compiled, model, cell, *frames(), gain)


def test_attributes_that_a_step_writes_and_jagged_input():
    def step(c, x, h):
        c.membrane = x + h @ c.w
        return c.membrane.tanh()

    layer = Recurrent(Cell(step, w=(4, 4), membrane=torch.zeros(1)))
    before, offsets = layer.cell.membrane, torch.tensor([0, 2, 2, 7])

    def model(values, h):
        y, h = layer(torch.nested.nested_tensor_from_jagged(values, offsets), h)
        return y.values(), h

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same(compiled, model, layer, torch.randn(7, 4, requires_grad=True), torch.randn(3, 4))
    assert layer.cell.membrane is before


def test_a_step_that_dynamo_cannot_trace_runs_outside_the_graph():
    layer = Recurrent(Cell(lambda c, x, h: c.gru(x[None], h[None])[1][0], gru=nn.GRU(4, 4)))
    assert_same(torch.compile(layer, backend="eager"), layer, layer, *frames())


def test_a_cell_that_is_compiled_itself():
    cell, given = gallery.MinGRU(4, 4), frames()
    layer = Recurrent(torch.compile(cell, backend="eager", fullgraph=True))
    for _ in "12":
        assert_same(layer, lambda *given: loop(cell, *given), cell, *given)


def test_a_refusal_names_the_line():
    layer = Recurrent(Cell(lambda c, x, h: x + h / len(h)))
    with pytest.raises(StepError, match=r"(?s)batch size.*h / len\(h\)"):
        torch.compile(layer, backend="eager")(*frames())
