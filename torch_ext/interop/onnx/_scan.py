"""Writes any cell as an ONNX Scan over the reference's step function."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan_op

from torch_ext.interop.onnx._call import Call
from torch_ext.reference.sequences import BACKWARD, Layout, MakeStep, Step, advance, cuts


def scan_nodes(call: Call, make_step: MakeStep) -> list[Tensor]:
    """One Scan per direction."""
    layout = Layout(call.input, call.lengths, None, None, call.batch_first)
    x = layout.pad(call.input)
    outputs, finals = [], []
    for index, weights in enumerate(call.weights):
        _, widths = make_step(index, weights)
        states = [
            x.new_zeros(x.shape[1], width) if given is None else given[index]
            for given, width in zip(call.states, widths, strict=True)
        ]
        reverse = index == 1 or call.direction == BACKWARD
        per_step = [x, layout.live]
        if call.reset is not None:
            per_step.append(cuts(layout.pad(call.reset), reverse))
        if reverse:
            per_step = [tensor.flip(0) for tensor in per_step]
        *final, output = _scan(partial(make_step, index), weights, states, per_step)
        outputs.append(output.flip(0) if reverse else output)
        finals.append(final)
    return [layout.unpad(torch.cat(outputs, -1)), *map(torch.stack, zip(*finals, strict=True))]


def _scan(
    make_step: Callable[[list[Tensor | None]], tuple[Step, list[int]]],
    weights: list[Tensor | None],
    states: list[Tensor],
    per_step: list[Tensor],
) -> list[Tensor]:
    """The final states and the stacked outputs, for per_step = [x, live] or [x, live, cut]."""

    def body(*arguments: Tensor) -> list[Tensor]:
        rest = iter(arguments)
        carried = [next(rest) for _ in states]
        x, live = next(rest), next(rest)
        cut = next(rest) if len(per_step) == 3 else None
        step, _ = make_step([None if weight is None else next(rest) for weight in weights])
        carried = advance(step, x, carried, live, cut)
        return [*carried, carried[0].clone()]  # A body's results must not alias each other.

    def operands(tensors: Sequence[Tensor | None]) -> list[Tensor]:
        # Detached, or torch traces a backward pass too; copied, since operands must not alias.
        return [
            tensor.detach().clone(memory_format=torch.contiguous_format)
            for tensor in tensors
            if tensor is not None
        ]

    # The operator itself, since the `scan` wrapper would start torch.compile for the body.
    return list(scan_op(body, operands(states), operands(per_step), tuple(operands(weights))))
