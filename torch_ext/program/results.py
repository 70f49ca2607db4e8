"""Reads what a cell returned as outputs and a new state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext.program import trees
from torch_ext.program.refusals import Refusal
from torch_ext.program.tape import Tape


@dataclass
class Results:
    form: trees.Form  # of the output
    leaves: list[tuple[tuple[int, ...], torch.dtype]]  # each output's shape and dtype
    carried: list[int]  # places among the state's leaves
    constants: list[int]  # those that the cell returns unchanged
    outputs: list[Tensor]
    new_states: list[Tensor]  # the carried ones

    def shaped(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, which come first in the op's results, in the cell's shapes and dtypes."""
        outputs = []
        for (shape, dtype), output in zip(self.leaves, tensors, strict=False):
            if len(shape) != 1:
                output = output.view(*output.shape[:-1], *shape)
            outputs.append(output if output.dtype is dtype else output.to(dtype))
        return outputs

    def forget_tensors(self) -> None:
        self.outputs, self.new_states = [], []


def split(result: Any, state_form: trees.Form) -> tuple[Any, list[Any]]:
    """The step's output, and the leaves of its new state."""
    states = trees.leaves_like(state_form, result)
    if states:
        own: list[Any] = []
        trees.flatten(result, own)
        return own[0], states
    is_pair = isinstance(result, (tuple, list)) and len(result) == 2
    states = trees.leaves_like(state_form, result[1]) if is_pair else None
    if states is None:
        raise Refusal(
            f"returns {trees.describe(result)}",
            "Return the new state, or (output, new state), with the structure of `state`",
        )
    return result[0], states


def read_results(tape: Tape, result: Any, state_form: trees.Form, given: list[Tensor]) -> Results:
    output, states = split(result, state_form)
    outputs: list[Any] = []
    form = trees.flatten(output, outputs)
    for name, old, new in zip(trees.paths(state_form, "state"), given, states, strict=True):
        if not isinstance(new, Tensor) or (new.shape, new.dtype) != (old.shape, old.dtype):
            raise Refusal(
                f"is given {_described(tape, old)} as {name}, but returns {_described(tape, new)}",
                "Give the first state the shape and dtype of the later ones",
            )
    for name, leaf in zip(trees.paths(form, "output"), outputs, strict=True):
        if not (isinstance(leaf, Tensor) and leaf.numel() and leaf.shape[:1] == (tape.batch,)):
            raise Refusal(
                f"returns {_described(tape, leaf)} as {name}",
                "Return tensors that start with the batch dim and are not empty",
            )
    unchanged = [
        new is old and not _compat.version(old) for old, new in zip(given, states, strict=True)
    ]
    carried = [place for place, same in enumerate(unchanged) if not same]
    constants = [place for place, same in enumerate(unchanged) if same]
    tape.add("constants", (tuple(constants),))
    for slot, leaf in enumerate(outputs):
        tape.add_sink("output", slot, leaf)
    for slot, place in enumerate(carried):
        tape.add_sink("next", slot, states[place])
    leaves = [(tuple(leaf.shape[1:]), leaf.dtype) for leaf in outputs]
    return Results(form, leaves, carried, constants, outputs, [states[place] for place in carried])


def _described(tape: Tape, leaf: Any) -> str:
    if not isinstance(leaf, Tensor):
        return type(leaf).__name__
    sizes = ", ".join("B" if size == tape.batch else str(size) for size in leaf.shape)
    return f"{leaf.dtype} [{sizes}]"
