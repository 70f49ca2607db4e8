"""One call of a `Recurrent` layer: eager, or under a tracer that runs Python as it is."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_ext import _compat
from torch_ext._in_step import in_step
from torch_ext._ops.common import NO_TORCHSCRIPT
from torch_ext.program import op, tracing, trees
from torch_ext.program.leaves import Leaves
from torch_ext.program.recording import Signature
from torch_ext.program.refusals import Refusal, StepError

# The outputs' form, their leaves and the final states.
Ran = tuple[trees.Form, list[Tensor], list[Tensor]]


@_compat.never_compiled
def run(cell: torch.nn.Module, leaves: Leaves, reverse: bool, may_train_later: bool = True) -> Ran:
    if in_step():
        raise Refusal("calls another Recurrent layer", "Write a loop over that layer's cell")
    if is_compiling() or _compat.is_traced():
        if torch.jit.is_tracing():
            raise RuntimeError(NO_TORCHSCRIPT)
        signature = leaves.graph_signature(cell)
        step, statics = _graph_step(cell, signature, may_train_later)
        tensors = op.trace(leaves.call(step, statics, reverse))
    else:
        signature = leaves.signature(cell)
        step, statics = tracing.current_step(cell, signature)
        if step.sizes.is_read:
            _check_batch(cell, step, signature, len(leaves.states[0]))
        tensors = op.run(leaves.call(step, statics, reverse))
    return step.results.form, *leaves.shaped(step, signature, tensors)


def _check_batch(
    cell: torch.nn.Module, step: tracing.Step, signature: Signature, batch: int
) -> None:
    if step.script is not None:
        return tracing.check_batch(cell, step, batch)
    # A step with a custom gradient has no script to replay, but its forward alone has one.
    with torch.no_grad():
        try:
            forward, _ = tracing.current_step(cell, _with_gradients(signature, False))
        except RuntimeError as error:
            if isinstance(error, StepError):
                raise
            return None  # It cannot run without gradients.
        return tracing.check_batch(cell, forward, batch)


def _graph_step(
    cell: torch.nn.Module, signature: Signature, may_train_later: bool
) -> tuple[tracing.Step, list[Tensor]]:
    """An exported program is not traced again when a caller wants other gradients."""
    if torch.onnx.is_in_onnx_export():
        return tracing.graph_step(cell, _with_gradients(signature, False))
    if not (torch.compiler.is_exporting() and may_train_later):
        return tracing.graph_step(cell, signature)
    try:
        return tracing.graph_step(cell, _with_gradients(signature, True))
    except StepError:
        if signature.grad_enabled:
            raise
    return tracing.graph_step(cell, signature)  # only its backward cannot be fused


def _with_gradients(signature: Signature, wanted: bool) -> Signature:
    inputs, states = (
        tuple((shape, dtype, wanted and dtype.is_floating_point) for shape, dtype, _ in own)
        for own in (signature.inputs, signature.states)
    )
    return signature._replace(
        inputs=inputs, states=states, grad_enabled=wanted, every_gradient=wanted
    )
