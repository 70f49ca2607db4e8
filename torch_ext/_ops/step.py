"""A cell's private ops also take one step: tensors without the dims for time and direction.

Views would cost more than a small step does. Everything but the kernel sees a short sequence.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def is_step(input: Tensor, *args: Any) -> bool:
    """Of an op's arguments. Jagged and packed input have two dims too."""
    offsets, batch_sizes, *_ = *args[3:5], None, None
    return input.dim() == 2 and offsets is None and batch_sizes is None


def as_sequence(run: Callable[..., Any], *args: Any) -> Sequence[Tensor]:
    """`run` takes an op's arguments, but only those of a sequence."""
    if not is_step(*args):
        return run(*args)
    input, weights, states, *rest = [_deeper(each) for each in args]
    return [state.squeeze(0) for state in run(input, weights, [*map(_deeper, states)], *rest)[1:]]


def _deeper(value: Any) -> Any:
    return value.unsqueeze(0) if isinstance(value, Tensor) else value
