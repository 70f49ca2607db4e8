"""Keeps a cell's step program current, and refuses a step that a program would not equal."""

import gc
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext.program import explanation, graph, operations, products
from torch_ext.program.batch_size import UNLIKE_BATCHES, BatchSizes
from torch_ext.program.lowering import arithmetic_dtype, lower
from torch_ext.program.recording import Recording, Signature
from torch_ext.program.refusals import DEPENDS_ON_BATCH, KEEPS_STATE, Refusal
from torch_ext.program.results import Results
from torch_ext.program.script import Script
from torch_ext.program.side_effects import Attribute, Snapshot
from torch_ext.program.tape import Entry, Number, Tape, memory_order

_KEPT_TEMPLATES, _KEPT_STEPS = 64, 16
_SMALL_BATCH, _RARE_BATCH = 3, 37
Record = Callable[[int], Recording]  # takes a batch size


@dataclass
class Step:
    program: str
    dtype: torch.dtype  # of its arithmetic
    results: Results
    orders: list[tuple[int, ...] | None]  # that makes each static contiguous, where it is not
    has_noise: bool
    sizes: BatchSizes  # of its recording
    script: Script | None  # None if only a new recording can tell that the step is the same

    def operands(self, statics: list[Tensor]) -> list[Tensor]:
        """The statics as the op takes them."""
        dtype = self.dtype
        if any(self.orders):
            pairs = zip(statics, self.orders, strict=True)
            statics = [each if order is None else each.permute(order) for each, order in pairs]
        return [each if each.dtype is dtype else each.to(dtype) for each in statics]


_steps: "weakref.WeakKeyDictionary[torch.nn.Module, dict[Signature, Step]]" = (
    weakref.WeakKeyDictionary()
)
_templates: dict[Any, graph.Template] = {}  # by tape
_lock = threading.RLock()  # recording changes the cell for a moment


@_compat.never_compiled
def current_step(cell: torch.nn.Module, signature: Signature) -> tuple[Step, list[Tensor]]:
    """The step as the cell takes it now, and its statics."""
    known = _steps.get(cell)
    step = known.get(signature) if known else None
    if step is not None and step.script is not None:
        if step.script.writes:
            with _lock:
                statics = step.script.replay(cell)
        else:
            statics = step.script.replay(cell)
        if statics is not None:
            return step, statics
    with _lock:
        try:
            step, statics = _record(cell, signature, step)
        except Refusal as refusal:
            raise refusal.error(cell) from None
        _remember(_steps.setdefault(cell, {}), signature, step, _KEPT_STEPS)
    return step, statics


def check_batch(cell: torch.nn.Module, step: Step, batch: int) -> None:
    """Once for each size, that the cell takes the same step with it."""
    if step.script is not None and batch not in step.sizes.tried:
        with _lock:
            try:
                step.sizes.try_others(step.script, cell, [batch])
            except Refusal as refusal:
                raise refusal.error(cell) from None


def graph_step(cell: torch.nn.Module, signature: Signature) -> tuple[Step, list[Tensor]]:
    """`current_step` under a tracer, which sees only how the cell computes its statics."""
    with _lock:
        try:
            recording, _, template = _recorded(cell, signature, None, is_traced=True)
        except Refusal as refusal:
            raise refusal.error(cell) from None
    assert recording.hidden is not None
    statics = recording.hidden.show(recording.tape.statics)
    return _step(recording, template, None), statics


def explain(cell: torch.nn.Module, signature: Signature) -> str:
    """From a new recording, since a program that cells share has none of their lines."""
    step, _ = current_step(cell, signature)
    with _lock, Snapshot(cell):
        recording = Recording(cell, signature, step.sizes.batch)
    nodes = _nodes(recording.tape)
    program = graph.Template(nodes, False).text(recording.tape.numbers)
    return explanation.explain(nodes, program, sorted(recording.lines_in_torch))


def _remember(table: dict[Any, Any], key: Any, value: Any, most: int) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]


def _nodes(tape: Tape) -> list[graph.Node]:
    with _compat.outside_tracing(), _compat.no_torch_function():
        return products.rearranged(lower(tape))


def _traced(
    record: Record, cell: torch.nn.Module, signature: Signature, least: int, earlier: Step | None
) -> tuple[Recording, list[Attribute], graph.Template]:
    leaves = (*signature.inputs, *signature.states)
    sizes = {size for shape, _, _ in leaves for size in shape}
    for tensor in itertools.chain(cell.parameters(), cell.buffers()):
        sizes.update(() if torch.nn.parameter.is_lazy(tensor) else tensor.shape)
    batch = earlier.sizes.batch if earlier else None
    while True:
        candidates = _batch_sizes(sizes, least)
        batch = batch or next(candidates)
        recording, writes = _steady_recording(record, cell, batch, is_new=earlier is None)
        key = _key(recording)
        # Another cell's tape may have had a number of its own where this one has the batch size.
        template = _templates.get(key)
        if template is not None and (earlier or not recording.batch_sizes.is_read):
            break
        second_batch = next(each for each in candidates if each != batch)
        with Snapshot(cell):
            second = record(second_batch)
        # A size of the cell's own that one batch size divides would be taken for the batch's.
        shared = recording.sizes & second.sizes
        if not any(size and (size % batch == 0 or size % second_batch == 0) for size in shared):
            if template is None:
                template = graph.Template(_nodes(recording.tape), recording.has_custom_gradient)
            _check_any_batch(recording.tape, second.tape)
            break
        sizes, batch = sizes | shared, None
    recording.batch_sizes.confirm()
    _remember(_templates, key, template, _KEPT_TEMPLATES)
    return recording, writes, template


def _recorded(
    cell: torch.nn.Module, signature: Signature, earlier: Step | None, is_traced: bool = False
) -> tuple[Recording, list[Attribute], graph.Template]:
    def record(batch: int) -> Recording:
        return Recording(cell, signature, batch, is_traced)

    try:
        return _traced(record, cell, signature, _SMALL_BATCH, earlier)
    except Refusal:
        pass  # perhaps for a size of the cell's own that passed for the batch's
    return _traced(record, cell, signature, _RARE_BATCH, None)


def _record(
    cell: torch.nn.Module, signature: Signature, earlier: Step | None
) -> tuple[Step, list[Tensor]]:
    recording, writes, template = _recorded(cell, signature, earlier)
    if recording.has_custom_gradient:
        return _step(recording, template, None), recording.tape.statics
    # The recording was hidden from the caller's hooks, which must see the statics.
    script = recording.script(writes)
    if (statics := script.replay(cell)) is None:
        raise _not_steady()
    recording.batch_sizes.try_others(script, cell, UNLIKE_BATCHES)
    return _step(recording, template, script), statics


def written_attributes(cell: torch.nn.Module, signature: Signature) -> list[Attribute]:
    """Those that the step sets for its own use. Raises StepError if it cannot be fused."""
    with _lock:
        try:
            return _recorded(cell, signature, None)[1]
        except Refusal as refusal:
            raise refusal.error(cell) from None


def _step(recording: Recording, template: graph.Template, script: Script | None) -> Step:
    tape = recording.tape
    return Step(
        template.text(tape.numbers),
        arithmetic_dtype(tape),
        recording.results,
        [None if each.is_contiguous() else memory_order(each) for each in tape.statics],
        any(entry.name == "noise" for entry in tape.entries),
        recording.batch_sizes,
        script,
    )


def _key(recording: Recording) -> Any:
    # A number that fills an integer tensor is rounded on the way, so it is part of the program.
    tape = recording.tape
    fills = [
        e.args[0]
        for e in tape.entries
        if e.name == "full" and not e.results[0].dtype.is_floating_point
    ]
    rounded = tuple(tape.numbers[each.index] for each in fills if isinstance(each, Number))
    return tuple(tape.entries), rounded, recording.has_custom_gradient


def _batch_sizes(sizes: set[int], least: int) -> Iterator[int]:
    """Primes that divide none of the cell's sizes, so that any multiple of one is the batch's."""
    for candidate in itertools.count(least, 2):
        is_prime = all(candidate % each for each in range(3, math.isqrt(candidate) + 1))
        if is_prime and all(size % candidate for size in sizes if size):
            yield candidate


def _steady_recording(
    record: Record, cell: torch.nn.Module, batch: int, is_new: bool
) -> tuple[Recording, list[Attribute]]:
    """Also gives the attributes that the step sets for its own use, as weight_norm's hook does."""
    with Snapshot(cell) as before:
        recording = record(batch)
        writes, drew = before.assigned(), before.drew_in_python()
        if is_new or writes or drew or before.first_state() or _key(recording) not in _templates:
            _check_steady(record, cell, recording, drew)
    for attempt in range(2):
        kept = [source for value, source in recording.values if value() is not None]
        if not kept:
            return recording, writes
        if attempt == 0:
            gc.collect()
    raise Refusal(
        "keeps one of its values outside `state`, where it would be of one step",
        KEEPS_STATE,
        kept[-1],
    )


def _not_steady(source: Any = None) -> Refusal:
    return Refusal("does something else each time that it is called", KEEPS_STATE, source)


def _check_steady(record: Record, cell: torch.nn.Module, first: Recording, drew: bool) -> None:
    """Takes further steps, as the loop would, to see whether anything outside `state` moves on."""
    earlier = first
    for is_last in (False, True):
        between = Snapshot(cell)
        later = record(first.tape.batch)
        first.values += later.values
        if drew and between.drew_in_python():
            raise Refusal(
                "draws random numbers in Python or NumPy",
                "Draw them with torch.rand, with a batch dim, and choose with torch.where",
            )
        if (attribute := between.first_state()) is not None:
            raise Refusal(f"keeps state outside `state`, in its attribute {attribute}", KEEPS_STATE)
        if (place := _first_difference(first.tape, later.tape, lambda a, b: a == b)) is not None:
            raise _not_steady(first.tape.sources[place])
        made = earlier.tape.made
        if not any(_compat.storage_id(each) in made for each in later.read.values()):
            return
        if is_last:  # after the first step, it may have been a cache
            raise Refusal("reads a tensor that an earlier step kept outside `state`", KEEPS_STATE)
        earlier = later


def _first_difference(a: Tape, b: Tape, is_same: Any) -> int | None:
    def numbers(tape: Tape, entry: Entry) -> str:
        return repr([tape.numbers[each.index] for each in entry.args if isinstance(each, Number)])

    for place, (x, y) in enumerate(zip(a.entries, b.entries, strict=False)):
        if not is_same(x, y) or numbers(a, x) != numbers(b, y):
            return place
    return None


def _check_any_batch(a: Tape, b: Tape) -> None:
    def scales(x: Any, y: Any) -> bool:
        if isinstance(x, tuple) and isinstance(y, tuple):
            return len(x) == len(y) and all(map(scales, x, y))
        return x == y or (type(x) is type(y) is int and x * b.batch == y * a.batch)

    def is_same(x: Entry, y: Entry) -> bool:
        if (x.name, x.op, x.kwargs, len(x.results)) != (y.name, y.op, y.kwargs, len(y.results)):
            return False
        takes_sizes = x.op is not None and x.op.overloadpacket.__name__ in operations.TAKE_SIZES
        shapes = [tuple(each.shape for each in entry.results) for entry in (x, y)]
        return scales(*shapes) and (scales(x.args, y.args) if takes_sizes else x.args == y.args)

    if (place := _first_difference(a, b, is_same)) is not None:
        raise Refusal(*DEPENDS_ON_BATCH, a.sources[place])
