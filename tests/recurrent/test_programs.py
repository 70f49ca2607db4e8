"""A step program may come from a file, so a damaged one is an error and never a stray access."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from steps import Cell, assert_near, gallery

from torch_ext.nn import Recurrent
from torch_ext.program import native, op, reference
from torch_ext.program.call import Call

pytestmark = pytest.mark.kernels
OPS = torch.ops.torch_ext


def _varied(c, x, state):
    h, memory = state
    weights = (memory @ h[:, :, None]).softmax(1)
    h = torch.cat([x, (memory * weights).sum(1)], 1) @ c.u + F.embedding(x.argmax(1), c.w)
    h = h.cumsum(1) + h.gather(1, (h > 0).long()) * torch.rand_like(h)
    return h.tanh(), memory


def op_call(monkeypatch, name):
    if name == "varied":
        cell, state = (
            Cell(_varied, u=(11, 8), w=(3, 8)),
            (torch.randn(2, 8), torch.randn(2, 4, 8, requires_grad=True)),
        )
    else:
        cell = gallery.CELLS[name](3, 8)
        state = cell.first_state(2)
    calls, run = [], op.run
    monkeypatch.setattr(op, "run", lambda call: calls.append(call) or run(call))
    Recurrent(cell)(torch.randn(3, 2, 3, requires_grad=True), state, lengths=[2, 3])
    return calls[0]


@pytest.mark.parametrize("name", ["varied", "SLSTM", "RSSM", "MCLSTM", "LTC"])
def test_the_reference_gives_the_ops_results(name, monkeypatch):
    call = op_call(monkeypatch, name)
    assert_near(OPS.recurrent(*call), reference.recurrent(*call), 2e-5)


def damaged(text, rng):
    lines = [line.split() for line in text.split("\n")]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        line, other = rng.choice(lines), rng.choice(lines)
        place, kind = rng.randrange(len(line)), rng.random()
        if kind < 0.1:
            line[0] = other[0]
        elif kind < 0.15:
            line[:] = other
        elif kind < 0.18:
            line[place] = rng.choice(["", "x", "-1", "1e3", str(2**31), str(2**63), "7 7"])
        elif line[place].isdigit():
            value = int(line[place])
            line[place] = str(
                rng.choice(
                    [0, 1, 2, value + 1, abs(value - 1), value * 2, value // 2, rng.randrange(40)]
                )
            )
    return "\n".join(map(" ".join, lines))


@pytest.mark.parametrize("name", ["varied", "SLSTM", "LTC"])
def test_fuzzed_programs_run_or_are_refused(name, monkeypatch, device):
    """`make sanitize` turns a stray access into a failure, and TORCH_EXT_FUZZ asks for more."""
    whole, rng, outcomes = op_call(monkeypatch, name), random.Random(0), set()
    whole = whole.with_tensors([t if t is None else t.detach().to(device) for t in whole.tensors()])
    for _ in range(int(os.environ.get("TORCH_EXT_FUZZ", 400))):
        text = damaged(whole.program, rng)
        if device.type == "cuda" and "require" in text:
            continue  # a failed one would end the process's use of the GPU
        call = whole._replace(program=text)
        try:
            OPS._recurrent_inference(*call)
            *results, saved = OPS._recurrent_forward(*call)
            OPS._recurrent_backward(results, saved, *call)
        except RuntimeError:
            outcomes.add("refused")
        else:
            outcomes.add("ran")
    assert outcomes == {"refused", "ran"} or (name == "varied" and device.type == "cuda")


SMALL = "steps 1 0 2\ninput 1 1 4 0 0\noutput 1 1 4 0 1 0 0 0 0 1 0"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps 1", "steps 2", "has version 2.*upgrade"),
        ("steps", "junk", "does not start"),
        ("1 0 2", "1 0 20001", "at most 20000 operations"),
        ("input 1 1 4", "input 1 1 3", "reads element 3 of 3"),
        ("input 1 1 4", "input 9999 9999 9999", "at most 268435456 elements"),
        ("4 0 1 0", "4 0 1 1", "an operand must lie in"),
        ("output 1 1 4 0", "output 1 1 4 1", "lacks output 0"),
        ("output", "outpt", "unknown operation"),
        ("0 0 1 0", "0 0 1", "is missing"),
    ],
)
def test_messages(old, new, message):
    call = Call(SMALL, [torch.randn(3, 2, 4)], [], [], [], [])
    assert torch.equal(OPS.recurrent(*call)[0], call.inputs[0])
    for use in (native.describe, lambda text: OPS.recurrent(*call._replace(program=text))):
        with pytest.raises(RuntimeError, match=message):
            use(SMALL.replace(old, new))


@pytest.mark.parametrize("group", ["inputs", "states", "constants", "statics"])
def test_tensors_that_do_not_fit_the_program(group, monkeypatch):
    call = op_call(monkeypatch, "varied")
    first, *rest = getattr(call, group)
    for wrong in (rest, [first[..., 1:], *rest], [first.double(), *rest]):
        with pytest.raises(RuntimeError, match="takes|must"):
            OPS.recurrent(*call._replace(**{group: wrong}))
    with pytest.raises(RuntimeError, match="seed must be"):
        OPS.recurrent(*call._replace(seed=None))
