"""Functions that are rewritten above autograd, whose own kernels would look at values or hide what
they do. torch then derives their backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_ext import _compat
from torch_ext.program.layers import LAYERS
from torch_ext.program.refusals import MIXES, READS_VALUE, Refusal


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise Refusal(READS_VALUE[0], "Give one_hot its `num_classes`")
    return tensor.new_zeros(*tensor.shape, num_classes).scatter(-1, tensor[..., None], 1)


def _by_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = [-1] + [1] * (x.dim() - 2)
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


def _group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    groups = input.unflatten(1, (num_groups, -1))
    normal = functional.layer_norm(groups, groups.shape[2:], eps=eps)
    return _by_channel(normal.flatten(1, 2), weight, bias)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training:
        raise Refusal(*MIXES)
    scale = (running_var + eps).rsqrt()
    return _by_channel(_by_channel(input, scale, -running_mean * scale), weight, bias)


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    halfway = functional.linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result = (halfway * input1[..., None, :]).sum(-1)
    return result if bias is None else result + bias


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """As a product with each window's values."""
    kernel = weight.shape[2:]

    def by_dim(value: Any) -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * (len(kernel) // len(values))

    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, by_dim(dilation), strict=True)]
    if padding == "same":
        pads = [((span - 1) // 2, span // 2) for span in spans]
    else:
        pads = [(each, each) for each in by_dim(0 if padding == "valid" else padding)]
    windows = functional.pad(input, [side for pair in reversed(pads) for side in pair])
    for dim, (span, step, gap) in enumerate(
        zip(spans, by_dim(stride), by_dim(dilation), strict=True)
    ):
        windows = windows.unfold(2 + dim, span, step)[..., ::gap]
    places = windows.shape[2 : 2 + len(kernel)]
    windows = windows.flatten(2, 1 + len(kernel)).flatten(3).unflatten(1, (groups, -1))
    weight = weight.flatten(2).unflatten(0, (groups, -1))
    if weight.shape[1] == 1 < groups:  # one product for each channel would be slow
        result = (windows * weight[:, 0, :, None]).sum((2, 4))
    else:
        result = torch.einsum("bgcpk,gock->bgop", windows, weight).flatten(1, 2)
    return _by_channel(result.unflatten(2, places), None, bias)


def _pad(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Tensor:
    if mode not in ("reflect", "replicate"):
        return functional.pad(input, pad, mode, value)
    for place, sides in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim, (before, after) = -1 - place, (max(side, 0) for side in sides)
        size = input.shape[dim]
        if mode == "reflect":
            ends = [
                input.narrow(dim, *span).flip(dim) for span in ((1, before), (-1 - after, after))
            ]
        else:
            spans = (0, before), (-1, after)
            ends = [input.narrow(dim, at, 1).repeat_interleave(count, dim) for at, count in spans]
        padded = torch.cat([ends[0], input, ends[1]], dim)
        input = padded.narrow(dim, before - sides[0], size + sum(sides))  # a negative side crops
    return input


def _with_plain_attention(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH):
            return function(*args, **kwargs)

    return run


REWRITES: dict[Any, Callable[..., Any]] = {
    **LAYERS,
    functional.one_hot: _one_hot,
    functional.group_norm: _group_norm,
    torch.group_norm: _group_norm,
    functional.batch_norm: _batch_norm,
    functional.bilinear: _bilinear,
    functional.pad: _pad,
    functional.conv1d: _convolution,
    functional.conv2d: _convolution,
    **{
        function: _with_plain_attention(function)
        for function in (
            functional.scaled_dot_product_attention,
            functional.multi_head_attention_forward,
        )
    },
    # torch.distributions checks its arguments with this. Sampling has a check of its own.
    **dict.fromkeys(_compat.IS_ALL_TRUE, lambda tensor: True),
}

READERS = {
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.data_ptr, Tensor.untyped_storage),
    *(Tensor.__array__, Tensor.__repr__, Tensor.__format__, Tensor.__dlpack__),
}
