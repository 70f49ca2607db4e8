"""nestedtensor's conversion of a tensor and a mask to a nested tensor."""

import math

import torch
from torch import Tensor

from torch_ext._checks import check_storage
from torch_ext._jagged import make_jagged
from torch_ext._ops.movement import mask_offsets, mask_pack


def nested_tensor_from_tensor_mask(
    tensor: Tensor, mask: Tensor, nested_dim: int = 1, *, layout: torch.layout | None = None
) -> Tensor | None:
    """Keeps the entries of `tensor` where `mask` is not zero, as one component per row.

    Args:
        mask: covers the tensor's leading dims; a dim of size 1 is expanded. Up to rank 1 it keeps
            or drops whole rows. From rank 2 every row stays, if need be as an empty component.
        nested_dim: 1 for a nested tensor; 0 for the same selection as a dense one, which is None
            for a scalar false mask.
        layout: torch.jagged by default for a mask of rank 2, and torch.strided otherwise.
    """
    _check_arguments(tensor, mask, nested_dim, layout)
    if mask.dtype != torch.bool:
        mask = mask != 0
    if nested_dim == 0 and mask.dim() == 0:
        return tensor.clone() if mask else None
    covered = tensor.shape[: max(mask.dim(), 1)]
    if mask.shape != covered:
        mask = mask.expand(covered)
    if nested_dim == 0:
        if mask.numel() > 0 and not mask.any():
            return tensor.flatten()[:0].reshape(*mask.shape[:-1], 0)
        return _components(tensor[None], mask[None])[0]
    if mask.dim() == 2 and layout != torch.strided:
        offsets, counts = mask_offsets(mask)
        total, shortest, longest, _ = counts.shape
        values = mask_pack(tensor, mask, offsets, None, total)
        return make_jagged(values, offsets, None, shortest, longest)
    if mask.dim() == 1:
        components = list(_components(tensor[None], mask[None])[0].unbind())
    else:
        components = _components(tensor, mask)
    if layout == torch.jagged:
        return _as_jagged(components, tensor)
    return torch.nested.as_nested_tensor(components, dtype=tensor.dtype, device=tensor.device)


def _check_arguments(tensor: Tensor, mask: Tensor, nested_dim: int, layout: object) -> None:
    """The source's errors, in its order and as its RuntimeError, and then ours."""
    for value, name in ((tensor, "tensor"), (mask, "mask")):
        if not isinstance(value, Tensor) or value.is_nested:
            kind = "a nested one" if isinstance(value, Tensor) else type(value).__name__
            raise RuntimeError(f"{name} must be a dense tensor, got {kind}")
        check_storage(value, name)
    if tensor.dim() == 0:
        raise RuntimeError("tensor must have at least one dim, got a scalar")
    if nested_dim not in (0, 1):
        raise RuntimeError(f"nested_dim must be 0 or 1, got {nested_dim!r}")
    problem = None
    if (tensor.numel() == 0) != (mask.numel() == 0):
        problem = "must be empty exactly when the tensor is"
    elif mask.dim() > tensor.dim() or any(
        own != size and own != 1 for own, size in zip(mask.shape, tensor.shape, strict=False)
    ):
        problem = "must match the tensor's leading dims, or be 1 there"
    if problem:
        raise RuntimeError(
            f"mask {problem}: got shape {list(mask.shape)} "
            f"for a tensor of shape {list(tensor.shape)}"
        )
    if layout is not None and (nested_dim == 0 or layout not in (torch.jagged, torch.strided)):
        raise RuntimeError(
            f"layout must be torch.jagged or torch.strided, and None for nested_dim=0; got {layout}"
        )


def _components(tensor: Tensor, mask: Tensor) -> list[Tensor]:
    """What each row of a mask of rank 2 or more selects."""
    if mask.numel() == 0:
        return list(tensor.clone().unbind())
    flat = mask.flatten(1)
    offsets, counts = mask_offsets(flat)
    values = mask_pack(tensor.flatten(1, mask.dim() - 1), flat, offsets, None, counts.shape[0])
    shapes = _selected_shapes(mask)
    pieces = values.split([math.prod(shape) for shape in shapes])
    features = tensor.shape[mask.dim() :]
    return [piece.view(*shape, *features) for piece, shape in zip(pieces, shapes, strict=True)]


def _selected_shapes(mask: Tensor) -> list[list[int]]:
    """Along each dim, a row keeps the slices that hold a true; these must agree in shape."""
    sizes: list[Tensor] = []
    occupied = mask
    for dim in range(mask.dim() - 1, 0, -1):
        counts = occupied.sum(-1).reshape(len(mask), -1)
        most = counts.amax(1, keepdim=True)
        uneven = (counts != 0) & (counts != most)
        if uneven.any():
            row, place = uneven.nonzero()[0].tolist()
            raise RuntimeError(
                "mask must select equally many entries from each non-empty slice of a component, "
                f"got {int(counts[row, place])} and {int(most[row])} along dim "
                f"{dim - mask.dim()} in component {row}"
            )
        sizes.insert(0, most)
        occupied = occupied.any(-1)
    nothing = [*mask.shape[1:-1], 0]
    return [shape if shape[0] else nothing for shape in torch.cat(sizes, 1).tolist()]


def _as_jagged(components: list[Tensor], tensor: Tensor) -> Tensor:
    if tensor.dim() == 1:
        raise RuntimeError("layout=torch.jagged cannot hold scalar components: use torch.strided")
    if not components:
        offsets = torch.zeros(1, dtype=torch.int64, device=tensor.device)
        return torch.nested.nested_tensor_from_jagged(tensor[:0].flatten(0, 1), offsets)
    shapes = [tuple(component.shape) for component in components]
    ragged = [dim + 1 for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    if len(ragged) > 1:
        raise RuntimeError(
            f"layout=torch.jagged allows one ragged dim, but dims {ragged} vary: use torch.strided"
        )
    dim = ragged[0] if ragged else 1
    lengths = [shape[dim - 1] for shape in shapes]
    return torch.nested.nested_tensor_from_jagged(
        torch.cat(components, dim - 1),
        torch.tensor([0, *lengths], device=tensor.device).cumsum(0),
        jagged_dim=dim,
        min_seqlen=min(lengths),
        max_seqlen=max(lengths),
    )
