"""Seeded random calls of the sequence ops, over every option and batch form."""

import random
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_ext import Activation, reference
from torch_ext._activations import DEFAULTS, NAMES, encode_one

OPS = ("gru", "lstm", "svdf")
FORMS = ("dense", "lengths", "jagged", "holes", "packed")
AWKWARD = (1, 2, 3, 7, 15, 16, 17, 33, 50)


@dataclass
class Case:
    name: str
    args: tuple  # the op's, with float64 tensors on the CPU

    def to(self, device, dtype):
        def move(tensor):
            if not tensor.is_floating_point():
                return tensor.to(device)
            return tensor.detach().to(device, dtype).requires_grad_()

        args = list(tree_map_only(torch.Tensor, move, self.args))
        args[5] = self.args[5]  # batch_sizes stays on the host
        return Case(self.name, tuple(args))

    @property
    def variables(self):
        return [t for t in tree_leaves(self.args[:3]) if t is not None]

    def with_variables(self, variables):
        remaining = iter(variables)
        head = tree_map_only(torch.Tensor, lambda _: next(remaining), self.args[:3])
        return Case(self.name, head + self.args[3:])

    @property
    def op(self):
        return getattr(torch.ops.torch_ext, self.name).default

    def native(self):
        return self.op(*self.args)

    def reference(self):
        return getattr(reference, self.name)(*self.args)

    def gradients(self, outputs):
        """Of a fixed random loss, whose weights every dtype can hold exactly."""
        generator = torch.Generator().manual_seed(1)
        weights = [torch.randint(-8, 9, out.shape, generator=generator) / 8 for out in outputs]
        loss = sum((out * w.to(out)).sum() for out, w in zip(outputs, weights, strict=True))
        variables = [variable for variable in self.variables if variable.requires_grad]
        if not loss.requires_grad:
            return [torch.zeros_like(variable) for variable in variables]
        return list(torch.autograd.grad(loss, variables, materialize_grads=True))


class Draw:
    def __init__(self, seed, sizes):
        self.random, self.sizes = random.Random(seed), sizes
        self.generator = torch.Generator().manual_seed(seed)

    def flag(self, probability=0.5):
        return self.random.random() < probability

    def size(self):
        return self.random.choice(self.sizes)

    def tensor(self, *shape, scale=1.0):
        """Often with unusual strides."""
        values = torch.randn(shape, generator=self.generator, dtype=torch.float64) * scale
        if len(shape) > 1 and self.flag(0.3):
            dim = self.random.randrange(1, len(shape))
            return values.transpose(0, dim).contiguous().transpose(0, dim)
        return values

    def matrix(self, rows, columns):
        return self.tensor(rows, columns, scale=0.7 / max(columns, 1) ** 0.5)

    def limit(self):
        return self.random.uniform(0.3, 1.5) if self.flag(0.3) else 0.0

    def activation(self, names=NAMES):
        name = self.random.choice(names)
        parameters = [self.random.uniform(0.3, 0.9) for _ in DEFAULTS[name]]
        return encode_one(Activation(name, *parameters))

    def activations(self, count):
        if self.flag():
            return None
        return [number for _ in range(count) for number in self.activation()]


def _layout(draw, form, steps, batch, resets):
    """The input's leading shape, and the op's layout arguments."""
    lengths = torch.tensor([draw.random.randint(0, steps) for _ in range(batch)], dtype=torch.int64)
    offsets = batch_sizes = None
    batch_first = draw.flag()
    if form in ("dense", "lengths"):
        leading = (batch, steps) if batch_first else (steps, batch)
    elif form == "packed":
        lengths = lengths.clamp(min=1)
        batch_sizes = (torch.arange(lengths.max())[:, None] < lengths).sum(1)
        leading = (int(lengths.sum()),)
    else:
        gap = int(form == "holes")
        offsets = torch.nn.functional.pad((lengths + gap).cumsum(0), (1, 0)) + gap
        leading = (int(offsets[-1]) + gap,)
    reset = torch.rand(leading, generator=draw.generator) < 0.3 if resets else None
    given = lengths if form in ("lengths", "holes") else None
    return leading, (given, offsets, batch_sizes, reset, batch_first)


def _gru(draw, batch, features, plain):
    size, direction = draw.size(), draw.random.randrange(3)
    count = 1 + (direction == 2)
    biases = draw.flag(0.7), draw.flag(0.7)
    weights = []
    for _ in range(count):
        weights += [draw.matrix(3 * size, features), draw.matrix(3 * size, size)]
        weights += [draw.tensor(3 * size, scale=0.3) if has else None for has in biases]
    state = draw.tensor(count, batch, size, scale=0.5) if draw.flag(0.7) else None
    options = (direction, draw.flag(0.15), draw.flag(), draw.flag())
    extras = (None, 0.0) if plain else (draw.activations(2 * count), draw.limit())
    return weights, [state], options + extras


def _lstm(draw, batch, features, plain):
    cells, direction, coupled = draw.size(), draw.random.randrange(3), draw.flag(0.3)
    count, sums = 1 + (direction == 2), (3 if coupled else 4) * cells
    input_bias, recurrent_bias, peephole, projects, projection_bias = (
        draw.flag() for _ in range(5)
    )
    normalises = draw.flag(0.4) and cells > 2  # fewer cells make it a step function
    outputs = draw.size() if projects else cells

    def vector(present, size, mean=0.0):
        return mean + draw.tensor(size, scale=0.2) if present else None

    weights = []
    for _ in range(count):
        weights += [
            draw.matrix(sums, features),
            draw.matrix(sums, outputs),
            vector(input_bias, sums),
            vector(recurrent_bias, sums),
            vector(peephole, sums - cells),
            draw.matrix(outputs, cells) if projects else None,
            vector(projects and projection_bias, outputs),
            vector(normalises, sums, 0.5),
        ]
    states = [
        draw.tensor(count, batch, width, scale=0.5) if draw.flag(0.7) else None
        for width in (outputs, cells)
    ]
    if plain:
        return weights, states, (direction, coupled, None, 0.0, 0.0, 0.0)
    activations = draw.activations(3 * count)
    limits = [draw.limit() for _ in range(3)]
    if activations:  # unbounded gates would overflow without these
        limits = [limit or 2.0 for limit in limits]
    return weights, states, (direction, coupled, activations, *limits)


def _svdf(draw, batch, features, plain):
    units, rank, memory = draw.size(), draw.random.randint(1, 3), draw.size()
    weights = [draw.matrix(units * rank, features), draw.matrix(units * rank, memory)]
    weights.append(draw.tensor(units) if draw.flag() else None)
    state = draw.tensor(batch, units * rank * memory) if draw.flag(0.7) else None
    return weights, [state], (rank, None if plain else draw.activations(1))


def make_case(name, seed, *, sizes=AWKWARD, steps=None, batch=None, form=None, plain=False):
    """`plain` leaves out the options with kinks, where rounding can change a gradient."""
    draw = Draw(seed, sizes)
    form = form or FORMS[seed % len(FORMS)]
    steps = draw.random.randint(1, 6) if steps is None else steps
    batch = draw.random.choice((1, 2, 3, 5, 11)) if batch is None else batch
    features = draw.size()
    leading, layout = _layout(draw, form, steps, batch, name != "svdf" and draw.flag(0.3))
    build = {"gru": _gru, "lstm": _lstm, "svdf": _svdf}[name]
    weights, states, options = build(draw, batch, features, plain)
    return Case(name, (draw.tensor(*leading, features), weights, states, *layout, *options))


# Relative to each tensor's largest value. Half types are only rounded once, on the way out.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 3e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def assert_all_close(got, want, dtype):
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype == dtype
        scale = max(1.0, theirs.abs().max().item()) if theirs.numel() else 1.0
        torch.testing.assert_close(
            ours.cpu().double(), theirs.cpu().double(), rtol=0, atol=TOLERANCE[dtype] * scale
        )


def check_against_reference(case, device, dtype):
    case = case.to(device, dtype)
    exact = case.to("cpu", torch.float64)
    want, got = exact.reference(), case.native()
    assert_all_close(got, want, dtype)
    assert_all_close(case.gradients(got), exact.gradients(want), dtype)
    with torch.no_grad():
        assert_all_close(case.native(), want, dtype)
