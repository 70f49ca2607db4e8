"""The masking and broadcasting kernels against the reference."""

import random

import pytest
import torch

from torch_ext import reference

pytestmark = pytest.mark.kernels
ops = torch.ops.torch_ext
DTYPES = [torch.bool, torch.int8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def sample(shape, dtype, device):
    values = torch.randint(0, 2 if dtype == torch.bool else 100, shape, device=device).to(dtype)
    if len(shape) > 1 and random.random() < 0.5:
        values = values.transpose(0, 1).contiguous().transpose(0, 1)
    return values


def mask_case(seed, device):
    random.seed(seed)
    torch.manual_seed(seed)
    batch, steps = random.choice([(0, 3), (3, 0), (1, 1), (4, 9), (2, 700), (300, 5)])
    mask = torch.rand(batch, steps, device=device) < random.choice([0, 0.5, 0.9, 1])
    lengths, gap = mask.sum(1), seed % 2
    offsets = torch.nn.functional.pad((lengths + gap).cumsum(0), (1, 0)) + gap
    features = random.choice([(), (3,), (2, 5), (37,), (0,)])
    return mask, offsets, lengths if gap else None, int(offsets[-1]) + gap, features


@pytest.mark.parametrize("seed", range(48))
def test_masking(seed, device):
    mask, offsets, lengths, rows, features = mask_case(seed, device)
    dtype = DTYPES[seed // 2 % len(DTYPES)]
    padded = sample((*mask.shape, *features), dtype, device)
    values = ops.mask_pack(padded, mask, offsets, lengths, rows)
    assert torch.equal(values, reference.mask_pack(padded, mask, offsets, lengths, rows))
    for padding in (None, torch.tensor(7, device=device).to(dtype)):
        args = values, mask, offsets, lengths, padding
        assert torch.equal(ops.mask_unpack(*args), reference.mask_unpack(*args))

    own_offsets, counts = ops.mask_offsets(mask)
    selected = mask.sum(1).tolist()
    assert own_offsets.diff().tolist() == selected and own_offsets[0] == 0
    assert counts.shape == (sum(selected), min(selected, default=0), max(selected, default=0), 0)


def broadcast_case(seed):
    random.seed(seed)
    rank = random.randint(0, 6)
    shape = [random.choice([1, 2, 3, 5] if rank > 3 else [1, 3, 17, 40]) for _ in range(rank)]
    return [random.choice([1, size]) for size in shape[random.randint(0, rank) // 2 :]], shape


LARGE = [
    ([1], [100_003]),
    ([3], [30_001, 3]),
    ([30_001, 1], [30_001, 3]),
    ([40_001], [3, 40_001]),
    ([3, 1, 70], [3, 601, 70]),
    ([1, 50, 1], [41, 50, 43]),
    ([90_001], [90_001]),
    ([0], [4, 0]),
    ([1, 2], [0, 2]),
]


@pytest.mark.parametrize(("small", "large"), [broadcast_case(seed) for seed in range(40)] + LARGE)
def test_broadcast_and_sum(small, large, device):
    dtype = DTYPES[sum(large) % len(DTYPES)]
    for input in (sample(small, dtype, device), sample(small, torch.float32, device)):
        assert torch.equal(ops.broadcast_to(input, large), reference.broadcast_to(input, large))
    for dtype in (torch.float32, torch.float64):
        grad = sample(large, dtype, device)  # small whole numbers, so every order sums exactly
        assert torch.equal(ops.sum_to(grad, small), reference.sum_to(grad, small))


def test_half_sums_accumulate_in_float32(device):
    ones = torch.ones(4096, 2, dtype=torch.bfloat16, device=device)
    assert ops.sum_to(ones, [2]).tolist() == [4096, 4096]
