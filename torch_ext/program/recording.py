"""Calls a cell once on a small batch, and keeps a tape of its step and a script of its calls."""

import weakref
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from torch_ext import _compat
from torch_ext._in_step import StepMode
from torch_ext.program import refusals, trees
from torch_ext.program.batch_size import SIZES, BatchSizes
from torch_ext.program.functions import READERS, REWRITES
from torch_ext.program.gradients import ONCE_FOR_ALL_STEPS, check_linear, record_backward
from torch_ext.program.hidden import HiddenStatics
from torch_ext.program.refusals import READS_VALUE, Refusal
from torch_ext.program.results import Results, read_results
from torch_ext.program.script import RUN, Call, Script, Static, traits, uncompiled
from torch_ext.program.tape import Tape, map_tensors, tensors_in

Leaf = tuple[tuple[int, ...], torch.dtype, bool]  # a sequence's shape, dtype and requires_grad


class Signature(NamedTuple):
    """What a step may see of a call."""

    input_form: trees.Form
    state_form: trees.Form
    inputs: tuple[Leaf, ...]
    states: tuple[Leaf, ...]
    device: torch.device
    grad_enabled: bool
    autocast: bool
    training: bool
    every_gradient: bool = False  # also of statics that need none now


_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_HOOKS = (Tensor.register_hook, Tensor.grad_fn.__get__)  # type: ignore[union-attr]


class Recording(StepMode):
    results: Results

    def __init__(
        self, cell: torch.nn.Module, signature: Signature, batch: int, is_traced: bool = False
    ) -> None:
        self.tape = Tape(batch, signature.autocast, signature.every_gradient)
        self.hidden = HiddenStatics(signature.device) if is_traced else None
        self.signature, self.batch_sizes = signature, BatchSizes(batch)
        self.has_custom_gradient = self._has_aliases = self._is_compiled = False
        self.read: dict[int, Tensor] = {}  # the statics that any call took, by their ids
        self.sizes: set[int] = set()
        self.lines_in_torch: set[refusals.Source] = set()  # those that compute statics
        self.values: list[tuple[weakref.ref[Tensor], refusals.Source | None]] = []
        self._calls: list[Call] = []
        self._tokens: dict[int | None, Tensor] = {}  # by the value's index
        device = signature.device
        self._devices: dict[Any, Any] = {
            getattr(Tensor, name).__get__: value
            for name, value in (
                ("device", device),
                ("is_cuda", device.type == "cuda"),
                ("is_cpu", device.type == "cpu"),
            )
        }
        with ExitStack() as stack:
            for context in (
                uncompiled,
                _compat.outside_tracing,
                _compat.outside_function_modes if is_traced else nullcontext,
                lambda: torch.inference_mode(False),
                lambda: torch.set_grad_enabled(signature.grad_enabled),
                lambda: saved_tensors_hooks(self._pack, self._unpack),
                lambda: self.tape,
            ):
                stack.enter_context(context())
            self._run(cell)
        self.sizes |= {
            size for entry in self.tape.entries for each in entry.results for size in each.shape
        }

    def _run(self, cell: torch.nn.Module) -> None:
        tape, signature = self.tape, self.signature
        leaves, first_node = [], _compat.next_node_number()
        for name, own in (("input", signature.inputs), ("state", signature.states)):
            for slot, (shape, dtype, requires_grad) in enumerate(own):
                leaf = tape.add_source(name, slot, (tape.batch, *shape), dtype)
                carries = name == "state" and signature.grad_enabled and dtype.is_floating_point
                leaves.append(leaf.requires_grad_(requires_grad or carries))
        given = [leaf.clone() for leaf in leaves]  # a step may change these in place
        self._arguments = [self._token(each) for each in given]
        items = iter(given)
        inputs, state = (trees.unflatten(form, items) for form in signature[:2])
        try:
            with self:
                result = cell(inputs, state)
        finally:
            if tape.unseen:
                raise tape.unseen
        self._result = self._expected(result)
        self._forward_statics, tape.source = len(tape.statics), None
        count = len(signature.inputs)
        self.results = read_results(tape, result, signature.state_form, given[count:])
        wanted = [leaf[2] for leaf in (*signature.inputs, *signature.states)]
        if signature.grad_enabled:
            with tape.paused():
                check_linear([] if self.hidden else tape.statics, first_node)
            with torch.autocast("cpu", enabled=False):
                self.has_custom_gradient |= record_backward(
                    tape, self.results, leaves, wanted, self.read
                )
        self.results.forget_tensors()
        self.has_custom_gradient &= signature.grad_enabled

    def script(self, writes: Any) -> Script:
        statics = self.tape.statics
        return Script(
            (self.signature.input_form, self.signature.state_form),
            self._arguments,
            self._calls,
            self._result,
            list({id(token): token for token in self._tokens.values()}.values()),
            [traits(each) for each in statics],
            dict(list(enumerate(statics))[self._forward_statics :]),
            self._has_aliases,
            writes,
            self._is_compiled,
        )

    # These two keep the caller's hooks, such as checkpointing's, from seeing a recording.
    def _pack(self, tensor: Tensor) -> Any:
        with _compat.no_torch_function(), self.tape.paused():
            if self.hidden and self.tape.index_of(tensor) is None:
                self.hidden.saved.append(tensor)
            kept = tensor if tensor.is_leaf else tensor.detach()  # or a result keeps itself alive
            if self.tape.index_of(tensor) is not None:
                vars(kept).update(vars(tensor))
            return kept, _compat.version(tensor)

    def _unpack(self, packed: Any) -> Tensor:
        tensor, version = packed
        if _compat.version(tensor) != version:
            raise Refusal(
                "changes a tensor in place that its backward needs",
                "Make a new tensor instead",
                self.tape.backward_source(),
            )
        return tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tape, kwargs = self.tape, kwargs or {}
        if tape.busy:
            return func(*args, **kwargs)
        if _compat.transforms_active():
            raise Refusal("uses a transform of torch.func", "Write it with batched operations")
        if self.hidden:
            self.read.update({id(each): each for each in self.hidden.foreign((args, kwargs))})
            with tape.paused():
                args, kwargs = map_tensors(self.hidden.double, (args, kwargs))
        self._is_compiled = self._is_compiled or refusals.is_within_compiled()
        given = list(tensors_in((args, kwargs)))
        statics = [each for each in given if tape.index_of(each) is None]
        if any(torch.nn.parameter.is_lazy(each) for each in statics):
            raise Refusal("has a parameter that is not initialised", "Call the cell once first")
        self.read.update({id(each): each for each in statics})
        self.sizes.update(size for each in statics for size in each.shape)
        grad_enabled = torch.is_grad_enabled()
        if len(statics) == len(given):
            if func is Tensor.register_hook and not args[0].is_leaf:
                raise Refusal("hooks the gradient of a computed weight", ONCE_FOR_ALL_STEPS)
            if func == _SET_DATA:
                tape.check_writable(args[0])
            tape.drew_static_noise = False
            result = self.hidden.run(func, args, kwargs) if self.hidden else func(*args, **kwargs)
            if not any(map(tape.has_batch_dim, tensors_in(result))):
                if tape.drew_static_noise:
                    raise Refusal(
                        "draws noise that all sequences would share",
                        "Give the noise a batch dim, or draw it once before calling the layer",
                    )
                if list(tensors_in(result)):
                    self.lines_in_torch.update(filter(None, [refusals.running_source()]))
                if self.hidden:
                    self.hidden.keep(func, args, kwargs, result)
                expected = self._expected((args, kwargs), takes_operands=False)
                self._calls.append(Call(func, expected[0], expected[1], grad_enabled, RUN))
                return result
        tape.begin_call()
        expected = self._expected((args, kwargs))
        result = self._run_on_rows(func, args, kwargs)
        tokens = map_tensors(self._token, result)
        self._calls.append(Call(func, expected[0], expected[1], grad_enabled, tokens))
        return result

    def _run_on_rows(self, func: Any, args: Any, kwargs: Any) -> Any:
        tape = self.tape
        if func in READERS:
            raise Refusal(*READS_VALUE)
        if func == _SET_DATA:
            raise Refusal("assigns to a tensor's `data`", "Write x + (new - x).detach()")
        if func in self._devices:
            return self._devices[func]
        self.has_custom_gradient |= func in _HOOKS
        args, kwargs = map_tensors(self._on_tape, (args, kwargs))
        tape.in_rows = True
        try:
            with torch.autocast("cpu", enabled=False):
                result = REWRITES.get(func, func)(*args, **kwargs)
        finally:
            tape.in_rows = False
        return self.batch_sizes.watched(result) if func in SIZES else result

    def _on_tape(self, tensor: Tensor) -> Tensor:
        return tensor if self.tape.index_of(tensor) is not None else self.tape.stand_in(tensor)

    def _token(self, tensor: Tensor) -> Tensor:
        """A tensor keeps its token when it is changed in place."""
        if "_step_token" not in vars(tensor):
            with self.tape.paused():
                vars(tensor)["_step_token"] = torch.empty(1, device="cpu")
            self.values.append((weakref.ref(tensor), self.tape.source))
        self._tokens[self.tape.index_of(tensor)] = vars(tensor)["_step_token"]
        return vars(tensor)["_step_token"]

    def _expected(self, value: Any, takes_operands: bool = True) -> Any:
        def expected(tensor: Tensor) -> Any:
            if self.tape.index_of(tensor) is None:
                if not (takes_operands and tensor.numel()):
                    return Static(None, takes_operands)
                self.tape.stand_in(tensor)
                return Static(next(i for i, each in enumerate(self.tape.statics) if each is tensor))
            if "_step_token" in vars(tensor):
                return vars(tensor)["_step_token"]
            # No call returned it, so autograd made it, as an alias of what a Function returned.
            self._has_aliases = True
            return self._tokens[self.tape.origin_of(tensor, self._tokens)]

        return map_tensors(expected, value, numpy.copy)  # an array may be edited in place


refusals.BOUNDARIES.add(Recording._run.__code__)
