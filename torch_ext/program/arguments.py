"""Takes a `Recurrent` layer's arguments apart for the op, and puts its results together."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_ext._batch import Batch, Lengths
from torch_ext._checks import CallError, check_tensor
from torch_ext._compat import any_autocast_enabled
from torch_ext.program import trees
from torch_ext.program.leaves import Leaves
from torch_ext.program.recording import Signature
from torch_ext.program.tracing import Step


class Arguments(Leaves):
    """The leaves, with packed input's states in the order of its rows."""

    def __init__(
        self,
        inputs: Any,
        state: Any,
        lengths: Lengths | None,
        reset: Any,
        reset_state: Any,
        batch_first: bool,
    ) -> None:
        given: list[Any] = []
        self.given_states: list[Any] = []
        self.input_form = trees.flatten(inputs, given)
        self.state_form = trees.flatten(state, self.given_states)
        for name, tree, leaves in (("inputs", inputs, given), ("state", state, self.given_states)):
            if not leaves:
                raise TypeError(f"{name} must hold at least one tensor, got {trees.describe(tree)}")
        batch = self.batch = Batch(given[0], lengths, reset, batch_first, True, None)
        self.inputs, self.layout = [batch.values], batch.layout
        if len(given) > 1:
            names = trees.paths(self.input_form, "inputs")
            self.inputs += [
                batch.companion(*each, None) for each in zip(given[1:], names[1:], strict=True)
            ]
        self.leading = 1 if batch.packed or batch.jagged else 2
        self._check_inputs()
        self.states = self.given_states
        self._check_states()
        self.restarts = self._restarts(reset_state)
        if batch.packed:
            self.states = [batch.sort(each, 0) for each in self.states]
            self.restarts = [
                each if each is None else batch.sort(each, 0) for each in self.restarts
            ]

    def _check_inputs(self) -> None:
        first = self.inputs[0]
        if first.dim() < self.leading:
            order = "batch, time" if "batch_first" in self.batch.layout else "time, batch"
            raise CallError(f"inputs must have shape [{order}, ...], got {list(first.shape)}")
        for place in range(1, len(self.inputs)):
            wanted, leaf = first.shape[: self.leading], self.inputs[place]
            if leaf.shape[: self.leading] != wanted or leaf.device != first.device:
                name = trees.paths(self.input_form, "inputs")[place]
                raise CallError(
                    f"{name} must start with the dims {list(wanted)} and be on {first.device}, "
                    f"like the first input, got {list(leaf.shape)} on {leaf.device}"
                )

    def _check_states(self) -> None:
        count, device = self.batch.count(), self.inputs[0].device
        for place, leaf in enumerate(self.states):
            if isinstance(leaf, Tensor) and not leaf.is_nested and leaf.device == device:
                shape = leaf.shape
                if shape and (isinstance(count, str) or shape[0] == count) and 0 not in shape[1:]:
                    continue
            name = trees.paths(self.state_form, "state")[place]
            check_tensor(leaf, name)
            got = "a nested tensor" if leaf.is_nested else f"{list(leaf.shape)} on {leaf.device}"
            raise CallError(
                f"{name} must have shape [{count}, ...] (batch first, and no size 0 after it) and "
                f"be on {device}, got {got}"
            )

    def _restarts(self, reset_state: Any) -> list[Any]:
        if reset_state is None:
            return [None] * len(self.states)
        leaves = trees.leaves_like(self.state_form, reset_state)
        if leaves is None:
            raise TypeError(
                f"reset_state must have the structure of state, got {trees.describe(reset_state)}"
            )
        names = trees.paths(self.state_form, "reset_state")
        for name, leaf, state in zip(names, leaves, self.states, strict=True):
            check_tensor(leaf, name)
            if leaf.shape != state.shape or (
                leaf.dtype != state.dtype and not any_autocast_enabled()
            ):
                raise CallError(
                    f"{name} must be {state.dtype} {list(state.shape)}, like the state, got "
                    f"{leaf.dtype} {list(leaf.shape)}"
                )
        return leaves

    def results(
        self, step: Step, signature: Signature, tensors: Sequence[Tensor]
    ) -> tuple[Any, Any]:
        return self.wrap(step.results.form, *self.shaped(step, signature, tensors))

    def wrap(
        self, form: trees.Form, outputs: list[Tensor], finals: list[Tensor]
    ) -> tuple[Any, Any]:
        batch = self.batch
        if batch.packed:
            finals = [
                given if final is state else batch.unsort(final, 0)
                for given, state, final in zip(self.given_states, self.states, finals, strict=True)
            ]
        if batch.packed or batch.jagged:
            outputs = [batch.wrap(each) for each in outputs]
        return trees.unflatten(form, iter(outputs)), trees.unflatten(self.state_form, iter(finals))
