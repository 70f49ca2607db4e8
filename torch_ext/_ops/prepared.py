"""The one way from a module, a function, `enable()` or a frozen layer to a sequence kernel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_unary

from torch_ext._compat import (
    any_autocast_enabled,
    any_function_mode,
    in_forward_mode,
    transforms_active,
)
from torch_ext._in_step import in_step
from torch_ext._ops.autograd import is_differentiated
from torch_ext._ops.common import reword

EAGER, RECORDED, TRACED = range(3)

# varying(layer, its input) gives the arguments that belong to one call, such as lengths and masks.
Varying = Callable[[int, Tensor], Mapping[str, Any]]


def route(input: Tensor, weights: Sequence[Any] = (), states: Sequence[Any] = ()) -> int:
    """Whether a compiler, torch.func or a step's recording must see the call, or autograd."""
    if is_compiling() or transforms_active() or (any_function_mode() and in_step()):
        return TRACED
    if (is_grad_enabled() or in_forward_mode()) and is_differentiated(input, *weights, *states):
        return RECORDED
    return EAGER


class PreparedCall:
    """An op with the options that differ from its defaults. It never changes."""

    number = 0  # of a copy in C++, which only a frozen layer has

    def __init__(self, op: Any, options: Mapping[str, Any]) -> None:
        self.op, self.options, self.rest = op, options, op.positional(options)

    def run(
        self,
        input: Tensor,
        layers: Sequence[Any],
        states: Sequence[Any],
        varying: Varying | None = None,
        dropout: float = 0.0,
    ) -> Sequence[Tensor]:
        """Takes each layer's weights. Gives the output, the final states and any further
        sequences, or for one step the states alone."""
        op, way = self.op, route(input, layers[0], states)
        varies = varying is not None  # torch 2.10 cannot compile a test of a function's truth
        try:
            if self.number and way == EAGER and not (varies or has_torch_function_unary(input)):
                results = op.run_stack(self.number, input, *states)
                if results:  # there are none for unusual tensors
                    return results
            if varies or len(layers) > 1:
                return self._run_each(input, layers, states, varying, dropout)
            args = input, layers[0], states, *self.rest
            if way == TRACED:
                return op.trace(*args)
            if input.is_cuda or any_autocast_enabled():
                args = op.with_precision(*args)
            return op.record(*args) if way == RECORDED else op.infer(*args)
        except RuntimeError as error:
            reword(error)
            raise

    def _run_each(
        self, values: Tensor, layers: Any, states: Any, varying: Varying | None, dropout: float
    ) -> Sequence[Tensor]:
        """As in torch.nn, there is dropout between the layers, and their states are stacked."""
        call, finals = self, []
        for layer, weights in enumerate(layers):
            if layer and dropout:
                values = torch.dropout(values, dropout, True)
            if varying is not None or self.number:  # the copy in C++ would run all the layers
                more = {} if varying is None else varying(layer, values)
                call = PreparedCall(self.op, {**self.options, **more})
            if len(layers) == 1:
                return call.run(values, layers, states)
            own = [None if state is None else _share(state, layer, len(layers)) for state in states]
            values, *rest = call.run(values, [weights], own)
            finals.append(rest)
        # Only the last layer may give further sequences, which come after its states.
        joined = [torch.cat(parts) for parts in zip(*finals, strict=False)]
        return [values, *joined, *finals[-1][len(joined) :]]

    def __deepcopy__(self, memo: Any) -> "PreparedCall":
        return self


def _share(state: Tensor, layer: int, layers: int) -> Tensor:
    count = state.size(0)
    if count % layers:
        raise RuntimeError(f"a state must have rows for each of {layers} layers, got {count}")
    return state[layer * (count // layers) : (layer + 1) * (count // layers)]
