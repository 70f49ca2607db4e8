"""Takes a `Recurrent` layer's arguments apart for the op, and puts its results together."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._batch import Batch, Lengths
from torch_ext._checks import CallError, check_tensor
from torch_ext._compat import any_autocast_enabled
from torch_ext._ops import precision
from torch_ext.program import trees
from torch_ext.program.call import Call
from torch_ext.program.recording import Signature
from torch_ext.program.tracing import Step


class Arguments:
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
        self.inputs = [batch.values]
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

    def signature(self, cell: torch.nn.Module) -> Signature:
        device, grad_enabled, leading = self.inputs[0].device, torch.is_grad_enabled(), self.leading
        autocast = any_autocast_enabled() and torch.is_autocast_enabled(device.type)
        inputs = [
            (x.shape[leading:], x.dtype, grad_enabled and x.requires_grad) for x in self.inputs
        ]
        states = [
            (
                x.shape[1:],
                x.dtype,
                grad_enabled and (x.requires_grad or (y is not None and y.requires_grad)),
            )
            for x, y in zip(self.states, self.restarts, strict=True)
        ]
        if autocast:
            inputs, states = ([(s, _widened(d), r) for s, d, r in own] for own in (inputs, states))
        forms = self.input_form, self.state_form
        return Signature(
            *forms, tuple(inputs), tuple(states), device, grad_enabled, autocast, cell.training
        )

    def call(self, step: Step, statics: list[Tensor], reverse: bool) -> Call:
        dtype, results = step.dtype, step.results
        inputs = [self._features(each, dtype) for each in self.inputs]
        states = [each if each.dtype is dtype else each.to(dtype) for each in self.states]
        restarts = [self.restarts[place] for place in results.carried]
        first, seed, operands = inputs[0], None, precision.OWN
        if step.has_noise:
            seed = torch.randint(1 << 62, (), device=first.device)
        if first.is_cuda or any_autocast_enabled() or self.inputs[0].dtype is not dtype:
            operands = self._operands(first)
        return Call(
            step.program,
            inputs,
            [states[place] for place in results.carried],
            [states[place] for place in results.constants],
            step.operands(statics),
            [each if each is None else each.to(dtype) for each in restarts],
            seed,
            reverse=reverse,
            operands=operands,
            **self.batch.layout,
        )

    def _features(self, leaf: Tensor, dtype: torch.dtype) -> Tensor:
        if leaf.dim() != self.leading + 1 or not leaf.shape[-1]:
            leading, width = leaf.shape[: self.leading], math.prod(leaf.shape[self.leading :])
            leaf = leaf.reshape(*leading, width) if width else leaf.new_zeros((*leading, 1))
        return leaf if leaf.dtype is dtype else leaf.to(dtype)

    def _operands(self, first: Tensor) -> int:
        """Products take the autocast type, or the half type that the state has."""
        operands = precision.autocast(first, [], [])[3]
        if operands == precision.OWN and first.dtype == torch.float32:
            dtypes = {each.dtype for each in self.states if each.is_floating_point()}
            if len(dtypes) == 1:
                operands = precision.HALF_TYPES.get(dtypes.pop(), operands)
        return precision.on_cuda(first, operands) if first.is_cuda else operands

    def results(
        self, step: Step, signature: Signature, tensors: Sequence[Tensor]
    ) -> tuple[Any, Any]:
        results, outputs, finals = step.results, [], list(self.given_states)
        for (shape, dtype), output in zip(results.leaves, tensors, strict=False):
            if len(shape) != 1:
                output = output.view(*output.shape[:-1], *shape)
            outputs.append(output if output.dtype is dtype else output.to(dtype))
        for place, final in zip(results.carried, tensors[len(outputs) :], strict=True):
            dtype = signature.states[place][1]
            finals[place] = self.batch.unsort(final if final.dtype is dtype else final.to(dtype), 0)
        return self.wrap(results.form, outputs, finals)

    def wrap(
        self, form: trees.Form, outputs: list[Tensor], finals: list[Tensor]
    ) -> tuple[Any, Any]:
        wrapped = map(self.batch.wrap, outputs)
        return trees.unflatten(form, wrapped), trees.unflatten(self.state_form, iter(finals))


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in precision.HALF_TYPES else dtype
