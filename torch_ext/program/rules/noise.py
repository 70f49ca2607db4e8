"""Random numbers, each made from noise that is uniform on [0, 1) in steps of 2**-24."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_ext.program.operations import PROBABILITIES_FIT
from torch_ext.program.refusals import NOT_FUSED, Refusal
from torch_ext.program.rules.table import Rule, real, require, rule, tensor

_HALF_STEP, _MOST_INTEGERS = 2.0**-25, 1 << 16


def _uniform(tape: Any, like: Tensor, low: float = 0, high: float = 1) -> Tensor:
    with tape.paused():
        result = torch.zeros_like(
            like, dtype=like.dtype if like.is_floating_point() else torch.float32
        )
    return tape.add("noise", (like,), result) * (high - low) + low


def _normal(tape: Any, like: Tensor, mean: Any = 0, std: Any = 1) -> Tensor:
    radius = ((1 - _uniform(tape, like)).log() * -2).sqrt()
    return radius * _uniform(tape, like, 0, 2 * math.pi).cos() * std + mean


def _exponential(tape: Any, like: Tensor, rate: float = 1) -> Tensor:
    # Never zero, whose logarithm Gumbel noise would take.
    return (-_uniform(tape, like).clamp_min(_HALF_STEP)).log1p() / -rate


def _bernoulli(tape: Any, like: Tensor, p: Any = 0.5) -> Tensor:
    return (_uniform(tape, like) < p).to(like.dtype)


def _integers(tape: Any, like: Tensor, *bounds: int) -> Tensor:
    low, high = (0, *bounds)[-2:]
    if high - low > _MOST_INTEGERS:
        raise Refusal(f"draws among more than {_MOST_INTEGERS} integers", NOT_FUSED)
    return ((_uniform(tape, like) * (high - low)).floor() + low).to(like.dtype)


def _in_place(draw: Rule) -> Rule:
    return lambda tape, x, *args: x.copy_(draw(tape, x, *args))


def _of_size(draw: Rule, dtype: torch.dtype | None = None) -> Rule:
    def run(tape: Any, *args: Any, **options: Any) -> Tensor:
        options.setdefault("dtype", dtype)
        return draw(tape, torch.empty(args[-1], **options), *args[:-1])

    return run


def _like(draw: Rule) -> Rule:
    return lambda tape, x, *args, **options: draw(tape, torch.empty_like(x, **options), *args)


for _name, _rule in {
    "uniform_": _in_place(_uniform),
    "normal_": _in_place(_normal),
    "exponential_": _in_place(_exponential),
    "bernoulli_": _in_place(_bernoulli),
    "rand": _of_size(_uniform),
    "randn": _of_size(_normal),
    "randint": _of_size(_integers, torch.int64),
    "rand_like": _like(_uniform),
    "randn_like": _like(_normal),
    "randint_like": _like(_integers),
    "bernoulli": lambda tape, x, p=None: _bernoulli(tape, x, x if p is None else p),
}.items():
    rule(_name, with_tape=True)(_rule)


@rule("normal", with_tape=True)
def _normal_around(tape: Any, mean: Any, std: Any = 1, size: Any = None, **options: Any) -> Tensor:
    if size is not None:
        return _normal(tape, torch.empty(size, **options), mean, std)
    return _normal(tape, tensor(mean, std) + std, mean, std)


@rule("native_dropout", with_tape=True)
def _dropout(tape: Any, x: Tensor, p: float, train: bool | None) -> Any:
    p = 0 if train is False else p
    keeps = _uniform(tape, x) >= p
    return x * keeps * (1 / (1 - p) if p < 1 else 0), keeps


@rule("native_dropout_backward")
def _dropout_backward(grad: Tensor, keeps: Tensor, scale: float) -> Tensor:
    return grad * keeps * scale


@rule("multinomial", with_tape=True)
def _multinomial(tape: Any, weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    if count > 1 and not replacement:
        raise Refusal("samples without replacement, which is not fused", "Use topk of Gumbel noise")
    bounds = real(weights).cumsum(-1)
    total = bounds[..., -1:]
    is_valid = (weights.amin(-1, True) >= 0) & (total > 0) & (total < math.inf)
    require(tape, is_valid, PROBABILITIES_FIT)
    targets = _uniform(tape, total.expand(*total.shape[:-1], count)) * total
    return (bounds[..., None, :-1] <= targets[..., None]).sum(-1)
