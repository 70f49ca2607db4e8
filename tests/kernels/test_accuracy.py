"""In float32, our results are about as close to the exact ones as torch.nn's."""

import copy

import pytest
import torch

import torch_ext

every_cell = pytest.mark.parametrize("name", ["GRU", "LSTM"])


def results(module, input, weights):
    input = input.clone().requires_grad_()
    output = module(input)[0]
    return [output, *torch.autograd.grad(output, [input, *module.parameters()], weights)]


@every_cell
@pytest.mark.parametrize("scale", [1e-3, 1, 30])
@pytest.mark.parametrize(
    ("steps", "batch", "features", "hidden"), [(300, 2, 40, 64), (30, 33, 300, 250)]
)
def test_error_is_within_four_times_torchs(name, scale, steps, batch, features, hidden, device):
    theirs = getattr(torch.nn, name)(features, hidden, bias=scale >= 1, device=device)
    input = scale * torch.randn(steps, batch, features, device=device)
    weights = torch.randn(steps, batch, hidden, device=device)
    exact = results(copy.deepcopy(theirs).double(), input.double(), weights.double())
    ours = torch_ext.convert(copy.deepcopy(theirs))
    for got, peer, want in zip(
        results(ours, input, weights), results(theirs, input, weights), exact, strict=True
    ):
        assert (got - want).norm() <= 4 * (peer - want).norm()


@every_cell
def test_nan_reaches_its_own_future_and_nothing_else(name, device):
    input = torch.randn(6, 3, 5, device=device)
    input[2, 1, 4] = torch.nan
    output = getattr(torch_ext.nn, name)(5, 20, device=device)(input)[0]
    want = torch.zeros_like(output, dtype=torch.bool)
    want[2:, 1] = True
    assert torch.equal(output.isnan(), want)
