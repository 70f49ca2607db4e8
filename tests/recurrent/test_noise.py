"""Noise in a step is fresh at each step, has the right law, and follows torch's seed."""

import math

import pytest
import torch
import torch.nn.functional as F
from steps import Cell, assert_near, cast, gallery, with_gradients
from torch import distributions

from torch_ext.nn import Recurrent

pytestmark = pytest.mark.kernels

ODDS = [0.1, 0.0, 0.6, 0.3]
# Each law's draw from ones, its mean and its variance.
LAWS = {
    "rand_like": (torch.rand_like, 0.5, 1 / 12),
    "rand": (lambda x: torch.rand(x.shape, device=x.device), 0.5, 1 / 12),
    "uniform_": (lambda x: torch.empty_like(x).uniform_(-1, 3), 1, 4 / 3),
    "randn_like": (torch.randn_like, 0, 1),
    "randn": (lambda x: torch.randn(len(x), 16, device=x.device), 0, 1),
    "normal": (lambda x: torch.normal(x, 2), 1, 4),
    "Normal": (lambda x: distributions.Normal(x, x / 2).rsample(), 1, 0.25),
    "exponential_": (lambda x: x.clone().exponential_(2), 0.5, 0.25),
    "bernoulli": (lambda x: torch.bernoulli(x * 0.3), 0.3, 0.21),
    "dropout": (lambda x: F.dropout(x, 0.2), 1, 0.25),
    "dropout of channels": (lambda x: F.dropout1d(x[..., None], 0.2)[..., 0], 1, 0.25),
    "randint": (lambda x: torch.randint(2, 6, x.shape, device=x.device), 3.5, 1.25),
    "Categorical": (
        lambda x: distributions.Categorical(x[..., None] * x.new_tensor(ODDS)).sample(),
        2.1,
        0.69,
    ),
    "gumbel_softmax": (
        lambda x: F.gumbel_softmax((x[..., None] * x.new_tensor(ODDS)).log(), hard=True).argmax(-1),
        2.1,
        0.69,
    ),
}


@pytest.mark.parametrize("name", LAWS)
def test_law(name, device):
    draw, mean, variance = LAWS[name]
    layer = Recurrent(Cell(lambda c, x, h: (torch.stack([draw(x), draw(x)], 1), h)))
    given = torch.ones(40, 25, 16, device=device), torch.zeros(25, 1, device=device)
    torch.manual_seed(3)
    first, second = layer(*given)[0], layer(*given)[0]
    torch.manual_seed(3)
    assert torch.equal(layer(*given)[0], first)
    z = (torch.stack([first, second]).double() - mean) / math.sqrt(variance)
    error = 5 / math.sqrt(z.numel() / 2)
    assert abs(z.mean()) < error and abs(z.var() - 1) < 3 * error
    for dim in range(z.dim()):  # calls, steps, sequences, draws and features
        assert abs((z * z.roll(1, dim)).mean()) < error


@pytest.mark.parametrize("reverse", [False, True])
def test_backward_sees_the_noise_of_forward(reverse, device):
    def step(c, x, h):
        h = (F.dropout(x, 0.4) + torch.randn_like(h) * h).tanh() @ c.w
        return h, h

    x, h = cast((torch.randn(5, 3, 6), torch.randn(3, 6)), torch.float64, device)
    layer = Recurrent(Cell(step, w=(6, 6)).to(x), reverse=reverse)

    def run(x, h):
        torch.manual_seed(0)
        return layer(x, h, lengths=[2, 5, 4])

    assert torch.autograd.gradcheck(run, (x, h), fast_mode=True)
    assert torch.autograd.gradgradcheck(run, (x, h), fast_mode=True)


def test_a_sampling_cell_equals_its_loop_on_the_same_samples(device, monkeypatch):
    cell = gallery.RSSM(5, 8).to(device, torch.float64)
    x, state = cast((torch.randn(6, 3, 5), cell.first_state(3)), torch.float64, device)
    sources = x, state, list(cell.parameters())
    got = Recurrent(cell)(x, state)
    samples = iter(got[0][..., 8:].detach().round().unflatten(2, cell.latents))
    monkeypatch.setattr(distributions.OneHotCategorical, "sample", lambda self: next(samples))
    want = gallery.python_loop(cell, x, state)
    assert_near(with_gradients(got, sources), with_gradients(want, sources), 1e-11)
