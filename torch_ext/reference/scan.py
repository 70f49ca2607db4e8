"""The loop over time as torch's scan operator, which leaves T open and is a Scan in ONNX."""

from collections.abc import Iterable

import torch
from torch import Tensor

from torch_ext._compat import scan
from torch_ext.reference.recurrence import Named, Prepare


def scan_loop(
    prepare: Prepare, fixed: Named, per_step: Named, states: list[Tensor], kept: int
) -> tuple[list[Tensor], list[Tensor]]:
    def body(*arguments: Tensor) -> list[Tensor]:
        rest = iter(arguments)
        carried = [next(rest) for _ in states]
        now = {name: next(rest) for name in per_step}
        carried = prepare({name: next(rest) for name in fixed})(carried, now)
        # A body's results must not alias each other.
        return [*carried, *(state.clone() for state in carried[:kept])]

    def operands(tensors: Iterable[Tensor]) -> list[Tensor]:
        # Operands must not alias. Above autograd, torch would trace a backward pass too.
        copies = (tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)
        return [copy.detach() if copy.requires_grad else copy for copy in copies]

    # The operator itself, since torch's `scan` wrapper would start torch.compile for the body.
    results = scan(
        body, operands(states), operands(per_step.values()), (*operands(fixed.values()),)
    )
    return list(results[: len(states)]), list(results[len(states) :])
