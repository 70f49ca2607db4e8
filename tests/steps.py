"""Users' cells, and the plain loop that `Recurrent` must equal."""

import copy
import importlib.util
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_structure

from torch_ext.nn import Recurrent

_spec = importlib.util.spec_from_file_location(
    "gallery", Path(__file__).parent.parent / "examples/gallery.py"
)
gallery = importlib.util.module_from_spec(_spec)
sys.modules["gallery"] = gallery  # so that its cells can be pickled
_spec.loader.exec_module(gallery)

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}
_ROUNDING = 1e-15  # what float64 leaves of terms that cancel


class Cell(torch.nn.Module):
    """Its step is step(cell, x, state). A shape among the members stands for a parameter."""

    def __init__(self, step, **members):
        super().__init__()
        self.step = step
        for name, member in members.items():
            if isinstance(member, tuple):
                member = torch.nn.Parameter(torch.randn(member) / max(member[:1] or (1,)) ** 0.5)
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, x, state):
        return self.step(self, x, state)


def one_step(cell, x, state):
    result = cell(x, state)
    if tree_structure(result) == tree_structure(state):
        return tree_leaves(result)[0], result
    return result


def loop(cell, inputs, state):
    outputs, state = [], tree_map(torch.clone, state)
    for t in range(len(tree_leaves(inputs)[0])):
        output, state = one_step(cell, tree_map(lambda x, t=t: x[t].clone(), inputs), state)
        outputs.append(tree_map(torch.clone, output))
    return tree_map(lambda *steps: torch.stack(steps), *outputs), state


def loop_alone(cell, inputs, state, lengths=None, reset=None, reset_state=None, reverse=False):
    """Each sequence in a batch of its own, with the manual's lengths and resets."""
    steps, batch = tree_leaves(inputs)[0].shape[:2]
    blank, same = one_step(
        cell,
        tree_map(lambda x: x.new_ones(1, *x.shape[2:]), inputs),
        given := tree_map(lambda s: s[:1], state),
    )
    is_constant = tree_map(lambda a, b: a is b, given, same)
    restart = tree_map(torch.zeros_like, state) if reset_state is None else reset_state
    results = []
    for b in range(batch):
        own, fresh = (tree_map(lambda s, b=b: s[b : b + 1], each) for each in (state, restart))
        length = steps if lengths is None else int(lengths[b])
        outputs = [tree_map(torch.zeros_like, blank)] * steps
        for t in reversed(range(length)) if reverse else range(length):
            if reset is not None and t + reverse < length and reset[t + reverse, b]:
                own = tree_map(lambda keep, old, new: old if keep else new, is_constant, own, fresh)
            outputs[t], own = one_step(
                cell, tree_map(lambda x, t=t, b=b: x[t, b : b + 1], inputs), own
            )
        results.append((tree_map(lambda *each: torch.stack(each), *outputs), own))
    outputs, finals = zip(*results, strict=True)
    return tree_map(lambda *each: torch.cat(each, 1), *outputs), tree_map(
        lambda *each: torch.cat(each), *finals
    )


def cast(tree, dtype, device="cpu"):
    """Fresh leaves, which need gradients if they are floats."""

    def leaf(tensor):
        if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point()):
            return tensor.to(device) if isinstance(tensor, torch.Tensor) else tensor
        return tensor.detach().to(device, dtype, copy=True).requires_grad_()

    return tree_map(leaf, tree)


def with_gradients(results, sources):
    """The results, and then the gradients of a fixed random sum of them."""
    results = tree_leaves(results)
    sources = [s for s in tree_leaves(sources) if isinstance(s, torch.Tensor) and s.requires_grad]
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(r.shape, generator=generator).to(r) for r in results]
    pairs = [(r, seed) for r, seed in zip(results, seeds, strict=True) if r.requires_grad]
    gradients = [None] * len(sources)
    if pairs:
        ends, seeds = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(ends, sources, seeds, allow_unused=True)
    return results + [
        torch.zeros_like(s) if g is None else g for s, g in zip(sources, gradients, strict=True)
    ]


def assert_near(got, want, tolerance):
    """Each tensor within that share of its own largest finite value."""
    got, want = tree_leaves(got), tree_leaves(want)
    assert len(got) == len(want)
    for place, (a, b) in enumerate(zip(got, want, strict=True)):
        a, b = a.detach().cpu().double(), b.detach().cpu().double()
        scale = b.nan_to_num(0, 0, 0).abs().max().item() if b.numel() else 0
        scale = _ROUNDING / tolerance if 0 < scale < _ROUNDING and tolerance else scale
        torch.testing.assert_close(
            a,
            b,
            rtol=0,
            atol=tolerance * scale,
            equal_nan=True,
            msg=lambda text, place=place: f"tensor {place}: {text}",
        )


def check(
    cell, inputs, state, dtype=torch.float64, device="cpu", reverse=False, tolerance=None, **options
):
    """The layer in `dtype` against the loop in float64, in training and in inference."""
    ours = copy.deepcopy(cell).to(device, dtype)
    theirs = copy.deepcopy(ours).to("cpu", torch.float64)
    given = cast((inputs, state, options), dtype, device)
    wide = cast(given, torch.float64)
    if options or reverse:
        want = loop_alone(theirs, *wide[:2], reverse=reverse, **wide[2])
    else:
        want = loop(theirs, *wide[:2])
    layer, tolerance = Recurrent(ours, reverse=reverse), tolerance or TOLERANCES[dtype]
    got = layer(*given[:2], **given[2])
    assert tree_structure(got) == tree_structure(want)
    assert_near(
        with_gradients(got, (given, list(ours.parameters()))),
        with_gradients(want, (wide, list(theirs.parameters()))),
        tolerance,
    )
    with torch.no_grad():
        assert_near(layer(*given[:2], **given[2]), want, tolerance)
