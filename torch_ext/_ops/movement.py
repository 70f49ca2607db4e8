"""The masking and broadcasting ops. Each is linear in its first argument, and its gradient is
another of them, so they differentiate to any order."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext._library import RULES
from torch_ext._ops.autograd import is_differentiated
from torch_ext._ops.common import native_op, runner
from torch_ext._ops.prepared import RECORDED, TRACED, route


class LinearOp:
    """adjoint(grad, the first argument's shape, *the mask's layout, if any) gives the gradient.

    mapped(op, input, *the other arguments) runs `op` on an input with one more leading dim.
    """

    def __init__(
        self,
        name: str,
        fake: Callable[..., Tensor],
        adjoint: Callable[..., Tensor],
        mapped: Callable[..., Tensor],
    ) -> None:
        self.adjoint, self.mapped = adjoint, mapped
        self.public, self.inference = native_op(name, fake), native_op(f"_{name}_inference", fake)
        self.infer = runner(self.inference)
        RULES.impl(self.inference, torch.library.fallthrough_kernel, "Autograd")
        RULES.impl(name, self._autograd_kernel, "Autograd", with_keyset=True)
        RULES.impl(name, partial(_Linear.apply, self), _compat.BEFORE_TRANSFORMS)
        torch.library.register_vmap(self.inference, self._vmap_rule)

    def __call__(self, input: Tensor, *rest: Any) -> Tensor:
        way = route(input)
        if way == TRACED:
            return self.public(input, *rest)
        return _record(self, input, *rest) if way == RECORDED else self.infer(input, *rest)

    def _autograd_kernel(self, keys: Any, input: Tensor, *rest: Any) -> Tensor:
        if is_differentiated(input):
            return _record(self, input, *rest)
        return _compat.call_below_autograd(self.public, keys, input, *rest)

    def _vmap_rule(self, info: Any, dims: Any, input: Tensor, *rest: Any) -> tuple[Tensor, int]:
        if any(isinstance(dim, int) for dim in dims[1:]):
            raise ValueError("vmap cannot map over a mask, offsets or padding, only over the data")
        # Not through __call__: an autograd.Function cannot be applied inside a batching rule.
        return self.mapped(self.inference, input.movedim(dims[0], 0), *rest), 0


class _Linear(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(op: LinearOp, *args: Any) -> Tensor:
        return op.infer(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.op, ctx.shape = inputs[0], inputs[1].shape
        if isinstance(inputs[2], Tensor):  # the masking ops: a mask, offsets and lengths
            ctx.save_for_backward(*inputs[2:5])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        others = (None,) * (len(ctx.needs_input_grad) - 2)
        return None, ctx.op.adjoint(grad, ctx.shape, *ctx.saved_tensors), *others


_record = _compat.bare_apply(_Linear)


def _fake_resize(input: Tensor, shape: Any) -> Tensor:
    return input.new_empty(shape)


def _sum_to_shape(grad: Tensor, shape: Any) -> Tensor:
    if not grad.is_complex():
        return sum_to(grad, shape)
    return torch.view_as_complex(sum_to(torch.view_as_real(grad.resolve_conj()), [*shape, 2]))


def _mapped_broadcast(op: Any, input: Tensor, shape: Any) -> Tensor:
    count, *own = input.shape
    return op(input.reshape(count, *[1] * (len(shape) - len(own)), *own), [count, *shape])


def _mapped_sum(op: Any, input: Tensor, shape: Any) -> Tensor:
    count, *own = input.shape
    return op(input, [count, *[1] * (len(own) - len(shape)), *shape]).view(count, *shape)


def _mapped_as_feature(op: Any, input: Tensor, *rest: Any) -> Tensor:
    return op(input.movedim(0, -1), *rest).movedim(-1, 0)


broadcast_to: LinearOp = LinearOp("broadcast_to", _fake_resize, _sum_to_shape, _mapped_broadcast)
sum_to: LinearOp = LinearOp(
    "sum_to", _fake_resize, lambda grad, shape: broadcast_to(grad, shape), _mapped_sum
)
mask_pack: LinearOp = LinearOp(
    "mask_pack",
    lambda input, mask, offsets, lengths, rows: input.new_empty((rows, *input.shape[2:])),
    lambda grad, shape, *rest: mask_unpack(grad, *rest, None),
    _mapped_as_feature,
)
mask_unpack: LinearOp = LinearOp(
    "mask_unpack",
    lambda values, mask, *_: values.new_empty((*mask.shape, *values.shape[1:])),
    lambda grad, shape, *rest: mask_pack(grad, *rest, shape[0]),
    _mapped_as_feature,
)


def _fake_mask_offsets(mask: Tensor) -> list[Tensor]:
    counts = [torch.library.get_ctx().new_dynamic_size() for _ in range(3)]
    return [mask.new_empty(mask.shape[0] + 1, dtype=torch.int64), mask.new_empty((*counts, 0))]


# Gives the offsets, and an empty tensor of shape [total, shortest, longest, 0].
mask_offsets = native_op("mask_offsets", _fake_mask_offsets)
