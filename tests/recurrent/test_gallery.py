"""The gallery's cells against their Python loops."""

import pytest
import torch
from steps import check, gallery, tree_map

pytestmark = pytest.mark.kernels


def problem(name, steps=9, batch=4, size=8):
    cell = gallery.CELLS[name](6, size).eval()
    return cell, torch.randn(steps, batch, 6), tree_map(torch.rand_like, cell.first_state(batch))


@pytest.mark.parametrize("name", gallery.CELLS)
def test_float32(name, device):
    check(*problem(name, size=20), torch.float32, device)


@pytest.mark.parametrize("name", gallery.CELLS)
def test_float64_with_every_option(name, device):
    cell, x, state = problem(name)
    options = {"lengths": [9, 0, 3, 5], "reset": torch.rand(9, 4) < 0.3, "reset_state": state}
    check(cell, x, state, device=device, reverse=True, **options)
