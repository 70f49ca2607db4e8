"""torch.export, decompositions, ONNX and TorchScript."""

import io

import pytest
import torch
from steps import Cell, assert_near, gallery, with_gradients
from torch import nn
from torch.export import Dim

import torch_ext
from torch_ext.nn import Recurrent, StepError
from torch_ext.program import op

STEPS, BATCH = Dim("steps"), Dim("batch")


class Rich(nn.Module):
    """Computed weights, tokens, a constant, one of our cells and an output of several dims."""

    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(5, 4), torch_ext.nn.GRUCell(4, 4)
        self.mix, self.decay = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4))

    def forward(self, x, state):
        (frame, token), (h, memory) = x, state
        h = self.gru(frame @ (self.mix * torch.eye(4).roll(1, 0)).T + self.embed(token), h)
        h = h * self.decay.sigmoid() + memory.softmax(-1) * self.decay.detach()
        return h.view(len(h), 2, 2), (h, memory)


class Model(nn.Module):
    def __init__(self, reverse=False):
        super().__init__()
        self.layer = Recurrent(Rich(), reverse=reverse)

    def forward(self, x, tokens, h, memory, lengths, reset):
        state = h, memory
        y, (h, _) = self.layer((x, tokens), state, lengths=lengths, reset=reset, reset_state=state)
        return y, h


def arguments(steps, batch, requires_grad=False):
    x, h, memory = (
        torch.randn(*leading, 4, requires_grad=requires_grad)
        for leading in ((steps, batch), (batch,), (batch,))
    )
    lengths, reset = torch.arange(batch) * 2 % (steps + 1), torch.rand(steps, batch) < 0.3
    return x, torch.randint(5, (steps, batch)), h, memory, lengths, reset


SHAPES = [{0: STEPS, 1: BATCH}] * 2 + [{0: BATCH}] * 3 + [{0: STEPS, 1: BATCH}]


def assert_same(module, model, given):
    results = [
        with_gradients(each(*given), (given, [p for _, p in sorted(each.named_parameters())]))
        for each in (module, model)
    ]
    assert_near(*results, 1e-5)


@pytest.fixture(scope="module")
def exported():
    """From an example that needs no gradient at all."""
    model = Model().requires_grad_(False)
    with torch.no_grad():
        program = torch.export.export(model, arguments(6, 3), dynamic_shapes=SHAPES)
    return model.requires_grad_(True), program


def test_a_saved_program_takes_any_size_and_has_every_gradient(exported):
    model, program = exported
    assert [node.target for node in program.graph.nodes].count(op.PUBLIC) == 1
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    module = torch.export.load(file).module().requires_grad_(True)
    assert_same(module, model, arguments(9, 5, True))


def test_decompositions(exported):
    model, program = exported
    plain = program.run_decompositions(torch_ext.decompositions())
    assert "torch_ext" not in plain.graph_module.code
    given = arguments(9, 5)
    with torch.no_grad():
        assert_near(plain.module()(*given), model(*given), 1e-5)


def test_onnx_is_a_scan():
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model = Model(reverse=True).eval()
    file = torch.onnx.export(model, arguments(6, 3), dynamic_shapes=SHAPES, verbose=False)
    assert [node.op_type for node in file.model_proto.graph.node].count("Scan") == 1
    session, given = runtime.InferenceSession(file.model_proto.SerializeToString()), arguments(9, 5)
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), given, strict=True)}
    assert_near([*map(torch.from_numpy, session.run(None, feed))], model(*given), 1e-5)


def test_a_surrogate_gradient_is_exported():
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, slope):
            ctx.save_for_backward(x, slope)
            return (x > 0).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            x, slope = ctx.saved_tensors
            return grad * slope / (1 + x * x), None

    cell = Cell(lambda c, x, h: Spike.apply(x + h @ c.w, c.slope.exp()), w=(4, 4), slope=(4,))
    layer, given = Recurrent(cell), (torch.randn(3, 2, 4, requires_grad=True), torch.randn(2, 4))
    module = torch.export.export(layer, given).module()
    assert_same(module, layer, given)
    with pytest.raises(RuntimeError, match="autograd.Function"):
        torch.func.grad(lambda x: module(x, given[1])[0].sum())(given[0])


def test_a_step_without_a_backward_is_exported_for_inference_alone():
    layer = Recurrent(Cell(lambda c, x, h: (x + h).sigmoid().mul_(2)))
    x, h = torch.randn(3, 2, 4), torch.randn(2, 4)
    with pytest.raises(StepError, match="in place"):
        torch.export.export(layer, (x, h))
    with torch.no_grad():
        module, want = torch.export.export(layer, (x, h)).module(), layer(x, h)
    assert_near(got := module(x.requires_grad_(), h), want, 0)
    with pytest.raises(RuntimeError, match="without its gradients"):
        got[0].sum().backward()


def test_a_value_that_is_read_in_python_is_refused():
    layer = Recurrent(Cell(lambda c, x, h: x + h * float(c.gain), gain=torch.tensor(0.5)))
    with pytest.raises(StepError, match="buffer's value"):
        torch.export.export(layer, (torch.randn(3, 2, 4), torch.randn(2, 4)))


def test_opcheck(monkeypatch):
    calls, run = [], op.run
    monkeypatch.setattr(op, "run", lambda call: calls.append(call) or run(call))
    cell = gallery.EALSTM(3, 4)
    x = torch.randn(5, 2, 3, requires_grad=True)
    got = Recurrent(cell)(x, cell.first_state(2), lengths=[5, 3])
    (call,) = calls
    assert_near(torch_ext.reference.recurrent(*call), [got[0], *got[1][:2]], 1e-5)
    leaves = [
        t if t is None else t.detach().requires_grad_(t.requires_grad) for t in call.tensors()
    ]
    torch.library.opcheck(op.PUBLIC, tuple(call.with_tensors(leaves)))


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused():
    layer, given = Recurrent(nn.GRUCell(4, 4)), (torch.randn(3, 2, 4), torch.randn(2, 4))
    for convert in (torch.jit.script, lambda layer: torch.jit.trace(layer, given)):
        with pytest.raises(RuntimeError, match="TorchScript cannot hold"):
            convert(layer)
