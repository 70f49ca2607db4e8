"""Seeded random cells, composed of the supported operations, against their loops in float64."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from steps import Cell, check

pytestmark = pytest.mark.kernels


def _fit(y, width):
    return y.repeat(1, -(-width // y.shape[1]))[:, :width]


def _heads(a, weight):
    return torch.einsum(
        "bhi,hio->boh", _fit(a, 6).unflatten(1, (2, 3)), weight[:6, :5].unflatten(0, (2, 3))
    ).flatten(1)


def _in_place(a, b):
    a = a.clone()
    a[:, ::2] += _fit(b, a[:, ::2].shape[1])
    return a


# Each takes two values [B, any], a large weight and a width, and keeps its result of modest size.
PIECES = [
    lambda a, b, w, n: a @ w[: a.shape[1], :n],
    lambda a, b, w, n: F.linear(a, w[:n, : a.shape[1]], w[0, :n]) + b @ w[: b.shape[1], -n:],
    lambda a, b, w, n: F.linear(torch.cat([a, b], 1), w[:n, : a.shape[1] + b.shape[1]]),
    lambda a, b, w, n: _heads(a, w),
    lambda a, b, w, n: a + _fit(b, a.shape[1]),
    lambda a, b, w, n: a * _fit(b, a.shape[1]).sigmoid() + w[1, : a.shape[1]],
    lambda a, b, w, n: a - b[:, :1] * w[2, 0],
    lambda a, b, w, n: a / (2 + _fit(b, a.shape[1]).cos()),
    lambda a, b, w, n: torch.where(a > 0.1, a.tanh(), _fit(b, a.shape[1])),
    lambda a, b, w, n: torch.maximum(a, _fit(b, a.shape[1]).flip(1) * 0.9),
    lambda a, b, w, n: (F.gelu, F.silu, F.softplus, F.elu, torch.relu, torch.erf, torch.sin)[n % 7](
        a
    ),
    lambda a, b, w, n: F.layer_norm(_fit(a, n + 2) + w[4, : n + 2], [n + 2], w[3, : n + 2]),
    lambda a, b, w, n: a.softmax(1) + b.logsumexp(1, keepdim=True) / 4,
    lambda a, b, w, n: a * b.mean(1, keepdim=True).tanh() + b.amax(1, keepdim=True) / 2,
    lambda a, b, w, n: (
        (a[:, :, None] * b[:, None, :] + w[: a.shape[1], : b.shape[1]]).tanh().mean(1 + n % 2)
    ),
    lambda a, b, w, n: (_fit(a, 3)[:, None] @ _fit(b, 3 * n).view(-1, 3, n).tanh())[:, 0],
    lambda a, b, w, n: torch.cat([a, b], 1)[:, :40],
    lambda a, b, w, n: torch.stack([_fit(a, 9), _fit(b, 9)], 1 + n % 2).flatten(1),
    lambda a, b, w, n: a[:, a.shape[1] // 3 :].roll(n, 1),
    lambda a, b, w, n: a.detach() * 0.5 + a,
    lambda a, b, w, n: a.cumsum(1) / a.shape[1],
    lambda a, b, w, n: _in_place(a, b),
]


def random_problem(seed):
    rng = random.Random(seed)
    steps, batch = rng.choice([1, 2, 5]), rng.choice([1, 2, 3, 9])
    inputs = [torch.randn(steps, batch, rng.randint(1, 20)) for _ in range(rng.randint(1, 2))]
    state = [torch.randn(batch, rng.choice([1, 3, 16, 19, 33])) for _ in range(rng.randint(1, 3))]
    count, code = len(inputs) + len(state), []
    for _ in range(rng.randint(2, 12)):
        recent = rng.randrange(max(0, count - 2), count)
        code.append((rng.choice(PIECES), recent, rng.randrange(count), rng.randint(1, 40)))
        count += 1
    # A new state may be an input, another state, or itself, which makes it a constant.
    ends = [count - 1] + [rng.randrange(count) for _ in range(len(state) + 1)]
    squashes = [place == 0 or rng.random() < 0.5 for place in range(len(state))]

    def step(cell, x, state):
        values = [*x, *state]
        for piece, a, b, width in code:
            values.append(piece(values[a], values[b], cell.w, width))
        new = []
        for old, end, squash in zip(state, ends, squashes, strict=False):
            own = (
                values[end]
                if values[end].shape[1] == old.shape[1]
                else _fit(values[end], old.shape[1])
            )
            new.append(own.tanh() if squash else own)
        return {"first": values[ends[-1]], "second": values[ends[-2]]}, new

    options = {"reverse": rng.random() < 0.3}
    if rng.random() < 0.5:
        options["lengths"] = [rng.randint(0, steps) for _ in range(batch)]
    if rng.random() < 0.4:
        options["reset"] = torch.rand(steps, batch) < 0.3
        if rng.random() < 0.5:
            options["reset_state"] = [torch.randn_like(each) for each in state]
    return Cell(step, w=(80, 80)), inputs, state, options


@pytest.mark.parametrize("seed", range(int(os.environ.get("TORCH_EXT_RANDOM_CELLS", 24))))
def test_random_cell(seed, device):
    torch.manual_seed(seed)
    cell, inputs, state, options = random_problem(seed)
    check(cell, inputs, state, device=device, **options)
