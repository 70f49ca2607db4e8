"""The stream of a frozen `Recurrent`, whose packed program is bound natively to its states."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext._batch import Lengths, lengths_tensor
from torch_ext._checks import CallError, check_tensor, checked_size
from torch_ext._ops.common import resolved
from torch_ext._ops.prepared import EAGER, route
from torch_ext.frozen import _native
from torch_ext.frozen._program import PackedProgram
from torch_ext.frozen._stack_stream import users_methods
from torch_ext.frozen._stream import FLOATS, NOT_PLAIN, Stream
from torch_ext.program import trees
from torch_ext.program.arguments import Arguments
from torch_ext.program.leaves import features


class ProgramStream(Stream):
    __slots__ = ("_form", "_dtypes", "_program", "_number", "_owner", "_is_plain", "_holds")

    _BATCH_DIM = 0

    def __init__(self, layer: Any, batch_size: int | None, state: Any) -> None:
        leaves: list[Any] = []
        self._layer, self._form = layer, trees.flatten(state, leaves)
        self._check_layer()
        if not leaves:
            raise TypeError(
                "a Recurrent layer's stream needs `state`, its first state, got "
                f"{trees.describe(state)}"
            )
        names = trees.paths(self._form, "state")
        for name, leaf in zip(names, leaves, strict=True):
            check_tensor(leaf, name)
            if leaf.is_nested or not leaf.dim() or not leaf.numel():
                raise CallError(f"{name} must be a dense tensor [batch, ...] that is not empty")
        rows = len(leaves[0])
        self._size = size = checked_size(rows if batch_size is None else batch_size, "batch_size")
        pairs = zip(leaves, names, strict=True)
        self._dtypes = [_native.accepted_leaf(leaf.detach(), name).dtype for leaf, name in pairs]
        with torch.inference_mode(False):  # so that they can be set in either mode
            self._states = [torch.empty(size, *leaf.shape[1:], **FLOATS) for leaf in leaves]
        parts = zip(self._checked(state, 1 if rows == 1 else size), self._states, strict=True)
        self._start = [given.clone().expand_as(own) for given, own in parts]
        self._program: PackedProgram | None = None  # the first frame tells which
        self._holds: Callable[[], bool] = bool
        self._number, self._is_plain = 0, False
        self.reset()

    @_compat.never_compiled
    def __call__(self, frame: Any) -> Any:
        if self._is_plain and type(frame) is Tensor and self._holds() and route(frame) == EAGER:
            output = _native.program_step(self._number, frame)
            if output is not None:
                return output
        leaves, form = self._leaves(frame, "frame", 0)
        outputs = self._run([leaf[None] for leaf in leaves], form, None)
        return self._wrapped([output[0] for output in outputs])

    @_compat.never_compiled
    def run(self, chunk: Any, lengths: Lengths | None = None) -> Any:
        leaves, form = self._leaves(chunk, "chunk", 1)
        counts = None if lengths is None else lengths_tensor(lengths, leaves[0])
        return self._wrapped(self._run(leaves, form, counts))

    def _leaves(self, given: Any, name: str, batch_dim: int) -> tuple[list[Tensor], trees.Form]:
        leaves: list[Any] = []
        form = trees.flatten(given, leaves)
        if not leaves:
            raise TypeError(f"{name} must hold at least one tensor, got {trees.describe(given)}")
        for place, path in enumerate(trees.paths(form, name)):
            check_tensor(leaf := leaves[place], path)
            if leaf.is_nested or leaf.shape[: batch_dim + 1] != (
                *leaves[0].shape[:batch_dim],
                self._size,
            ):
                got = "a nested tensor" if leaf.is_nested else list(leaf.shape)
                raise CallError(
                    f"{path} must have shape [{'T, ' * batch_dim}{self._size}, ...], got {got}"
                )
            leaves[place] = _native.accepted_leaf(leaf, path)
        return leaves, form

    def _run(self, leaves: list[Tensor], form: trees.Form, lengths: Tensor | None) -> list[Tensor]:
        if torch.compiler.is_dynamo_compiling():
            return _compat.uncompiled(ProgramStream._run)(self, leaves, form, lengths)
        if not all(map(_compat.is_readable, leaves)) or _compat.is_traced():
            raise RuntimeError(NOT_PLAIN)
        program, kinds = self._program, tuple([(x.shape[2:], x.dtype, False) for x in leaves])
        if not (
            program
            and (form, kinds) == (program.signature.input_form, program.signature.inputs)
            and self._holds()
        ):
            program = self._bind(leaves, form)
        step = program.step
        inputs = [resolved(features(leaf, 2, torch.float32)) for leaf in leaves]
        seed = int(torch.randint(1 << 62, (), device="cpu")) if step.has_noise else 0
        outputs = _native.program_chunk(self._number, inputs, lengths, seed)
        if len(outputs) != len(step.results.leaves):
            raise RuntimeError(NOT_PLAIN)
        return step.results.shaped(outputs)

    def _wrapped(self, outputs: list[Tensor]) -> Any:
        assert self._program
        return trees.unflatten(self._program.step.results.form, iter(outputs))

    def _bind(self, leaves: list[Tensor], form: trees.Form) -> PackedProgram:
        self._check_layer()
        no_steps = trees.unflatten(form, (leaf[:0] for leaf in leaves))
        arguments = Arguments(no_steps, self.state, None, None, None, False)
        program = self._layer._program(arguments)
        step, results = program.step, program.step.results
        self._owner = _native.BoundProgram(
            program.code,
            program.matrices,
            step.program,
            [features(leaf[:0], 2, torch.float32) for leaf in leaves],
            [self._states[place] for place in results.carried],
            [self._states[place] for place in results.constants],
            program.statics,
        )
        self._program, self._number, self._holds = program, self._owner.number, program.watch.holds
        ends = [*(leaf[:2] for leaf in program.signature.inputs), *results.leaves]
        are_vectors = all(len(shape) == 1 and dtype == torch.float32 for shape, dtype in ends)
        self._is_plain = are_vectors and form is results.form is None and not step.has_noise
        return program

    def _check_layer(self) -> None:
        layer = self._layer
        if layer.reverse:
            raise ValueError(
                "a layer with reverse=True cannot stream: it starts from the last frame, which has "
                "not come yet"
            )
        if users_methods(layer) or any(_compat.forward_hook_tables(layer)[:2]):
            raise ValueError(
                "a Recurrent layer with hooks or a forward of your own cannot stream: give them to "
                "its cell, where they are part of the step"
            )

    def _in_form(self, states: list[Tensor]) -> Any:
        return trees.unflatten(self._form, map(Tensor.to, states, self._dtypes))

    def _named_parts(self, state: Any) -> Sequence[tuple[str, Any]]:
        leaves = trees.leaves_like(self._form, state)
        if leaves is None:
            raise TypeError(
                f"state must have the structure of the stream's, {trees.describe(self.state)}, got "
                f"{trees.describe(state)}"
            )
        return list(zip(trees.paths(self._form, "state"), leaves, strict=True))

    def _as_held(self, part: Tensor, name: str, place: int) -> Tensor:
        part = _native.accepted_leaf(part, name)
        if part.dtype != self._dtypes[place]:
            raise CallError(f"{name} must be {self._dtypes[place]}, as it was, got {part.dtype}")
        return part.float()
