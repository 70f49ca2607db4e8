"""Seeded random calls of the sequence ops, over every option and batch form."""

import random
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from rounding import allowance, rounded_operands
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_ext import Activation, _ops, reference
from torch_ext._activations import DEFAULTS, NAMES, encode_one
from torch_ext.cells import CELLS, OPERATORS
from torch_ext.cells.cell import Sizes
from torch_ext.cells.operator import BIDIRECTIONAL, LAYOUT

OPS = tuple(OPERATORS)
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

        moved = Case(self.name, tree_map_only(torch.Tensor, move, self.args))
        return moved.replace(batch_sizes=self.call.batch_sizes)  # which stays on the host

    @property
    def call(self):
        """The arguments by name."""
        return OPERATORS[self.name].Call(*self.args)

    def replace(self, **named):
        call = self.call._replace(**named)
        count = max(len(self.args), *(call._fields.index(name) + 1 for name in named))
        return Case(self.name, call[:count])

    @property
    def _differentiable(self):
        return {name: getattr(self.call, name) for name in ("input", "weights", "states")}

    @property
    def variables(self):
        return [t for t in tree_leaves(self._differentiable) if t is not None]

    def with_variables(self, variables):
        remaining = iter(variables)
        return self.replace(
            **tree_map_only(torch.Tensor, lambda _: next(remaining), self._differentiable)
        )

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

    def integers(self, bound, *shape):
        return torch.randint(bound, shape, generator=self.generator, dtype=torch.uint8)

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
    layout = {"lengths": given, "offsets": offsets, "batch_sizes": batch_sizes, "reset": reset}
    if offsets is not None and draw.flag():
        layout["longest"] = max(lengths.tolist(), default=0) + draw.random.randrange(2)
    return leading, layout | {"batch_first": batch_first}


def _cell(cell, draw, batch, leading, features, plain):
    """Draws the options by their defaults' types, and the weights as a module's settings would."""
    options = {"direction": draw.random.randrange(3)}
    count = 2 if options["direction"] == BIDIRECTIONAL else 1
    if not plain:
        options["activations"] = draw.activations(count * len(cell.activations))
    defaults = {k: v for k, v in cell.Call()._asdict().items() if k not in LAYOUT}
    for name, default in defaults.items():
        if isinstance(default, bool):
            options[name] = draw.flag(0.15 if name == "final_only" else 0.4)
        elif name.endswith("clip") and not plain:
            # Unbounded gates would overflow without a limit.
            options[name] = draw.limit() or (2.0 if options["activations"] else 0.0)

    cells = draw.size()
    projects = "weight_hr" in cell.stems and draw.flag()
    layer = SimpleNamespace(
        bias=True,
        peephole=draw.flag(),
        proj_size=draw.size() if projects else 0,
        proj_bias=projects and draw.flag(),
        # Fewer cells make it a step function.
        layer_norm=draw.random.choice((False, False, True, "ba")) if cells > 2 else False,
    )
    if layer.layer_norm == "ba" and "linear_before_reset" in options:
        options["linear_before_reset"] = True
    if "layer_norm_eps" in defaults and (plain or draw.flag()):
        # With a small one, Ba's norm of a zero state magnifies rounding hundreds of times.
        options["layer_norm_eps"] = draw.random.uniform(0.05, 0.2)
    sums = len(cell.gates(cell.Call(**options))) * cells
    sizes = Sizes(features, sums, cells, layer.proj_size or cells)
    absent = [stem for stem in ("bias_ih", "bias_hh") if draw.flag(0.4)]
    present = [w for w in cell.weights if w.when(layer) and w.stem not in absent]

    def tensor(weight):
        shape = weight.shape(sizes)
        if len(shape) == 2:
            return draw.matrix(*shape)
        return (weight.fill or 0) / 2 + draw.tensor(*shape, scale=0.2)

    weights = cell.slots([{w.stem: tensor(w) for w in present} for _ in range(count)])
    widths = cell.state_widths(sizes)
    states = [
        draw.tensor(count, batch, width, scale=0.5) if draw.flag(0.7) else None
        for width in widths * (2 if draw.flag() else 1)  # and those that a reset goes to
    ]
    if draw.flag(0.3):
        options["recurrent_dropout"] = draw.random.uniform(0.1, 0.4)
        options["dropout_mask"] = draw.integers(4, count, batch, widths[0]) > 0
    if draw.flag(0.35):
        options["zoneout"] = [draw.random.uniform(0.0, 0.6) for _ in widths]
        if draw.flag(0.65):
            options["zoneout_mask"] = draw.integers(2 ** len(widths), *leading, count * max(widths))
    return weights, states, options


def _svdf(draw, batch, leading, features, plain):
    units, rank, memory = draw.size(), draw.random.randint(1, 3), draw.size()
    weights = [draw.matrix(units * rank, features), draw.matrix(units * rank, memory)]
    weights.append(draw.tensor(units) if draw.flag() else None)
    state = draw.tensor(batch, units * rank * memory) if draw.flag(0.7) else None
    return weights, [state], {"rank": rank, "activation": None if plain else draw.activations(1)}


def make_case(name, seed, *, sizes=AWKWARD, steps=None, batch=None, form=None, plain=False):
    """`plain` leaves out the options with kinks, where rounding can change a gradient."""
    draw = Draw(seed, sizes)
    form = form or FORMS[seed % len(FORMS)]
    steps = draw.random.randint(1, 6) if steps is None else steps
    batch = draw.random.choice((1, 2, 3, 5, 11)) if batch is None else batch
    features = draw.size()
    leading, layout = _layout(draw, form, steps, batch, draw.flag(0.3))
    build = partial(_cell, CELLS[name]) if name in CELLS else _svdf
    weights, states, options = build(draw, batch, leading, features, plain)
    op = _ops.BY_NAME[name]
    rest = op.positional(layout | options)
    return Case(name, (draw.tensor(*leading, features), weights, states, *rest))


# Relative to each tensor's largest value. For half types, it covers the results' own rounding.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 3e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def assert_all_close(got, want, dtype, with_rounding=None):
    """`with_rounding` is `want` with narrow operands, whose distance from it is allowed for."""
    for ours, theirs, near in zip(got, want, with_rounding or want, strict=True):
        assert ours.dtype == dtype
        scale = theirs.abs().max().item() if theirs.numel() else 0.0
        bound = TOLERANCE[dtype] * scale + (allowance(theirs, near) if with_rounding else 0)
        torch.testing.assert_close(ours.cpu().double(), theirs.cpu().double(), rtol=0, atol=bound)


def check_against_reference(case, device, dtype, operands=None):
    """`operands` is the half type that the products may round to, if the tensors are float32."""
    case = case.to(device, dtype)
    exact = case.to("cpu", torch.float64)
    near = near_gradients = None
    if operands or dtype.itemsize == 2:
        with rounded_operands(operands or dtype):
            near = exact.reference()
            near_gradients = exact.gradients(near)
    want, got = exact.reference(), case.native()
    assert_all_close(got, want, dtype, near)
    assert_all_close(case.gradients(got), exact.gradients(want), dtype, near_gradients)
    with torch.no_grad():
        assert_all_close(case.native(), want, dtype, near)
