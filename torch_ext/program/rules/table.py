"""The table of rules, and what they all use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(*names: str, with_tape: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        plain: Rule = lambda tape, *args, **kwargs: function(*args, **kwargs)  # noqa: E731
        RULES.update(dict.fromkeys(names, function if with_tape else plain))
        return function

    return register


def rules(**functions: Rule) -> None:
    for name, function in functions.items():
        rule(name)(function)


def tensor(value: Any, like: Any) -> Tensor:
    """For a number in a place where torch takes only a tensor."""
    if isinstance(value, Tensor):
        return value
    return torch.full((), value, dtype=torch.result_type(like, value), device="cpu")


def real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def require(tape: Any, condition: Tensor, slot: int) -> None:
    """The call fails unless this holds at every step."""
    tape.add("require", (slot, condition))
