"""A step that a program would not equal is refused, with its line, and is left as it was."""

import copy
import inspect
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from steps import Cell
from torch import nn
from torch.testing import assert_close

from torch_ext.nn import Recurrent, StepError


def counts(c, x, h):
    c.calls += 1
    return h + x


def remembers(c, x, h):
    h = h + c.last  # refused
    c.last = x
    return h


def caches_a_mask(c, x, h):
    if c.mask is None or c.mask.shape != h.shape:  # refused
        c.mask = torch.rand_like(h)
    return h * c.mask + x


def decays(c, x, h):
    c.buffer = c.buffer * 0.9
    return h * c.buffer + x


def logs(c, x, h):
    c.log.append(h + x)
    return h


def leaks(c, x, h, kept={}):  # noqa: B006
    kept["gate"] = x.sigmoid()  # refused
    return h + x


def alternates(c, x, h, turns=[0]):  # noqa: B006
    turns[0] += 1
    return h + x * turns[0]  # refused


def overwrites(c, x, h):
    y = (x + h).sigmoid()  # refused
    y += 1
    return y


def changes_an_operand(c, x, h):
    w = c.w.clone()
    h = h @ w
    w.mul_(2)  # refused
    return h @ w


def swallows_errors(c, x, h):
    try:
        return h * x.sum().item()  # refused
    except Exception:
        return h


class ClipsItsSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, v):
        return x + v

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.sum(0).clamp(-1, 1)


class ClipsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w):
        return w.sign()

    @staticmethod
    def backward(ctx, grad):
        return F.hardtanh(grad)


def hooks_a_weight(c, x, h):
    w = c.w.tanh()
    w.register_hook(F.hardtanh)  # refused
    return h @ w


def binarises(c, x, h):
    y = h + x
    y.data = y.data.sign()  # refused
    return y


def shrinks_a_weight(c, x, h):
    c.w.data = c.w.data * 0.9  # refused
    return h @ c.w


class Clock:
    ticks = 0


def ticks(c, x, h):
    c.clock.ticks += 1
    return h + x if c.clock.ticks % 8 else x


MIXES, BATCH, VALUE = "mixes the sequences", "depends on the batch size", "value in Python"
STATE, SHARED = "outside `state`", "shared tensor in place"
REFUSED = {
    "mean over the batch": (lambda c, x, h: h + x.mean(0), MIXES),
    "sum of everything": (lambda c, x, h: h / x.sum(), MIXES),
    "first row": (lambda c, x, h: h + x[0], MIXES),
    "shifted rows": (lambda c, x, h: h + x.roll(1, 0), MIXES),
    "reversed rows": (lambda c, x, h: h.flip(0), MIXES),
    "attention across the batch": (lambda c, x, h: (h @ x.T) @ x, MIXES),
    "covariance": (lambda c, x, h: h @ (x.T @ x), MIXES),
    "a view across rows": (lambda c, x, h: h + x.T.reshape(h.shape), MIXES),
    "softmax over the batch": (lambda c, x, h: h.softmax(0), MIXES),
    "cumsum over the batch": (lambda c, x, h: h.cumsum(0), MIXES),
    "batch norm": (lambda c, x, h: F.batch_norm(h, c.buffer, c.buffer, training=True), MIXES),
    "a clipped sum in backward": (lambda c, x, h: ClipsItsSum.apply(h, c.v), MIXES),
    "a weight's clipped gradient": (lambda c, x, h: h @ ClipsItsGradient.apply(c.w), "not linear"),
    "a hook on a computed weight": (hooks_a_weight, "hooks the gradient"),
    "divides by the batch": (lambda c, x, h: h / len(x), BATCH),
    "scales by the batch": (lambda c, x, h: h * x.shape[0] ** -0.5, BATCH),
    "branches on the batch": (lambda c, x, h: h if x.shape[0] > 16 else -h, BATCH),
    "a batch of one": (lambda c, x, h: -h if x.size(0) == 1 else h, BATCH),
    "a length of one": (lambda c, x, h: -h if len(x) == 1 else h.tanh(), BATCH),
    "a great length": (lambda c, x, h: h * (2.5 if len(x) > 500 else 0.5), BATCH),
    "an even batch": (lambda c, x, h: -h if x.size(0) % 2 else h.tanh(), BATCH),
    "few elements": (lambda c, x, h: -h if x.numel() == 4 else h.tanh(), BATCH),
    "the later rows": (lambda c, x, h: torch.cat([h[:64], -h[64:]]), BATCH),
    "a great length, with a custom gradient": (
        lambda c, x, h: ClipsItsGradient.apply(h) * (2.5 if len(x) > 500 else 0.5),
        BATCH,
    ),
    "row numbers": (lambda c, x, h: h + torch.arange(len(x))[:, None], BATCH),
    "rolls by the batch": (lambda c, x, h: h.roll(len(x), 1), BATCH),
    "if": (lambda c, x, h: h if (x > 0).any() else -h, VALUE),
    "item": (lambda c, x, h: h * x[0, 0].item(), VALUE),
    "tolist": (lambda c, x, h: h * len(x.tolist()), VALUE),
    "numpy": (lambda c, x, h: h + torch.from_numpy(x.detach().numpy()), VALUE),
    "a mask": (lambda c, x, h: h + x[x > 0].sum(), VALUE),
    "an error that is caught": (swallows_errors, VALUE),
    "a counter": (counts, "attribute calls"),
    "a tensor in an attribute": (remembers, STATE),
    "a cached mask": (caches_a_mask, STATE),
    "a decaying buffer": (decays, STATE),
    "a counter in an object": (ticks, "attribute clock"),
    "new data": (binarises, "assigns to a tensor's `data`"),
    "a weight's new data": (shrinks_a_weight, SHARED),
    "a log": (logs, "attribute log"),
    "a value that leaks": (leaks, STATE),
    "a counter elsewhere": (alternates, "something else each time"),
    "a buffer in place": (lambda c, x, h: h + c.buffer.add_(1), SHARED),
    "a buffer from the batch": (lambda c, x, h: h + c.buffer.copy_(x[0]), SHARED),
    "an operand in place": (changes_an_operand, SHARED),
    "what backward needs in place": (overwrites, "its backward needs"),
    "shared noise": (lambda c, x, h: h + torch.randn(4), "noise that all sequences would share"),
    "weight dropout": (lambda c, x, h: h @ F.dropout(c.w, 0.5), "noise that all sequences"),
    "own generator": (
        lambda c, x, h: h + torch.randn(h.shape, generator=torch.Generator()),
        "generator",
    ),
    "python's random": (lambda c, x, h: h if random.random() < 2 else x, "in Python or NumPy"),
    "numpy's random": (lambda c, x, h: h if numpy.random.rand() < 2 else x, "in Python or NumPy"),
    "an operation that we lack": (lambda c, x, h: h.lgamma(), "uses lgamma, which is not fused"),
    "interpolation": (lambda c, x, h: F.interpolate(h[:, None], 4)[:, 0], "uses upsample"),
    "instance norm": (lambda c, x, h: F.instance_norm(h[:, None])[:, 0], "is not fused"),
    "vmap": (lambda c, x, h: torch.vmap(torch.tanh)(h), "torch.func"),
    "sort": (lambda c, x, h: h.sort(1).values, "uses sort"),
    "a lazy module": (lambda c, x, h: c.lazy(h), "not initialised"),
    "another state shape": (lambda c, x, h: torch.cat([h, x], 1), r"\[B, 4\] as state.*\[B, 8\]"),
    "another state dtype": (lambda c, x, h: h.double(), "returns torch.float64"),
    "another structure": (lambda c, x, h: (h, h, h), r"returns \(tensor, tensor, tensor\)"),
    "an output without a batch": (
        lambda c, x, h: (c.v.sum(), h),
        r"returns torch.float32 \[\] as output",
    ),
}
# These show only once the step has returned, so they name the cell's forward.
WITHOUT_A_LINE = {
    "a weight's clipped gradient",
    "a counter in an object",
    *("a counter", "a decaying buffer", "a log", "python's random", "numpy's random"),
    *("another state shape", "another state dtype", "another structure"),
    *("an output without a batch", "a clipped sum in backward", "a lazy module"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    step, message = REFUSED[name]
    cell = Cell(step, w=(4, 4), v=(4,), buffer=torch.ones(4), calls=0, last=0, mask=None, log=[])
    cell.clock = Clock()
    before, generator = copy.deepcopy(cell.state_dict()), torch.get_rng_state()
    if name == "a lazy module":
        cell.lazy = nn.LazyLinear(4)
    for _ in "12":
        with pytest.raises(StepError, match=message) as caught:
            Recurrent(cell)(torch.ones(3, 2, 4), torch.ones(2, 4, requires_grad=True))
    assert_close({key: getattr(cell, key) for key in before}, before)
    assert (cell.calls, cell.last, cell.mask, cell.log, cell.clock.ticks) == (0, 0, None, [], 0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert 'File "' in str(caught.value)
    if name not in WITHOUT_A_LINE:
        lines, first = inspect.getsourcelines(step)
        line = first + next((i for i, text in enumerate(lines) if "# refused" in text), 0)
        assert f'File "{__file__}", line {line}\n' in str(caught.value)


def test_the_batch_size_is_not_taken_for_another_cell_s_number():
    x, h = torch.ones(3, 2, 4), torch.ones(2, 4)
    Recurrent(Cell(lambda c, x, h: h.cos() / 3))(x, h)  # the recording's batch has three rows
    with pytest.raises(StepError, match=BATCH):
        Recurrent(Cell(lambda c, x, h: h.cos() / len(x)))(x, h)


def test_a_branch_for_one_batch_size_is_refused_when_that_comes():
    layer = Recurrent(Cell(lambda c, x, h: -h if len(x) == 12 else h.sin()))
    layer(torch.ones(3, 4, 4), torch.ones(4, 4))
    for _ in "12":
        with pytest.raises(StepError, match=BATCH):
            layer(torch.ones(3, 12, 4), torch.ones(12, 4))


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_scripted_part_is_refused():
    cell = Cell(lambda c, x, h: c.part(h), part=torch.jit.script(nn.Linear(4, 4)))
    with pytest.raises(StepError, match="calls TorchScript"):
        Recurrent(cell)(torch.ones(3, 2, 4), torch.ones(2, 4))


def test_a_product_of_wrong_sizes_names_them():
    with pytest.raises(RuntimeError, match="mat1 has 4 columns, and mat2 has 5 rows"):
        Recurrent(Cell(lambda c, x, h: h @ c.w, w=(5, 4)))(torch.ones(3, 2, 4), torch.ones(2, 4))


def test_a_hook_that_starts_to_keep_values_is_refused():
    layer, kept = Recurrent(Cell(lambda c, x, h: c.linear(h), linear=nn.Linear(4, 4))), []
    layer(torch.ones(3, 2, 4), torch.ones(2, 4))
    layer.cell.linear.register_forward_hook(lambda module, x, y: kept.append(y))
    with pytest.raises(StepError, match=STATE):
        layer(torch.ones(3, 2, 4), torch.ones(2, 4))


def test_no_second_derivative_through_a_custom_gradient():
    def step(c, x, h):
        h = (h + x).tanh()
        h.register_hook(lambda grad: grad * 2)
        return h

    x = torch.ones(3, 2, 4, requires_grad=True)
    y, _ = Recurrent(Cell(step))(x, torch.ones(2, 4))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("step", "value", "message"),
    [
        (lambda c, x, h: h + F.embedding(x, c.w), 4, "index .* out of range"),
        (lambda c, x, h: h + F.embedding(x, c.w), -1, "index .* out of range"),
        (lambda c, x, h: h + F.one_hot(x, 4), 4, "index .* out of range"),
        (lambda c, x, h: h + x[:, None] % 2, 2**24 + 1, "too large"),
        (lambda c, x, h: h + (x * x)[:, None] % 2, 4097, "too large"),
        (lambda c, x, h: h + (x.to(torch.uint8) + 255)[:, None], 1, "overflows its dtype"),
        (lambda c, x, h: h + (5 // (x - 1))[:, None], 1, "overflows its dtype"),
        (lambda c, x, h: h + (h * x[:, None]).multinomial(1), 0, "probabilities"),
        (lambda c, x, h: h.scatter(1, x[:, None].expand(-1, 2), h), 1, "two values to one place"),
    ],
)
def test_values_that_a_step_cannot_take(step, value, message):
    with pytest.raises(RuntimeError, match=message):
        Recurrent(Cell(step, w=(4, 4)))(torch.full((3, 2), value), torch.ones(2, 4))
