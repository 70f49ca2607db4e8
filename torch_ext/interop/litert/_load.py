"""Turns a whole TFLite file into one module."""

from collections.abc import Hashable

import torch

from torch_ext.interop._files import check_depth
from torch_ext.interop._layers import located
from torch_ext.interop._network import (
    Body,
    Input,
    Step,
    check_order,
    needed,
    reads,
    refuse_unsupported,
)
from torch_ext.interop.litert import _binding, _operands, _steps, kernels
from torch_ext.interop.litert._conventions import LSTMS
from torch_ext.interop.litert._file import File, Operator, Slot, Subgraph
from torch_ext.interop.litert._grid import Grid
from torch_ext.interop.litert._import import RECURRENT, read_layer
from torch_ext.interop.litert._model import TFLiteModel

_CONTROL = ("WHILE", "IF", "CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
# Inputs that set an operator up, or start a state, and so are not weights.
_SETTINGS = {"ASSIGN_VARIABLE": 1, "FILL": 1, "PADV2": 2, "POW": 1}
_LABEL_LENGTH = 200


def unsupported(file: File) -> list[str]:
    known = {*RECURRENT, *_CONTROL, *kernels.KERNELS}
    return [op.kind for op in file.operators() if op.kind not in known]


def read_model(file: File) -> TFLiteModel:
    refuse_unsupported(unsupported(file))
    if not (file.graphs and file.graphs[0].outputs):
        raise ValueError("the model has no outputs")
    _operands.settle(file)
    return _Builder(file).model


class _Builder:
    def __init__(self, file: File) -> None:
        self._file, main = file, file.graphs[0]
        self._slots = [slot for graph in file.graphs for slot in graph.tensors]
        self._keys = {slot: key for key, slot in enumerate(self._slots)}
        self._bodies: dict[int, Body] = {}
        self._variables: dict[Hashable, None] = {}
        self._setup: list[Step] = []
        self._takes_frames = False
        model = TFLiteModel([_input(x) for x in main.inputs], [y.name for y in main.outputs])
        self.model = model
        model._grids = [slot.grid for slot in main.inputs]
        model._main = self._body(0, 0)
        model._setup, model._variables = Body((), self._setup, ()), list(self._variables)
        self._add_constants()
        model._set_main(model._main)
        known = {*model._members, *model._variables}
        check_order(model._setup, known)
        check_order(model._main, known)
        # A file that takes whole sequences seldom means one call to go on from the last.
        model.stateful = self._takes_frames

    def _body(self, index: int, depth: int) -> Body:
        check_depth(depth)
        if index in self._bodies:
            raise ValueError(f"subgraph {index} must serve one operator, got several")
        if not 0 <= index < len(self._file.graphs):
            raise ValueError(
                f"a subgraph's index must be below {len(self._file.graphs)}, got {index}"
            )
        graph = self._file.graphs[index]
        steps = [self._rounding(x, x.grid) for x in graph.inputs if index == 0 and x.grid]
        for op in graph.operators:
            label = f"{op.kind} operator" + (
                f" {op.output.name[:_LABEL_LENGTH]!r}" if op.outputs else ""
            )
            with located(label):
                if op.kind == "CALL_ONCE":
                    self._setup += self._body(op.options.initSubgraphIndex, depth + 1).steps
                elif op.kind != "VAR_HANDLE":
                    steps.append(self._step(op, label, depth))
        # This drops what only made a recurrent layer's weights.
        kept = {key for step in steps for key in step.outputs if key in self._variables}
        steps = needed(steps, {*self._of(graph.outputs), *kept})
        self._bodies[index] = Body(self._of(graph.inputs), steps, self._of(graph.outputs))
        return self._bodies[index]

    def _rounding(self, slot: Slot, grid: Grid) -> Step:
        """An input of real numbers becomes those of the nearest codes."""
        label = f"input {slot.name[:_LABEL_LENGTH]!r}"
        return Step(label, grid.round, self._of([slot]), self._of([slot]))

    def _of(self, slots: list[Slot] | list[Slot | None]) -> list[Hashable]:
        return [None if slot is None else self._keys[slot] for slot in slots]

    def _step(self, op: Operator, label: str, depth: int) -> Step:
        inputs, outputs = self._of(op.inputs), self._of(op.outputs)
        if op.kind in RECURRENT:
            return self._recurrent(op, label)
        if op.kind == "READ_VARIABLE":
            return Step(label, _steps.copy, [self._variable(op)], outputs)
        if op.kind == "ASSIGN_VARIABLE":
            return Step(label, _steps.copy, inputs[1:], [self._variable(op)])
        if op.kind == "WHILE":
            indices = (op.options.condSubgraphIndex, op.options.bodySubgraphIndex)
            return Step(label, _steps.loop, inputs, outputs, self._subgraphs(indices, depth))
        if op.kind == "IF":
            indices = (op.options.thenSubgraphIndex, op.options.elseSubgraphIndex)
            return Step(label, _steps.branch, inputs, outputs, self._subgraphs(indices, depth))
        return Step(label, _binding.kernel(op), inputs, outputs)

    def _subgraphs(self, indices: tuple[int, int], depth: int) -> list[Body]:
        return [self._body(index, depth + 1) for index in indices]

    def _recurrent(self, op: Operator, label: str) -> Step:
        key = ("layer", self._keys[op.output])
        self.model._add(key, op.output.name, read_layer(op))
        if op.kind == "SVDF":
            states, steps = [op.input(4)], 1
        else:
            states = [op.input(at) for direction in LSTMS[op.kind] for at in direction.states]
            steps = op.input(0).shape[0 if op.options.timeMajor else 1]
        self._takes_frames |= steps == 1
        self._variables |= dict.fromkeys(self._of(states))
        inputs = [key, *self._of([op.input(0), *states])]
        return Step(label, _binding.cell(op), inputs, self._of([*op.outputs, *states]))

    def _variable(self, op: Operator) -> Hashable:
        handle = op.graph.writers.get(op.input(0))
        if handle is None or handle.kind != "VAR_HANDLE":
            raise ValueError("its variable must come from a VAR_HANDLE in the same subgraph")
        key = (handle.options.container or b"", handle.options.sharedName)
        self._variables[key] = None
        self._takes_frames = True
        return key

    def _add_constants(self) -> None:
        bodies = self._bodies.values()
        used = {key for body in bodies for step in body.steps for key in reads(step)}
        used |= {key for body in bodies for key in body.outputs}
        for graph in self._file.graphs:
            for slot in graph.tensors:
                key = self._keys[slot]
                if key in used and (slot.is_constant or _is_empty_constant(graph, slot)):
                    value = slot.read(f"the constant {slot.name!r}")
                    if value.is_floating_point() and _is_weight(graph, slot, value):
                        value = torch.nn.Parameter(value)
                    self.model._add(key, slot.name, value)


def _is_empty_constant(graph: Subgraph, slot: Slot) -> bool:
    return 0 in slot.shape and slot not in graph.writers and slot not in graph.given


def _is_weight(graph: Subgraph, slot: Slot, value: torch.Tensor) -> bool:
    forms = [slot, *(op.output for op in graph.readers[slot] if op.kind == "DEQUANTIZE")]
    uses = [(op, form) for form in forms for op in graph.readers[form]]
    if any(op.kind in _SETTINGS and op.input(_SETTINGS[op.kind]) is form for op, form in uses):
        return False
    if any(op.kind == "WHILE" for op, _ in uses) and not value.any():
        return False
    return value.dim() > 0 and value.numel() > 0 and all(x.isfinite() for x in value.aminmax())


def _input(slot: Slot) -> Input:
    signature = slot.entry.shapeSignature
    sizes = slot.shape if signature is None or not len(signature) else signature.tolist()
    return Input(slot.name, [None if size < 0 else size for size in sizes], _real_type(slot))


def _real_type(slot: Slot) -> torch.dtype:
    return torch.float32 if slot.is_quantised or slot.dtype.is_floating_point else slot.dtype
