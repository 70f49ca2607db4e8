"""A frozen `Recurrent`.

Only a call shows which weights are the matrices of products. So the cell's modules are frozen one
by one, and the first call with each form of input makes a packed program from them.
"""

from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat, nn
from torch_ext._batch import Lengths
from torch_ext.frozen import _native
from torch_ext.frozen._base import Weight
from torch_ext.frozen._exporting import exported_program
from torch_ext.frozen._layer import FROZEN, Frozen
from torch_ext.frozen._program import PackedProgram, thawed
from torch_ext.frozen._program_stream import ProgramStream
from torch_ext.frozen._stream import Stream
from torch_ext.program.arguments import Arguments
from torch_ext.program.call import Call
from torch_ext.program.recording import Signature

_KEPT_PROGRAMS = 8
_FROZEN_ARGUMENTS = Call._fields.index("reverse") + 1  # the frozen op lacks the later ones
_PLAIN: dict[str, Any] = {"grad_enabled": False, "autocast": False}


class FrozenRecurrent(Frozen, nn.Recurrent):  # type: ignore[misc]
    _unfrozen = nn.Recurrent
    _programs: dict[Signature, PackedProgram]

    def forward(
        self,
        inputs: Any,
        state: Any,
        *,
        lengths: Lengths | None = None,
        reset: Any = None,
        reset_state: Any = None,
    ) -> tuple[Any, Any]:
        return self._run(inputs, state, lengths, reset, reset_state)

    @_compat.never_compiled
    def _run(self, *given: Any) -> tuple[Any, Any]:
        if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
            return _compat.uncompiled(FrozenRecurrent._run)(self, *given)
        arguments = Arguments(*given, self.batch_first)  # type: ignore[call-arg]
        program = self._program(arguments)
        call = arguments.call(program.step, program.statics, self.reverse)
        results = _native.run_program(program.code, program.matrices, *call[:_FROZEN_ARGUMENTS])
        return arguments.results(program.step, program.signature, results)

    def _program(self, arguments: Arguments) -> PackedProgram:
        for name, leaves in (
            ("inputs", arguments.inputs),
            ("state", arguments.states),
            ("reset_state", arguments.restarts),
        ):
            leaves[:] = [x if x is None else _native.accepted_leaf(x, name) for x in leaves]  # type: ignore[misc]
        if torch.compiler.is_exporting():
            return exported_program(self, arguments.graph_signature(self.cell)._replace(**_PLAIN))
        signature = arguments.signature(self.cell)._replace(**_PLAIN)
        program = self._programs.get(signature)
        if program is None or not program.watch.holds():
            if len(self._programs) >= _KEPT_PROGRAMS:
                self._programs.clear()
            program = self._programs[signature] = PackedProgram(self, signature)
        return program

    def explain(self, inputs: Any, state: Any) -> str:
        with torch.no_grad():
            layer = nn.Recurrent(thawed(self.cell), batch_first=self.batch_first)
            return layer.explain(inputs, state)

    def extra_repr(self) -> str:
        return super().extra_repr().removeprefix(", ")

    @staticmethod
    def _pack(layer: Any, dtype: torch.dtype) -> dict[str, Weight]:
        return {}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        *making, state = super().__reduce_ex__(protocol)
        del state["_programs"]
        return *making, state

    def _prepare(self) -> None:
        super()._prepare()
        self._programs = {}

    def _new_stream(self, batch_size: int | None, state: Any) -> Stream:
        return ProgramStream(self, batch_size, state)


class FrozenPart(Frozen):
    """Any other module of such a cell. It only holds its weights, so that they cannot be edited."""

    _unfrozen = torch.nn.Module

    @staticmethod
    def _pack(layer: Any, dtype: torch.dtype) -> dict[str, Weight]:
        if isinstance(layer, Frozen):
            return {name: layer._widened(name) for name in layer._frozen}
        return {name: value.detach().clone() for name, value in own_weights(layer).items()}


def own_weights(module: torch.nn.Module) -> dict[str, Tensor]:
    """The float tensors that the module itself adds to a state dict."""
    named = _compat.own_parameters(module) | _compat.saved_buffers(module)
    return {
        name: value
        for name, value in named.items()
        if type(value) in (Tensor, torch.nn.Parameter)
        and (value.dtype, value.layout) == (torch.float32, torch.strided)
    }


FROZEN[nn.Recurrent], FROZEN[torch.nn.Module] = FrozenRecurrent, FrozenPart
