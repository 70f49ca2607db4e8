"""Registers a sequence op's rules, and sends each call down the cheapest route that is right.

Every sequence op takes (input, weights, states, lengths, offsets, batch_sizes, reset, batch_first,
*options) and returns [output, *final states]. csrc/ops/sequence_op.h lists its four entry points.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_ext._ops import autograd, vmap
from torch_ext._ops.fake import register_fake
from torch_ext._ops.library import RULES, explain_missing_cuda
from torch_ext._ops.shapes import Shapes

OptionalTensors = Sequence[Tensor | None]
PLAIN_LAYOUT = (None, None, None, None, False)
_AUTOCAST_DEVICES = ("cpu", "cuda")


class SequenceOp:
    def __init__(
        self,
        name: str,
        shapes: Callable[..., Shapes],
        reference: Callable[..., list[Tensor]],
        state_batch_dim: int,
    ) -> None:
        self.name, self.shapes, self.reference = name, shapes, reference
        names = (name, f"_{name}_inference", f"_{name}_forward", f"_{name}_backward")
        ops = [getattr(torch.ops.torch_ext, each).default for each in names]
        self.public, self.inference, self.forward, self.backward = ops
        for each in names:
            explain_missing_cuda(each)
        for each in names[1:]:
            RULES.impl(each, torch.library.fallthrough_kernel, "Autograd")
        RULES.impl(name, self._autograd_kernel, "Autograd", with_keyset=True)
        RULES.impl(name, self._under_transform, "FuncTorchDynamicLayerFrontMode")
        for device in _AUTOCAST_DEVICES:
            torch.library.register_autocast(self.public, device, torch.float32)
        self._defaults = tuple(each.default_value for each in self.inference._schema.arguments)
        self._usual_options = self._defaults[3 + len(PLAIN_LAYOUT) :]
        for op in (self.public, self.inference):
            register_fake(op, lambda *args: self._fake_forward(*self._filled(args))[:-1])
        larger_batch = vmap.as_larger_batch(self.inference, state_batch_dim)
        torch.library.register_vmap(
            self.inference,
            lambda info, dims, *args: larger_batch(
                info, dims + (None,) * (len(self._defaults) - len(dims)), *self._filled(args)
            ),
        )
        for op, fake in ((self.forward, self._fake_forward), (self.backward, _fake_backward)):
            register_fake(op, fake)
            torch.library.register_vmap(op, vmap.one_by_one(op))

    def __call__(
        self,
        input: Tensor,
        weights: OptionalTensors,
        states: OptionalTensors,
        layout: tuple[Any, ...],
        options: tuple[Any, ...],
    ) -> Sequence[Tensor]:
        if (
            torch.compiler.is_compiling()
            or torch._C._is_any_autocast_enabled()
            or torch._C._are_functorch_transforms_active()
        ):
            if torch.onnx.is_in_onnx_export():
                from torch_ext.interop.onnx import _export

                return _export.write(self, input, weights, states, *layout, *options)
            # The compiler of torch 2.10 skips the op's own autocast rule.
            return self.public(*_autocast(input, weights, states), *layout, *options)
        if _is_differentiated(input, weights, states):
            return autograd.apply(self, input, weights, states, *layout, *options)
        if options != self._usual_options:
            return self.inference(input, weights, states, *layout, *options)
        if layout is PLAIN_LAYOUT:
            return self.inference(input, weights, states)
        return self.inference(input, weights, states, *layout)

    def _filled(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves off trailing arguments that have their default."""
        return args + self._defaults[len(args) :]

    def _under_transform(self, *args: Any) -> Sequence[Tensor]:
        """torch.func sees through an autograd.Function only before it unwraps the tensors."""
        args = (*_autocast(*args[:3]), *args[3:])
        if autograd.may_differentiate():
            return autograd.apply(self, *args)
        return self.inference(*args)

    def _autograd_kernel(self, keys: Any, *args: Any) -> Sequence[Tensor]:
        if _is_differentiated(*args[:3]):
            return autograd.apply(self, *args)
        with torch._C._AutoDispatchBelowAutograd():
            return self.public.redispatch(keys & torch._C._after_autograd_keyset, *args)

    def _fake_forward(self, input: Tensor, *rest: Any) -> list[Tensor]:
        shapes = self.checked_shapes(input, *rest)
        return [
            input.new_empty((*input.shape[:-1], shapes.output_width)),
            *(input.new_empty(shape) for shape in shapes.states),
            input.new_empty(shapes.saved, dtype=torch.promote_types(input.dtype, torch.float32)),
        ]

    def checked_shapes(
        self,
        input: Tensor,
        weights: OptionalTensors,
        states: OptionalTensors,
        lengths: Tensor | None,
        offsets: Tensor | None,
        batch_sizes: Tensor | None,
        reset: Tensor | None,
        batch_first: bool,
        *options: Any,
    ) -> Shapes:
        """For a traced or meta call, where no kernel runs to compare the sizes."""
        dense = batch_sizes is None and offsets is None
        matrix: Any = weights[0]
        _check_traced(input, "input", (*[None] * (2 if dense else 1), matrix.shape[-1]))
        batch: Any
        if type(batch_sizes) is Tensor:  # real, beside meta data
            batch, rows = int(batch_sizes[:1].sum()), input.shape[0]
        elif batch_sizes is not None:
            batch, rows = torch.library.get_ctx().new_dynamic_size(), input.shape[0]
        elif offsets is not None:
            batch, rows = offsets.shape[0] - 1, input.shape[0]
        else:
            batch, rows = input.shape[0 if batch_first else 1], input.shape[0] * input.shape[1]
        shapes = self.shapes(batch, rows, weights, *options)
        for state, shape in zip(states, shapes.states, strict=True):
            _check_traced(state, "the initial state", shape)
        _check_traced(lengths, "lengths", (batch,))
        _check_traced(reset, "reset", input.shape[:-1])
        return shapes


def _check_traced(tensor: Tensor | None, name: str, shape: Sequence[Any]) -> None:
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


def _fake_backward(
    grads: OptionalTensors,
    saved: Tensor,
    wants_input: bool,
    wants_weights: bool,
    input: Tensor,
    weights: OptionalTensors,
    states: OptionalTensors,
    *rest: Any,
) -> list[Tensor]:
    sources = [*([input] if wants_input else []), *(weights if wants_weights else []), *states]
    return [source.new_empty(source.shape) for source in sources if source is not None]


def _is_differentiated(input: Tensor, weights: OptionalTensors, states: OptionalTensors) -> bool:
    # Forward mode is not supported, but must be refused rather than lose its tangents.
    if forward_ad._current_level >= 0:
        given = [t for t in (input, *weights, *states) if t is not None]
        if any(forward_ad.unpack_dual(t).tangent is not None for t in given):
            return True
    return torch.is_grad_enabled() and torch._C._any_requires_grad(input, *weights, *states)


def _autocast(input: Tensor, *groups: OptionalTensors) -> Any:
    """What the public op's autocast rule does."""
    device = input.device.type
    if device not in _AUTOCAST_DEVICES or not torch.is_autocast_enabled(device):
        return input, *groups

    def widen(t: Tensor | None) -> Tensor | None:
        return t.float() if t is not None and t.dtype in (torch.float16, torch.bfloat16) else t

    return widen(input), *([widen(t) for t in group] for group in groups)
