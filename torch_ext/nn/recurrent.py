from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext._batch import Lengths
from torch_ext._checks import checked_flag
from torch_ext._ops.common import NO_TORCHSCRIPT
from torch_ext.program import results, running, tracing, trees
from torch_ext.program.arguments import Arguments
from torch_ext.program.loop import over_time
from torch_ext.program.recording import Signature
from torch_ext.program.refusals import Refusal, StepError

__all__ = ["Recurrent", "StepError"]


class Recurrent(torch.nn.Module):
    """Runs a cell of your own over whole sequences, in one native call.

    The results and gradients are those of the Python loop over `cell(x, state)`, for each sequence
    alone. A step that cannot be fused raises `StepError`, which names its line.

    Args:
        cell: takes one step of a batch. It returns the new state, whose first tensor is then the
            step's output, or `(output, new state)`.
        reverse: run from the end of each sequence.
        batch_first: dense inputs, outputs and `reset` are [B, T, ...] in place of [T, B, ...].
    """

    def __init__(
        self, cell: torch.nn.Module, *, reverse: bool = False, batch_first: bool = False
    ) -> None:
        super().__init__()
        if not isinstance(cell, torch.nn.Module):
            raise TypeError(f"cell must be a torch.nn.Module, got {type(cell).__name__}")
        self.cell = cell
        self.reverse = checked_flag(reverse, "reverse")
        self.batch_first = checked_flag(batch_first, "batch_first")

    def forward(
        self,
        inputs: Any,
        state: Any,
        *,
        lengths: Lengths | None = None,
        reset: Any = None,
        reset_state: Any = None,
    ) -> tuple[Any, Any]:
        """Returns the outputs, in the form of the inputs, and the final state.

        Args:
            inputs: a tensor [T, B, ...] of any dtype, a jagged or a packed one, or a tuple, list
                or dict of them.
            state: a tensor [B, ...], or a tuple, list or dict of them. One that the cell returns
                unchanged is a constant of its sequence, which a reset leaves alone.
            lengths: of a dense batch's sequences. Later steps are never read and give zeros.
            reset: bool, in the inputs' form without the features. True cuts before that step.
            reset_state: like `state`; where the state goes at a cut. Zeros by default.
        """
        arguments = Arguments(inputs, state, lengths, reset, reset_state, self.batch_first)
        if _compat.transforms_active() or _compat.in_forward_mode():
            return self._under_transform(arguments)
        if torch.compiler.is_dynamo_compiling():
            from torch_ext.program import compiled  # it imports dynamo, which takes a second

            return arguments.wrap(*compiled.run(self, arguments))
        return arguments.wrap(*running.run(self.cell, arguments, self.reverse))

    def explain(self, inputs: Any, state: Any) -> str:
        """What runs before, in and after the time loop, by the lines of the cell's source."""
        arguments = Arguments(inputs, state, None, None, None, self.batch_first)
        return tracing.explain(self.cell, arguments.signature(self.cell))

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}=True" for name in ("reverse", "batch_first") if getattr(self, name)
        )

    def __prepare_scriptable__(self) -> "Recurrent":
        raise RuntimeError(NO_TORCHSCRIPT)

    # A method, since torch 2.10 takes no module as the argument of a constant function.
    @_compat.constant_when_compiled
    @_compat.never_compiled
    def _examine(self, *signature: Any) -> tuple[str, tuple[tuple[str, ...], ...]]:
        """For dynamo: the refusal, if any, and the attributes that the step sets. Only the cell
        itself shows its lines, its use of the batch size, and state that it hides."""
        try:
            writes = tracing.written_attributes(self.cell, Signature(*signature))
        except StepError as error:
            return str(error), ()
        except (AttributeError, LookupError, RuntimeError, TypeError):
            return "", ()  # It may need what the compiled code has yet to set on it.
        return "", tuple(map(tuple, writes))

    def _under_transform(self, arguments: Arguments) -> tuple[Any, Any]:
        """torch.func and forward mode need to see each operation, so they get the cell's own."""
        forms = []

        def advance(frames: list[Tensor], states: list[Tensor], *_: Any) -> Any:
            x = trees.unflatten(arguments.input_form, iter(frames))
            result = self.cell(x, trees.unflatten(arguments.state_form, iter(states)))
            try:
                output, new = results.split(result, arguments.state_form)
            except Refusal as refusal:
                raise refusal.error(self.cell) from None
            leaves: list[Tensor] = []
            forms.append(trees.flatten(output, leaves))
            return leaves, new

        layout = {key: value for key, value in arguments.layout.items() if key != "longest"}
        given = arguments.inputs, arguments.states, arguments.restarts
        outputs, finals = over_time(advance, *given, self.reverse, **layout)
        return arguments.wrap(forms[0], outputs, finals)
