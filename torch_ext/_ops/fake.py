"""What stands in for the sequence ops' kernels on fake and meta tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext.cells.operator import Call, Operator, Shapes


def forward(operator: Operator, call: Call) -> list[Tensor]:
    """The results, and last what is saved for the backward pass."""
    input, shapes = call.input, checked_shapes(operator, call)
    output, *others = (input.new_empty((*input.shape[:-1], n)) for n in shapes.sequence_widths)
    saved = input.new_empty(shapes.saved, dtype=torch.promote_types(input.dtype, torch.float32))
    return [output, *(input.new_empty(shape) for shape in shapes.states), *others, saved]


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
    shapes = operator.shapes(call, batch, input.shape[0] * (input.shape[1] if dense else 1))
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
