"""What stands in for the sequence ops' kernels on fake and meta tensors."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from torch_ext._compat import outside_tracing
from torch_ext._ops.step import is_step
from torch_ext.cells.operator import LAYOUT, Call, Operator, Shapes


def results(operator: Operator, call: Call) -> list[Tensor]:
    input, shapes = call.input, checked_shapes(operator, call)
    output, *others = (input.new_empty((*input.shape[:-1], n)) for n in shapes.sequence_widths)
    return [output, *(input.new_empty(shape) for shape in shapes.states), *others]


def saved(operator: Operator, call: Call, own: Sequence[Tensor], kernel: Any) -> Tensor:
    """What forward keeps beside its `own` results. Only the C++ knows how wide that is."""
    input = call.input
    batch = input.shape[0] if is_step(*call) else own[1].shape[-2]
    shape = operator.saved_shape(batch, prod(input.shape[:-1]), partial(_saved_for, kernel, call))
    return input.new_empty(shape, dtype=torch.promote_types(input.dtype, torch.float32))


def _saved_for(kernel: Any, call: Call, steps: int, batch: int) -> Any:
    """Runs the real op on the CPU. Without steps, it never touches the weights' memory."""

    def blank(*shape: int) -> Tensor:
        return torch.empty([*map(int, shape)], dtype=torch.float32, device="cpu")

    with outside_tracing():
        plain: Any = {k: None for k, v in call._asdict().items() if isinstance(v, Tensor)}
        plain |= {**LAYOUT, "operands": 0, "longest": 0, "states": [None] * len(call.states)}
        plain["weights"] = [None if w is None else blank(*w.shape) for w in call.weights]
        plain["input"] = blank(steps, batch, call.weights[0].shape[-1])
        return kernel(*call._replace(**plain))[-1].shape


def backward(call: Call, wants_input: bool, wants_weights: bool) -> list[Tensor]:
    sources = [call.input] * wants_input + [*call.weights] * wants_weights + [*call.states]
    return [source.new_empty(source.shape) for source in sources if source is not None]


def checked_shapes(operator: Operator, call: Call) -> Shapes:
    """For a traced or meta call, where no kernel runs to compare the sizes."""
    input, dense = call.input, call.batch_sizes is None and call.offsets is None
    features = operator.directions(call)[0][operator.stems[0]].shape[-1]
    _check(input, "input", (*[None] * (2 if dense else 1), features))
    batch: Any
    if type(call.batch_sizes) is Tensor:  # real, beside meta data
        batch = int(call.batch_sizes[:1].sum())
    elif call.batch_sizes is not None:
        batch = torch.library.get_ctx().new_dynamic_size()
    elif call.offsets is not None:
        batch = call.offsets.shape[0] - 1
    else:
        batch = input.shape[0 if call.batch_first else 1]
    shapes = operator.shapes(call, batch)
    for index, state in enumerate(call.states):
        kind = "initial" if index < len(shapes.states) else "reset"
        _check(state, f"the {kind} state", shapes.states[index % len(shapes.states)])
    _check(call.lengths, "lengths", (batch,))
    _check(call.reset, "reset", input.shape[:-1])
    return shapes


def _check(tensor: Tensor | None, name: str, shape: Sequence[Any]) -> None:
    """Refuses only what is surely wrong, so that symbolic sizes gain no guards."""
    # Imported here because it loads SymPy, which eager calls never need.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if tensor is not None and (
        tensor.dim() != len(shape)
        or any(
            want is not None and statically_known_true(have != want)
            for have, want in zip(tensor.shape, shape, strict=True)
        )
    ):
        sizes = ", ".join("*" if size is None else str(size) for size in shape)
        raise RuntimeError(f"{name} must have shape [{sizes}], got {list(tensor.shape)}")
