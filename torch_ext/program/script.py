"""Checks, in each call, that a cell still does what was recorded.

The cell is called once with tokens in place of its row tensors. A call that takes a token is only
compared with the recorded one, and gives the recorded tokens. All other calls run, so the cell
itself computes its statics, with their gradients. Whatever changes a step therefore shows here.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.graph import saved_tensors_hooks

from torch_ext._compat import no_torch_function
from torch_ext._in_step import StepMode
from torch_ext.program import refusals, trees
from torch_ext.program.side_effects import Attribute

RUN: Any = object()  # the result of a call on statics


@dataclass(frozen=True, slots=True)
class Static:
    slot: int | None  # among the program's operands, if it is one
    is_empty: bool = False  # whether only that keeps it from being one


class Call(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad_enabled: bool
    result: Any


def traits(static: Tensor) -> tuple[Any, ...]:
    """All that a program assumes of an operand."""
    return static.shape, static.stride(), static.dtype, static.requires_grad


def uncompiled() -> AbstractContextManager[Any]:
    """Within it, what torch.compile wraps runs as written. Nothing is, until dynamo is imported."""
    is_possible = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_possible else nullcontext()


@dataclass
class Script:
    forms: tuple[trees.Form, trees.Form]
    arguments: list[Tensor]  # the tokens for the leaves of the inputs and the state
    calls: list[Call]
    result: Any
    tokens: list[Tensor]
    traits: list[tuple[Any, ...]]
    backward_statics: dict[int, Tensor]  # those that only a custom backward reads
    has_aliases: bool  # whether an autograd.Function returns its argument, as a new view
    writes: list[Attribute]
    is_compiled: bool  # whether torch.compile wraps a part of the cell

    def __post_init__(self) -> None:
        self.token_ids = set(map(id, self.tokens))
        # As an autograd.Function does, whose saving would call the caller's hooks inside a replay.
        self.switches_grad_mode = len({call.grad_enabled for call in self.calls}) > 1

    def replay(self, cell: torch.nn.Module, replay: "Replay | None" = None) -> list[Tensor] | None:
        """The program's operands, or None if the step has changed."""
        replay = replay or Replay(self)
        references = sum(map(sys.getrefcount, self.tokens))
        try:
            before = [each.read(cell) for each in self.writes]
        except AttributeError:
            return None
        try:
            if self.is_compiled or self.switches_grad_mode:
                with uncompiled() if self.is_compiled else nullcontext(), apart_from_hooks():
                    statics = replay.run(cell)
            else:
                statics = replay.run(cell)
        finally:
            for each, value in zip(self.writes, before if self.writes else (), strict=True):
                each.write(cell, value)
        if statics is None or sum(map(sys.getrefcount, self.tokens)) > references:
            return None  # or something new keeps one of the step's values
        return statics if list(map(traits, statics)) == self.traits else None


def apart_from_hooks() -> saved_tensors_hooks:
    """Keeps what a replay saves for backward from the caller's hooks, such as checkpointing's."""

    def alias(tensor: Tensor) -> Tensor:
        with no_torch_function():
            return tensor.detach()

    return saved_tensors_hooks(alias, alias)


class _Changed(BaseException):
    pass


class Replay(StepMode):
    def __init__(self, script: Script) -> None:
        self._script, self._calls = script, iter(script.calls)
        self._statics: list[Any] = [None] * len(script.traits)

    def run(self, cell: torch.nn.Module) -> list[Tensor] | None:
        script = self._script
        tokens = iter(script.arguments)
        inputs, state = (
            trees.unflatten(script.forms[0], tokens),
            trees.unflatten(script.forms[1], tokens),
        )
        try:
            with self:
                result = cell(inputs, state)
        except (_Changed, refusals.Refusal):
            return None
        if next(self._calls, None) is not None or not self._same((result,), (script.result,)):
            return None
        for slot, static in script.backward_statics.items():
            self._statics[slot] = static
        return self._statics

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, recorded, named, grad_enabled, result = next(self._calls, _NO_CALL)
        if func != function or grad_enabled != is_grad_enabled() or not self._same(args, recorded):
            raise _Changed
        if kwargs or named:
            same_names = kwargs and list(kwargs) == list(named)
            if not (same_names and self._same(kwargs.values(), named.values())):
                raise _Changed
        if result is RUN:
            return func(*args, **kwargs) if kwargs else func(*args)
        return list(result) if type(result) is list else result

    def _same(self, given: Any, recorded: Any) -> bool:
        if len(given) != len(recorded):
            return False
        for value, expected in zip(given, recorded):  # noqa: B905 (this loop is most of a replay)
            if value is expected:
                continue
            kind = type(expected)
            if kind is Static:
                if not isinstance(value, Tensor) or id(value) in self._script.token_ids:
                    return False
                if expected.slot is not None:
                    earlier = self._statics[expected.slot]
                    if earlier is not None and earlier is not value:
                        return False
                    self._statics[expected.slot] = value
                elif expected.is_empty and value.numel():
                    return False
            elif kind is tuple or kind is list:
                if type(value) is not kind or not self._same(value, expected):
                    return False
            elif not self._same_other(value, expected):
                return False
        return True

    def _same_other(self, value: Any, expected: Any) -> bool:
        if isinstance(expected, (tuple, list)):
            return type(value) is type(expected) and self._same(value, expected)
        if isinstance(expected, dict):
            same_keys = isinstance(value, dict) and list(value) == list(expected)
            return same_keys and self._same(value.values(), expected.values())
        if type(value) is not type(expected):
            return False
        if isinstance(expected, Tensor):
            return self._script.has_aliases and address(value) == address(expected)
        if isinstance(expected, slice):
            parts = [(each.start, each.stop, each.step) for each in (value, expected)]
            return self._same(*parts)
        if isinstance(expected, numpy.ndarray):
            return value.dtype == expected.dtype and (value.shape, value.tobytes()) == (
                expected.shape,
                expected.tobytes(),
            )
        return bool(value == expected or value != value and expected != expected)


def address(token: Tensor) -> int:
    return token.data_ptr()


_NO_CALL = Call(None, (), {}, False, None)
refusals.BOUNDARIES.add(Replay.run.__code__)
