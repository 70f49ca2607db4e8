"""The ways back from a nested tensor to a padded one."""

from typing import Any

import torch
from torch import Tensor

from torch_ext._checks import check_storage
from torch_ext._compat import cached_extremes, ragged_dim
from torch_ext._ops.movement import mask_unpack


def unmask(nt: Tensor, mask: Tensor, padding: complex = 0) -> Tensor:
    """Puts a nested tensor's rows back where a [B, T] mask took them from, and pads the rest."""
    _check_nested(nt)
    if not isinstance(mask, Tensor) or mask.is_nested or mask.dim() != 2 or len(mask) != nt.size(0):
        dense = isinstance(mask, Tensor) and not mask.is_nested
        got = f"shape {list(mask.shape)}" if dense else type(mask).__name__
        raise RuntimeError(f"mask must be a dense tensor of shape [{nt.size(0)}, T], got {got}")
    check_storage(mask, "mask")
    values, offsets, lengths = _rows(nt)
    if isinstance(padding, Tensor) or not hasattr(padding, "real"):
        raise TypeError(f"padding must be a number, got {type(padding).__name__}")
    if not (values.is_floating_point() or values.is_complex()) and padding.real % 1 != 0:
        raise ValueError(f"padding must be a whole number for {values.dtype} values, got {padding}")
    fill = None if padding == 0 else values.new_full((), padding)  # type: ignore[arg-type]
    return mask_unpack(values, mask.to(torch.bool), offsets, lengths, fill)


def to_tensor_mask(nt: Tensor, mask_dim: int | str | None = None) -> tuple[Tensor, Tensor]:
    """Pads the components with zeros to their largest sizes; returns that and a bool mask.

    Args:
        mask_dim: the mask's rank. By default it ends with a jagged tensor's ragged dim, and is
            full for a strided one. "smallest" is the lowest rank that describes the padding.
    """
    _check_nested(nt)
    if mask_dim not in (None, "smallest") and not (
        isinstance(mask_dim, int) and 0 <= mask_dim <= nt.dim()
    ):
        raise RuntimeError(
            f"mask_dim must be None, 'smallest' or in [0, {nt.dim()}], got {mask_dim!r}"
        )
    tensor, mask = _pad_jagged(nt) if nt.layout == torch.jagged else _pad_strided(nt)
    if mask_dim is None:
        return tensor, mask
    if isinstance(mask_dim, int) and mask_dim >= mask.dim():
        widened = mask.view(*mask.shape, *[1] * (mask_dim - mask.dim()))
        return tensor, widened.expand(tensor.shape[:mask_dim]).contiguous()
    while mask.dim() > (mask_dim if isinstance(mask_dim, int) else 0):
        some = mask.any(-1)
        if (some & ~mask.all(-1)).any():
            if mask_dim == "smallest":
                break
            raise RuntimeError(
                f"mask_dim={mask_dim} is too small: these components need at least {mask.dim()}"
            )
        mask = some
    return tensor, mask


def _check_nested(nt: object) -> None:
    if not isinstance(nt, Tensor) or not nt.is_nested:
        kind = "a dense one" if isinstance(nt, Tensor) else type(nt).__name__
        raise TypeError(f"nt must be a nested tensor, got {kind}")


def _rows(nt: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """The values, offsets and lengths of a tensor that is ragged in dim 1 alone."""
    if nt.layout == torch.jagged and ragged_dim(nt) == 1:
        return nt.values(), nt.offsets(), nt.lengths()
    components = nt.unbind()
    if nt.dim() < 2 or len({component.shape[1:] for component in components}) != 1:
        shapes = [list(component.shape) for component in components[:4]]
        raise RuntimeError(f"nt's components must differ only in their first dim, got {shapes}")
    lengths = torch.tensor([0, *map(len, components)], device=nt.device)
    return torch.cat(components), lengths.cumsum(0), None


def _pad_jagged(nt: Any) -> tuple[Tensor, Tensor]:
    dim, offsets, given = ragged_dim(nt), nt.offsets(), nt.lengths()
    lengths = offsets[1:] - offsets[:-1] if given is None else given
    _, width = cached_extremes(nt)
    if width is None:
        width = lengths.max().item() if len(lengths) else 0
    mask = torch.arange(width, device=nt.device) < lengths[:, None]
    tensor = mask_unpack(nt.values().movedim(dim - 1, 0), mask, offsets, given, None)
    if dim == 1:
        return tensor, mask
    tensor = tensor.movedim(1, dim).contiguous()
    mask = mask.view(len(mask), *[1] * (dim - 1), width)
    return tensor, mask.expand(tensor.shape[: dim + 1]).contiguous()


def _pad_strided(nt: Tensor) -> tuple[Tensor, Tensor]:
    components = nt.unbind()
    if not components:
        empty = torch.empty(0, dtype=nt.dtype, device=nt.device)
        return empty, empty.bool()
    sizes = [max(along) for along in zip(*(part.shape for part in components), strict=True)]
    mask = torch.zeros((len(components), *sizes), dtype=torch.bool, device=nt.device)
    for row, component in enumerate(components):
        mask[row][tuple(slice(size) for size in component.shape)] = True
    values = torch.cat([component.flatten() for component in components])
    offsets = torch.tensor([0, *(part.numel() for part in components)], device=nt.device).cumsum(0)
    flat = mask.view(len(mask), mask[0].numel())
    return mask_unpack(values, flat, offsets, None, None).view(mask.shape), mask
