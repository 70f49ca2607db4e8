"""A frozen `Recurrent` is its model, and its stream is the layer."""

import copy
import gc
import io
import pickle
import weakref
from types import SimpleNamespace

import numpy
import pytest
import torch
from steps import Cell, gallery, loop, tree_leaves, tree_map
from torch.nn import LayerNorm, Linear
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence

from torch_ext import freeze, nn
from torch_ext.nn import Recurrent

ERRORS = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.int8: 4e-2}
GAIN = 1.0


def assert_near(got, want, dtype=torch.float32):
    got, want = (torch.cat([x.flatten() for x in tree_leaves(each)]) for each in (got, want))
    assert (got - want).norm() <= ERRORS[dtype] * want.norm()


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def frame_by_frame(stream, x):
    return torch.stack([stream(frame) for frame in x]), stream.state


@pytest.mark.parametrize("name", gallery.CELLS)
def test_the_gallery_in_every_dtype(name):
    cell, x = gallery.CELLS[name](6, 20).eval(), torch.randn(4, 3, 6)
    state = tree_map(torch.rand_like, cell.first_state(3))
    # A sampled class would turn a rounding into a large error.
    for dtype in [torch.float32] if isinstance(cell, gallery.RSSM) else ERRORS:
        frozen = freeze(Recurrent(cell), dtype)
        assert_near(frozen(x, state), loop(cell, x, state), dtype)
        stream = frozen.stream(3, state)
        assert_equal((stream.run(x), stream.state), frozen(x, state))


class Step(torch.nn.Module):
    def __init__(self, size=8):
        super().__init__()
        self.inner, self.norm = parametrizations.weight_norm(Linear(6, size)), LayerNorm(size)
        self.raw = torch.nn.Parameter(torch.randn(size, size) / size)
        self.register_buffer("saved", torch.rand(size))
        self.loose, self.scale, self.options = torch.ones(size), 1.0, SimpleNamespace(shift=0.0)
        self.array = numpy.ones(1)
        self.drop = torch.nn.Dropout(0.5)

    def forward(self, x, h):
        new = self.norm(self.inner(x)) * self.scale + h @ self.raw.tanh() + self.saved + self.loose
        return self.drop(torch.tanh(new * GAIN * float(self.array[0]) + self.options.shift))


def problem(**options):
    return Recurrent(Step(), **options), torch.randn(5, 3, 6), torch.rand(3, 8)


def test_every_option_and_form():
    layer, x, h = problem(reverse=True, batch_first=True)
    frozen, x = freeze(layer), x.transpose(0, 1)
    options = {"lengths": [5, 0, 2], "reset": torch.rand(3, 5) < 0.4, "reset_state": -h}
    assert_near(frozen(x, h, **options), layer.eval()(x, h, **options))
    packed = pack_padded_sequence(x, [2, 5, 3], batch_first=True, enforce_sorted=False)
    got, want = frozen(packed, h), layer(packed, h)
    assert_near((got[0].data, got[1]), (want[0].data, want[1]))
    with torch.autocast("cpu"):
        half = frozen(x.bfloat16(), h)
    assert_equal(half, frozen(x.bfloat16().float(), h))
    assert "loop" in frozen.explain(x, h)
    with pytest.raises(ValueError, match="reverse=True cannot stream"):
        frozen.stream(3, h)


def test_a_whole_model_in_one_step():
    def step(cell, x, state):
        window = torch.cat([state["past"], cell.norm(cell.front(x))[..., None]], 2)
        y, memory = cell.svdf.step(cell.conv(window)[..., 0], state["memory"])
        y, h = cell.gru(y[None], state["h"].transpose(0, 1))
        pair = cell.lstm(y[0], state["pair"])
        new = {"past": window[..., 1:], "memory": memory, "h": h.transpose(0, 1), "pair": pair}
        return x * cell.mask(pair[0]).sigmoid(), new

    parts = {"front": Linear(6, 8), "norm": LayerNorm(8), "conv": torch.nn.Conv1d(8, 8, 4)}
    parts |= {"svdf": nn.SVDF(8, 8, 2, rank=2), "gru": torch.nn.GRU(8, 20, 2, dropout=0.5)}
    cell = Cell(step, **parts, lstm=torch.nn.LSTMCell(20, 8), mask=Linear(8, 6))
    state = {"past": torch.rand(2, 8, 3), "memory": torch.zeros(2, 32), "h": torch.rand(2, 2, 20)}
    state, x = state | {"pair": tuple(torch.rand(2, 2, 8))}, torch.randn(5, 2, 6)
    for dtype in ERRORS:
        stream = freeze(Recurrent(cell), dtype).stream(2, state)
        assert_near(frame_by_frame(stream, x), loop(cell.eval(), x, state), dtype)


def test_narrow_products_are_narrow():
    """Also those of a bare parameter, which only a call shows to be a matrix."""
    layer = Recurrent(Cell(lambda cell, x, h: x @ cell.w + 0 * h, w=(40, 8)))
    x, h = torch.randn(2, 3, 40), torch.zeros(3, 8)
    rounded = x.bfloat16().float() @ layer.cell.w.bfloat16().float()
    assert_near(freeze(layer, torch.bfloat16)(x, h)[0], rounded)
    linear = Linear(40, 8, bias=False)
    linear.weight.data = layer.cell.w.T
    assert_equal(freeze(layer, torch.int8)(x, h)[0], freeze(linear, linear=torch.int8)(x))


def test_saving_and_loading():
    (layer, x, h), dtype = problem(), torch.int8
    frozen, other = freeze(layer, dtype), freeze(Recurrent(Step()), dtype)
    stream, want = other.stream(3, h), frozen(x, h)
    stream(x[0])
    assert frozen.state_dict()["cell.inner.weight"].dtype == dtype
    other.load_state_dict(frozen.state_dict())
    stream.reset()
    assert_equal(frame_by_frame(stream, x), want)
    with torch.inference_mode():
        again = pickle.loads(pickle.dumps(frozen))
    for each in (other, again, copy.deepcopy(frozen).share_memory()):
        assert_equal(each(x, h), want)
    assert_near(freeze(frozen)(x, h), want, dtype)


CHANGES = {
    "attribute": lambda cell, _: setattr(cell, "scale", 3.0),
    "nested": lambda cell, _: setattr(cell.options, "shift", 0.5),
    "part": lambda cell, _: setattr(cell.norm, "eps", 2.0),
    "tensor": lambda cell, _: cell.loose.data.mul_(-1),
    "array": lambda cell, _: cell.array.fill(0.2),
    "child": lambda cell, _: cell.add_module("drop", torch.nn.ReLU()),
    "hook": lambda cell, _: cell.inner.register_forward_hook(lambda _, __, y: -y),
    "global": lambda _, patch: patch.setitem(globals(), "GAIN", 0.3),
    "class": lambda _, patch: patch.setattr(Step, "forward", lambda self, x, h: h * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(change, monkeypatch):
    layer, x, h = problem()
    frozen = freeze(layer)
    stream, before = frozen.stream(3, h), frozen(x, h)
    assert_equal(frame_by_frame(stream, x), before)
    for each in (layer, frozen):
        CHANGES[change](each.cell, monkeypatch)
    stream.reset()
    want = loop(layer.cell.eval(), x, h)
    assert not torch.allclose(want[0], before[0], atol=1e-2)
    assert_near(frame_by_frame(stream, x), want)
    assert_near(frozen(x, h), want)


class Settings:
    gain = 1.0


class Amplify(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h * GAIN


@pytest.mark.parametrize(
    "step",
    [
        lambda c, x, h: torch.cat([part * GAIN for part in h.chunk(2, 1)], 1),
        lambda c, x, h: h * Settings.gain,
        lambda c, x, h: h * c.settings.gain,
        lambda c, x, h: Amplify.apply(h),
    ],
)
def test_a_change_in_inner_code_or_a_class_takes_effect(step, monkeypatch):
    frozen, x = freeze(Recurrent(Cell(step, settings=Settings()))), torch.ones(1, 2, 4)
    assert_equal(frozen(x, x[0])[0], x)
    monkeypatch.setitem(globals(), "GAIN", 0.5)
    monkeypatch.setattr(Settings, "gain", 0.5)
    assert_equal(frozen(x, x[0])[0], x / 2)


def test_a_stream_without_outputs():
    x = torch.ones(3, 2, 4)
    stream = freeze(Recurrent(Cell(lambda c, x, h: (None, h + x)))).stream(2, x[0])
    assert stream(x[0]) is stream.run(x) is None
    assert_equal(stream.state, x[0] * 5)


def test_a_container_that_replaced_an_equal_one_is_followed():
    layer, x, h = problem()
    frozen = freeze(layer)
    for cell in (layer.cell, frozen.cell):
        frozen(x, h)
        cell.options = copy.copy(cell.options)
        frozen(x, h)
        cell.options.shift = 0.5
    assert_near(frozen(x, h), loop(layer.cell.eval(), x, h))


def test_an_edit_of_a_weight_is_refused():
    layer, x, h = problem()
    frozen = freeze(layer)
    cell, stream, want = frozen.cell, frozen.stream(3, h), frozen(x, h)
    for weight in (cell.raw, cell.saved, cell.norm.weight, cell.inner.weight):
        with pytest.raises(RuntimeError, match="cannot be written"):
            weight.data.zero_()
    layer.cell.raw.data.zero_()
    assert_equal(frame_by_frame(stream, x), want)
    assert_near(loop(cell, x, h), want)
    cell.norm._parameters["bias"] = torch.nn.Parameter(torch.ones(8))
    for call in (lambda: stream(x[0]), lambda: frozen(x, h)):
        with pytest.raises(RuntimeError, match="bias was replaced"):
            call()


def test_a_frame_does_not_call_the_cell():
    layer, x, h = problem()
    calls = []
    stream = freeze(layer).stream(3, h)
    stream._layer.cell.register_forward_hook(lambda *_: calls.append(1))
    stream(x[0])
    count = len(calls)
    freeze(nn.GRU(2, 2)).eval()
    stream.run(x), frame_by_frame(stream, x)
    assert len(calls) == count


def test_trees_integers_constants_and_a_bad_index():
    def step(cell, x, state):
        h = (cell.embed(x["token"]) + x["grid"].sum(1) + state["h"] * state["key"]).tanh()
        new = {"h": h, "key": state["key"], "count": state["count"] + 1}
        return (h.view(-1, 2, 2), h > 0), new

    cell = Cell(step, embed=torch.nn.Embedding(7, 4))
    x = {"token": torch.randint(7, (4, 3)), "grid": torch.randn(4, 3, 2, 4)}
    state = {"h": torch.rand(3, 4), "key": torch.rand(3, 4), "count": torch.arange(3)}
    stream, want = freeze(Recurrent(cell)).stream(state=state), loop(cell, x, state)
    torch.testing.assert_close(
        stream(tree_map(lambda each: each[0], x)), tree_map(lambda each: each[0], want[0])
    )
    with pytest.raises(RuntimeError, match="out of range"):
        stream.run(x | {"token": x["token"] + torch.tensor([0, 7, 0])})
    rest = stream.run(tree_map(lambda each: each[1:], x))
    torch.testing.assert_close((rest, stream.state), (tree_map(lambda y: y[1:], want[0]), want[1]))


def test_noise_is_fresh_and_follows_the_seed():
    layer = Recurrent(Cell(lambda _, x, h: torch.rand_like(h) + 0 * x))
    stream, x = freeze(layer).stream(state=torch.zeros(2, 4)), torch.zeros(2, 4)
    torch.manual_seed(1)
    first, second = stream(x), stream(x)
    torch.manual_seed(1)
    assert torch.equal(stream(x), first) and not torch.equal(first, second)


@pytest.mark.parametrize("batch", [1, 24])
def test_several_threads_give_the_same_bits(batch):
    frozen = freeze(Recurrent(gallery.PlainLSTM(512, 512)), torch.bfloat16)
    x, state = torch.randn(3, batch, 512), frozen.cell.first_state(batch)
    stream, before, results = frozen.stream(batch, state), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            stream.reset()
            results.append(frame_by_frame(stream, x))
    finally:
        torch.set_num_threads(before)
    assert_equal(results[0], results[1])
    assert_equal(results[0], frozen(x, state))


def test_refusals():
    layer, x, h = problem()
    frozen = freeze(layer)
    with pytest.raises(RuntimeError, match="no gradient"):
        frozen(x, h.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="inputs must be float32"):
        frozen(x.double(), h)
    with pytest.raises(TypeError, match="needs `state`"):
        frozen.stream(3)
    stream = frozen.stream(3, h)
    stream(x[0])
    frozen.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="give them to its cell"):
        stream(x[0])


def test_a_compiled_caller_gets_the_same(fresh_compiler):
    layer, x, h = problem()
    frozen = freeze(layer)
    stream, want = frozen.stream(3, h), frozen(x, h)
    assert_equal(torch.compile(lambda x: frozen(x + 0, h), backend="eager")(x), want)
    step = torch.compile(lambda frame: stream(frame + 0), backend="eager")
    assert_equal(torch.stack([step(frame) for frame in x]), want[0])


def test_export_with_any_length():
    layer, x, h = problem()
    layer.cell.rest = torch.nn.GRUCell(8, 8)
    layer.cell.register_forward_hook(lambda cell, _, new: cell.rest(new))
    frozen, longer = freeze(layer, torch.int8), torch.randn(9, 3, 6)
    program = torch.export.export(frozen, (x, h), dynamic_shapes=({0: torch.export.Dim("T")}, None))
    torch.export.save(program, file := io.BytesIO())
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_equal(module(longer, h), frozen(longer, h))
    with pytest.raises(RuntimeError, match="no gradient"):
        module(longer.clone().requires_grad_(), h)[0].sum().backward()
    module.load_state_dict({key: -value for key, value in module.state_dict().items()})
    with pytest.raises(RuntimeError, match="export that again"):
        module(longer, h)


def test_a_stream_frees_its_memory():
    layer, x, h = problem()
    stream = freeze(layer).stream(3, h)
    stream(x[0])
    held = weakref.ref(stream._states[0]), weakref.ref(stream._program.matrices[0])
    del stream
    gc.collect(), gc.collect()
    assert [each() for each in held] == [None, None]


def test_the_op_checks_its_matrices():
    layer, x, h = problem()
    frozen = freeze(layer)
    frozen(x, h)
    (program,) = frozen._programs.values()
    rest = program.step.program, [x], [h], [], program.statics, [None]
    for matrices in (program.matrices[:1], program.matrices[::-1], [h, h]):
        with pytest.raises(RuntimeError, match="matri"):
            torch.ops.torch_ext._recurrent_frozen(0, matrices, *rest)
