"""Records what a step and its backward do to the batch's tensors, in a few of torch's operations.

A tensor that holds something for each sequence is a *row* tensor, and all others are *static*.
Row tensors here are small stand-ins on the CPU, whose values mean nothing.
"""

import bisect
import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext.program import operations, rules
from torch_ext.program.refusals import (
    KEEPS_STATE,
    NOT_FUSED,
    READS_VALUE,
    Refusal,
    Source,
    running_source,
)

_HALF_TYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True, slots=True)
class Value:
    index: int
    detached: bool = False


@dataclass(frozen=True, slots=True)
class Number:
    """A float of the tape's, kept apart so that annealing it makes no new program."""

    index: int


class Result(NamedTuple):
    value: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Entry(NamedTuple):
    name: str
    args: tuple[Any, ...]
    results: tuple[Result, ...] = ()
    op: Any = None  # for an operation that only moves elements, which is run again on labels
    kwargs: tuple[tuple[str, Any], ...] = ()


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[Tensor], Any], value: Any, on_arrays: Any = None) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if on_arrays and isinstance(value, numpy.ndarray):
        return on_arrays(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item, on_arrays) for key, item in value.items()}
    if not isinstance(value, (tuple, list)) or isinstance(value, torch.Size):
        return value
    items = [map_tensors(function, item, on_arrays) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dims from the slowest to the fastest, in which a transposed weight needs no copy."""
    order = tuple(range(tensor.dim()))
    return (
        order if tensor.is_contiguous() else tuple(sorted(order, key=lambda d: -tensor.stride()[d]))
    )


class Tape(_compat.DispatchMode):
    _serials = itertools.count()

    def __init__(self, batch: int, widens_halves: bool, every_gradient: bool) -> None:
        super().__init__()
        self._every_gradient = every_gradient
        self.batch, self._widens_halves, self._serial = batch, widens_halves, next(self._serials)
        self.entries: list[Entry] = []
        self.sources: list[Source | None] = []
        self.numbers: list[float] = []
        self.statics: list[Tensor] = []
        self.stand_ins: dict[int, Tensor] = {}  # by the id of the static
        self.made: dict[int, Tensor] = {}  # the statics that this step made, by their storage
        self.in_rows = self.backward = self.drew_static_noise = self.busy = False
        self.source: Source | None = None
        self.unseen: Refusal | None = None  # kept, since TorchScript replaces what is raised in it
        self.foreign_nodes: set[Any] = set()
        self._calls: list[tuple[int, Source | None]] = []
        self._count = self._depth = 0
        self._differentiable: set[int] = set()
        self._detached: set[int] = set()
        self._frozen_storages: set[int] = set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = before

    def index_of(self, tensor: Tensor) -> int | None:
        serial, index = vars(tensor).get("_step_value", (self._serial, None))
        if serial != self._serial:
            raise Refusal("reads a tensor that an earlier step kept outside `state`", KEEPS_STATE)
        return index

    def origin_of(self, alias: Tensor, known: Container[int | None]) -> int | None:
        """The nearest of the known values from which an alias comes."""
        index = self.index_of(alias)
        for entry in reversed(self.entries):
            if index not in known and any(each.value == index for each in entry.results):
                index = entry.args[0].index
        return index

    def has_batch_dim(self, tensor: Tensor) -> bool:
        return any(size and size % self.batch == 0 for size in tensor.shape)

    def begin_call(self) -> None:
        self.source = running_source()
        self._calls.append((_compat.next_node_number(), self.source))

    def add_source(self, name: str, slot: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with self.paused():
            tensor = torch.zeros(shape, dtype=dtype, device="cpu")
            return self.add(name, (slot,), tensor)

    def add_sink(self, name: str, slot: int, tensor: Tensor) -> None:
        tensor = self._known(tensor)
        self._mark_detached(torch.ops.aten.clone.default, [tensor])
        self.add(name, (slot, tensor))

    def stand_in(self, static: Tensor) -> Tensor:
        """A leaf on the CPU, which cuts the static's own history off."""
        if id(static) not in self.stand_ins:
            if static.layout != torch.strided or static.is_nested or static.is_quantized:
                raise Refusal("uses a sparse, nested or quantised tensor", "Make it a dense one")
            with self.paused():
                widens = self._widens_halves and static.dtype in _HALF_TYPES
                dtype, order = torch.float32 if widens else static.dtype, memory_order(static)
                leaf = torch.empty_permuted(static.shape, order, dtype=dtype, device="cpu").zero_()
                if leaf.numel():
                    self.add("static", (len(self.statics), order), leaf)
                    self.statics.append(static)
                    is_forced = self._every_gradient and dtype.is_floating_point
                    leaf.requires_grad = static.requires_grad or is_forced
                else:
                    self.add("full", (0, None), leaf)
                    self.made[id(static)] = static  # keeps the id taken
                self.stand_ins[id(static)] = leaf
                self._frozen_storages |= {_compat.storage_id(each) for each in (leaf, static)}
        return self.stand_ins[id(static)]

    def add(
        self, name: str, args: Any, result: Any = None, op: Any = None, kwargs: Any = None
    ) -> Any:
        """Records `result` as coming from these arguments."""
        arguments = self._encoded(args, name in operations.TAKE_NUMBERS)
        results = []
        for tensor in tensors_in(result):
            if tensor.is_complex():
                raise Refusal("uses complex numbers", "Keep the real and imaginary parts apart")
            vars(tensor)["_step_value"] = self._serial, self._count
            results.append(Result(self._count, tuple(tensor.shape), tensor.stride(), tensor.dtype))
            if tensor.is_floating_point() and any(
                self.index_of(each) in self._differentiable for each in tensors_in(args)
            ):
                self._differentiable.add(self._count)
            self._count += 1
        named = tuple((key, self._encoded(value, False)) for key, value in (kwargs or {}).items())
        self.entries.append(Entry(name, arguments, tuple(results), op, named))
        self.sources.append(self.source)
        return result

    def _encoded(self, value: Any, takes_numbers: bool) -> Any:
        if isinstance(value, Tensor):
            index = self.index_of(value)
            assert index is not None
            return Value(index, index in self._detached)
        if isinstance(value, (tuple, list)):
            return tuple([self._encoded(item, takes_numbers) for item in value])
        if isinstance(value, int) and not isinstance(value, bool):
            return int(value)
        if takes_numbers and isinstance(value, float) and value not in (0, 1):
            self.numbers.append(value)
            return Number(len(self.numbers) - 1)
        return value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.busy:
            return op(*args, **kwargs)
        with _compat.no_torch_function():
            if self._depth:
                return self._record(op, args, kwargs)
            given = list(tensors_in((args, kwargs)))
            if self.backward:
                self.source = self.backward_source()
            elif not self.in_rows and all(self.index_of(each) is None for each in given):
                return self._run_static(op, args, kwargs)
            elif not (self.in_rows or op.is_view) and running_source():
                self.unseen = Refusal(
                    "calls TorchScript or other code whose operations Python does not see",
                    "Call the function or module as it was before scripting",
                )
                raise self.unseen
            self._mark_detached(op, given)
            return self._record(op, args, kwargs)

    def backward_source(self) -> Source | None:
        """The user's own backward that runs now, or else the line whose gradient this is."""
        node = _compat.running_node()
        if node in self.foreign_nodes:
            raise Refusal(
                "gives an autograd.Function two weights, one computed from the other",
                "Compute the second inside the Function",
            )
        if node is None:
            return None
        call = bisect.bisect(self._calls, _compat.node_number(node), key=lambda each: each[0])
        return running_source() or self._calls[max(call - 1, 0)][1]

    def _mark_detached(self, op: Any, given: list[Tensor]) -> None:
        """Only the reference needs to know, for its own gradients."""
        self._detached = set()
        written = _compat.written_arguments(op)
        for place, tensor in enumerate(() if self.backward else given):
            index = self.index_of(tensor)
            if index is not None and tensor.requires_grad:
                self._differentiable.add(index)
            follows = tensor.requires_grad and torch.is_grad_enabled()
            if index in self._differentiable and not (follows or op.is_view or place in written):
                self._detached.add(index)

    def check_writable(self, static: Tensor) -> None:
        """Only one that this step made, and has not yet used on the batch, may change."""
        storage = _compat.storage_id(static)
        if storage not in self.made or storage in self._frozen_storages:
            raise _changes_static()

    def _run_static(self, op: Any, args: Any, kwargs: Any) -> Any:
        for place, name in _compat.written_arguments(op).items():
            for tensor in tensors_in(args[place] if place < len(args) else kwargs.get(name)):
                self.check_writable(tensor)
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.drew_static_noise = True
            devices = {each.device for each in tensors_in(args)} | {kwargs.get("device")}
            with torch.random.fork_rng([each for each in devices if each and each.type == "cuda"]):
                result = op(*args, **kwargs)
        else:
            result = op(*args, **kwargs)
        if not op.is_view or op is torch.ops.aten.lift_fresh.default:
            self.made.update({_compat.storage_id(each): each for each in tensors_in(result)})
        return result

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = op.overloadpacket.__name__ if op.namespace == "aten" else str(op.overloadpacket)
        if name == "lift_fresh":
            return self._literal(args[0])
        args, kwargs = map_tensors(self._known, (args, kwargs))
        if kwargs.pop("generator", None) is not None:
            raise Refusal("draws from a generator of its own", "Leave `generator` out")
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        if name in operations.READ_VALUES:
            raise Refusal(*READS_VALUE)
        if name in rules.RULES:
            result = self._expand(rules.RULES[name], (self, *args), kwargs)
            if result is not NotImplemented:
                return result
        if name in operations.FILLS:
            value, like = operations.FILLS[name](*args), args[0] if "_like" in name else None
            return self.add("full", (value, like), op(*args, **kwargs))
        if name in operations.COMPUTE:
            return self._computed(name, op, args, kwargs)
        if _compat.is_composite(op):
            return self._expand(_compat.composite, (op, *args), kwargs)
        if operations.moves_elements(op, name):
            return self.add("move", args, op(*args, **kwargs), op, kwargs)
        if name.endswith("_") and (pure := getattr(torch.ops.aten, name[:-1], None)):
            return self._expand(lambda: args[0].copy_(pure(*args, **kwargs)), (), {})
        where = " in its backward" if self.backward else ""
        raise Refusal(f"uses {name}{where}, which is not fused", NOT_FUSED, self.source)

    def _computed(self, name: str, op: Any, args: Any, kwargs: Any) -> Any:
        if name == "copy_" and _compat.storage_id(args[0]) in self._frozen_storages:
            raise _changes_static()
        if "out" in kwargs:
            raise Refusal(f"gives {name} an `out` tensor", "Use the result that it returns")
        safe = list(args)
        if name in operations.INDEX_PLACES:  # a stand-in's values may be out of range
            place = operations.INDEX_PLACES[name]
            safe[place] = torch.zeros_like(args[place])
        return self.add(name, args, op(*safe, **kwargs))

    def _expand(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._depth += 1
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            self._depth -= 1

    def _known(self, tensor: Tensor) -> Tensor:
        if self.index_of(tensor) is not None:
            return tensor
        # Forward has replaced its statics already, so what is left there is one of torch's numbers.
        return self.stand_in(tensor) if self.backward else self._literal(tensor)

    def _literal(self, tensor: Tensor) -> Tensor:
        if tensor.dim() == 0:
            return self.add("full", (tensor.item(), None), tensor.cpu().clone())
        return self.add("literal", (tuple(tensor.flatten().tolist()),), tensor.cpu().clone())


def _changes_static() -> Refusal:
    return Refusal(
        "changes a parameter, a buffer or another shared tensor in place",
        "Change it before calling the layer, or pass it in `state` and return its new value",
    )
