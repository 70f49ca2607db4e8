"""The plain tensors of a `Recurrent` layer's call: what a step sees of them, and the op's call."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_ext._compat import any_autocast_enabled
from torch_ext._ops import precision
from torch_ext.program import trees
from torch_ext.program.call import Call
from torch_ext.program.recording import Signature
from torch_ext.program.tracing import Step


@dataclass
class Leaves:
    input_form: trees.Form
    state_form: trees.Form
    inputs: list[Tensor]
    states: list[Tensor]
    restarts: list[Any]
    layout: dict[str, Any]  # the op's arguments that describe the batch
    leading: int  # the dims of an input before its features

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
            inputs, states = ([(s, widened(d), r) for s, d, r in own] for own in (inputs, states))
        forms = self.input_form, self.state_form
        return Signature(
            *forms, tuple(inputs), tuple(states), device, grad_enabled, autocast, cell.training
        )

    def graph_signature(self, cell: torch.nn.Module) -> Signature:
        """For a tracer, whose feature sizes become fixed."""
        signature = self.signature(cell)
        inputs, states = (
            tuple([(tuple([operator.index(n) for n in shape]), *rest) for shape, *rest in own])
            for own in (signature.inputs, signature.states)
        )
        return Signature(*signature[:2], inputs, states, *signature[4:])  # type: ignore[arg-type]

    def call(self, step: Step, statics: list[Tensor], reverse: bool) -> Call:
        dtype, results = step.dtype, step.results
        inputs = [features(each, self.leading, dtype) for each in self.inputs]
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
            **self.layout,
        )

    def _operands(self, first: Tensor) -> int:
        """Products take the autocast type, or the half type that the state has."""
        operands = precision.autocast(first, [], [])[3]
        if operands == precision.OWN and first.dtype == torch.float32:
            dtypes = {each.dtype for each in self.states if each.is_floating_point()}
            if len(dtypes) == 1:
                operands = precision.HALF_TYPES.get(dtypes.pop(), operands)
        return precision.on_cuda(first, operands) if first.is_cuda else operands

    def shaped(
        self, step: Step, signature: Signature, tensors: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The op's results as the outputs and the final states."""
        results, finals = step.results, list(self.states)
        outputs = results.shaped(tensors)
        for place, final in zip(results.carried, tensors[len(outputs) :], strict=True):
            dtype = signature.states[place][1]
            finals[place] = final if final.dtype is dtype else final.to(dtype)
        return outputs, finals


def features(leaf: Tensor, dims: int, dtype: torch.dtype) -> Tensor:
    """With one dim of features after the leading `dims`."""
    if leaf.dim() != dims + 1 or not leaf.shape[-1]:
        leading, width = leaf.shape[:dims], math.prod(leaf.shape[dims:])
        leaf = leaf.reshape(*leading, width) if width else leaf.new_zeros((*leading, 1))
    return leaf if leaf.dtype is dtype else leaf.to(dtype)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in precision.HALF_TYPES else dtype
