"""Products, reductions, views and indexing in a step, against the loop."""

import math

import pytest
import torch
import torch.nn.functional as F
from steps import Cell, check
from torch import nn

pytestmark = pytest.mark.kernels


def filled(c, x):
    out = x.new_zeros(len(x), 12)
    out[:, :4] = x[:, 8:]
    out[:, 2:6] += x[:, :4].tanh()
    out[:, 7] = 2
    out[:, ::3].mul_(x[:, :4])
    return out


def masked(c, x):
    x = x.clone()
    x[x > 0.5] = 0.25
    return x


def with_no_grad(c, x):
    with torch.no_grad():
        scale = x.abs().amax(1, keepdim=True)
    return x / scale + (x * c.v).data


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, threshold, slope):
        ctx.save_for_backward(x, threshold)
        ctx.slope = slope
        return (x > threshold).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, threshold = ctx.saved_tensors
        d_x = grad / (ctx.slope * (x - threshold).abs() + 1) ** 2
        return d_x, -d_x.sum(0), None


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


def clipped_gradient(c, x):
    y = x @ c.w
    if y.requires_grad:
        y.register_hook(lambda grad: grad.clamp(-0.3, 0.3))
    return y


def cube(x):
    return x.view(-1, 3, 4)


# Each takes the cell and twelve features.
FEATURES = {
    "matmul": lambda c, x: x @ c.w,
    "transposed weight": lambda c, x: x @ c.w.T,
    "weight first": lambda c, x: (c.w @ x.T).T,
    "weight times column": lambda c, x: (c.w @ x[:, :, None])[:, :, 0],
    "expanded weight": lambda c, x: torch.bmm(x[:, None], c.w.expand(len(x), -1, -1)),
    "matrix times vector": lambda c, x: x @ c.v,
    "addmm": lambda c, x: torch.addmm(c.v, x, c.w, beta=0.5, alpha=2),
    "weight used twice": lambda c, x: (x @ c.w).tanh() @ c.w + x @ c.w.T,
    "computed weight": lambda c, x: F.linear(x, c.w.softmax(1) * c.v, c.v.exp()),
    "low rank": lambda c, x: x @ c.w[:, :5] @ c.w[:5] + x @ (c.w[:, :2] @ c.w[:2]),
    "three factors": lambda c, x: torch.einsum("bi,ij,kj->bk", x, c.w, c.w),
    "heads": lambda c, x: torch.einsum("bhi,hio->bho", cube(x), c.w.view(3, 4, 12)),
    "heads first": lambda c, x: torch.bmm(cube(x).transpose(0, 1), c.w.view(3, 4, 12)).transpose(
        0, 1
    ),
    "permuted heads": lambda c, x: torch.einsum("bhi,ghoi->bgho", cube(x), c.w.view(2, 3, 6, 4)),
    "rows of a sequence": lambda c, x: F.linear(cube(x), c.w[:, :4], c.v),
    "merged batch": lambda c, x: (
        (cube(x).transpose(0, 1).reshape(-1, 4) @ c.w[:4]).softmax(1).view(3, -1, 12).sum(0)
    ),
    "own matrices": lambda c, x: cube(x) @ cube(x).mT.tanh(),
    "own heads": lambda c, x: x.view(-1, 2, 2, 3) @ x.view(-1, 2, 3, 2).sin(),
    "outer product": lambda c, x: torch.einsum("bi,bj->bij", x[:, :5], x[:, 5:]),
    "bilinear": lambda c, x: F.bilinear(x[:, :4], x[:, 6:], c.w.view(6, 4, 6), c.v[:6]),
    "attention": lambda c, x: F.scaled_dot_product_attention(
        cube(x), cube(x).tanh(), cube(x) * 2, is_causal=True
    ),
    "sum": lambda c, x: cube(x).sum(1) + cube(x).sum((1, 2))[:, None] + cube(x).sum(2)[:, :1],
    "mean and variance": lambda c, x: (
        cube(x).mean(1) + cube(x).var(1) + x.std(1, keepdim=True, correction=0)
    ),
    "var_mean": lambda c, x: torch.stack(torch.var_mean(x, 1), 1),
    "amax at ties": lambda c, x: (
        cube(x * 2 + (x * 2).round().detach() - (x * 2).detach()).round().amax(2)
        + cube(x).clamp(-0.2, 0.2).amin(2)
    ),
    "max with indices": lambda c, x: cube(x.relu()).max(2).values + cube(x).min(2).indices,
    "argmax": lambda c, x: F.one_hot(x.argmax(1), 12) * x,
    "topk": lambda c, x: x.topk(3).values,
    "any and all": lambda c, x: x * (x > 1).any(1, keepdim=True) + (x > -2).all(1, keepdim=True),
    "norms": lambda c, x: torch.stack([x.norm(p, dim=1) for p in (1, 2, 3, math.inf)], 1),
    "norm of zeros": lambda c, x: (x * 0).norm(dim=1),
    "normalize": lambda c, x: F.normalize(cube(x), dim=1),
    "cosine": lambda c, x: F.cosine_similarity(cube(x), x[:, None, :4], dim=2),
    "softmax": lambda c, x: cube(x).softmax(1) + cube(x).log_softmax(2),
    "masked softmax": lambda c, x: x.masked_fill(c.index < 3, -math.inf).softmax(1),
    "logsumexp": lambda c, x: cube(x * 300).logsumexp(1),
    "cumsum": lambda c, x: x.softmax(1).cumsum(1) + cube(x).cumsum(1).flatten(1),
    "layer norm": lambda c, x: (
        F.layer_norm(x, [12], c.v, c.w[0]) + F.layer_norm(cube(x), [3, 4]).flatten(1)
    ),
    "rms norm": lambda c, x: F.rms_norm(x, [12], c.v, 1e-6),
    "group norm": lambda c, x: F.group_norm(x, 3, c.v, c.w[0]),
    "batch norm in eval": lambda c, x: F.batch_norm(x, c.index * 0.5, c.index + 1.0, c.v, c.w[0]),
    "glu": lambda c, x: F.glu(x),
    "prelu": lambda c, x: F.prelu(x, c.v),
    "slices": lambda c, x: x[:, :4] * x[:, 4:8] + x[:, 2:6] + x[:, ::3],
    "flip and roll": lambda c, x: x.flip(1) * x.roll(5, 1) + cube(x).mT.flatten(1),
    "stack": lambda c, x: torch.stack([x, x.tanh(), c.v.expand_as(x)], -1).flatten(1).sin(),
    "cat with ones": lambda c, x: torch.cat([x[:, 1:], torch.ones(len(x), 1).to(x)], 1) @ c.w,
    "repeat": lambda c, x: x.repeat(1, 2) * x.repeat_interleave(2, 1),
    "pad": lambda c, x: F.pad(x, (2, -1)) * F.pad(x, (0, 1), value=2.0),
    "reflected pad": lambda c, x: F.pad(cube(x)[:, None], (2, 0, -1, 2), "reflect"),
    "replicated pad": lambda c, x: F.pad(cube(x)[:, None], (0, 5, 2, -1), "replicate"),
    "unfold": lambda c, x: x.unfold(1, 4, 2) * c.v[:4],
    "triangle": lambda c, x: cube(x).tril() + torch.diag_embed(cube(x).diagonal(0, 1, 2))[:, :, :1],
    "many dims": lambda c, x: (
        (x.view(-1, 2, 1, 3, 1, 2) * x.view(-1, 1, 2, 1, 6, 1))
        .permute(0, 5, 3, 1, 4, 2)
        .sum((2, 4))
    ),
    "scalar parameter": lambda c, x: x * c.v[0] + c.v.sum(),
    "filled in place": filled,
    "masked in place": masked,
    "list index": lambda c, x: x[:, [3, 0, 3, -1]],
    "buffer index": lambda c, x: x[:, c.index] * x.index_select(1, c.index),
    "gather": lambda c, x: cube(x).gather(2, (cube(x)[:, :, :2] > 0).long() * 3),
    "own index": lambda c, x: cube(x)[torch.arange(len(x), device=x.device), x[:, :3].argmax(1)],
    "scatter": lambda c, x: x.scatter(1, x.argmin(1, keepdim=True), x[:, :1] * 2),
    "embedding": lambda c, x: F.embedding(cube(x).argmax(2), c.w, padding_idx=1),
    "table": lambda c, x: c.w[x.argmax(1)] * c.v[x.argmin(1)][:, None],
    "integers": lambda c, x: x * ((x * 9).long() // 2 % 5 - (x > 0).sum(1, keepdim=True)),
    "detach": lambda c, x: x + (x.round() - x).detach(),
    "no_grad": with_no_grad,
    "conv1d": lambda c, x: F.conv1d(cube(x), c.w.view(-1, 3, 2), padding=1, dilation=2),
    "depthwise conv1d": lambda c, x: F.conv1d(
        cube(x), c.v.view(3, 1, 4)[..., :3], c.v[:3], groups=3
    ),
    "conv2d": lambda c, x: F.conv2d(x.view(-1, 2, 2, 3), c.w.view(8, 2, 3, 3), padding="same"),
    "custom function": lambda c, x: Spike.apply(x @ c.w, c.v, 2.0) * c.v,
    "custom function of a computed weight": lambda c, x: Spike.apply(x, c.v.tanh(), 3.0),
    "custom function of weights": lambda c, x: x @ (Spike.apply(c.w, c.v, 2.0) + c.w),
    "function that returns its argument": lambda c, x: Reversal.apply(x @ c.w).tanh(),
    "gradient hook": clipped_gradient,
}


@pytest.mark.parametrize("name", FEATURES)
def test_operations_on_features(name, device):
    def step(c, x, h):
        y = FEATURES[name](c, torch.cat([x, h], 1))
        return y, (h + y.reshape(len(y), -1)[:, :1]).tanh()

    cell = Cell(step, w=(12, 12), v=(12,), index=torch.randperm(12))
    if name == "batch norm in eval":
        cell.index = cell.index.double()
    check(cell, torch.randn(3, 2, 4), torch.randn(2, 8), device=device)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.RNNCell(5, 6, nonlinearity="relu"),
        lambda: nn.GRUCell(5, 6),
        lambda: nn.LSTMCell(5, 6, bias=False),
        lambda: nn.utils.parametrizations.weight_norm(nn.GRUCell(5, 6), "weight_hh"),
        lambda: nn.utils.parametrizations.spectral_norm(nn.GRUCell(5, 6), "weight_hh").eval(),
    ],
)
def test_cells_as_they_are(make, device):
    cell, h = make(), torch.randn(3, 6)
    check(cell, torch.randn(4, 3, 5), (h, h) if "LSTM" in type(cell).__name__ else h, device=device)


def test_attention_over_a_constant_memory_with_tokens_and_flags(device):
    def step(c, inputs, state):
        x = torch.where(inputs["known"][:, None], c.embed(inputs["token"]), 0)
        scores = torch.einsum("bld,bd->bl", c.keys(state["memory"]), state["h"])
        weights = scores.masked_fill(state["padding"], -math.inf).softmax(1)
        context = (weights[:, None] @ state["memory"]).squeeze(1)
        h = c.gru(torch.cat([x, context], 1), state["h"])
        outputs = {"logits": c.head(h), "focus": weights.argmax(1), "is_late": state["count"] > 2}
        return outputs, {**state, "h": h, "count": state["count"] + 1}

    layers = {"embed": nn.Embedding(11, 4), "keys": nn.Linear(5, 6, False), "gru": nn.GRUCell(9, 6)}
    cell = Cell(step, head=nn.Linear(6, 11), **layers)
    inputs = {"token": torch.randint(11, (6, 3)), "known": torch.rand(6, 3) < 0.7}
    state = {"h": torch.randn(3, 6), "memory": torch.randn(3, 7, 5)}
    state |= {"padding": torch.arange(7) >= torch.tensor([[7], [2], [4]]), "count": torch.arange(3)}
    check(cell, inputs, state, device=device)
    check(cell, inputs, state, device=device, lengths=[6, 2, 5], reset=torch.rand(6, 3) < 0.3)


def test_multihead_attention(device):
    def step(c, x, state):
        h, memory = state
        return c.attend((h + x)[:, None], memory, memory, need_weights=False)[0][:, 0], memory

    cell = Cell(step, attend=nn.MultiheadAttention(8, 2, batch_first=True))
    check(cell, torch.randn(3, 2, 8), (torch.randn(2, 8), torch.randn(2, 4, 8)), device=device)
