"""Turns a tape into a step program's nodes, by running it again on labels."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from torch_ext.program import graph, operations
from torch_ext.program.labels import DETACHED, ZERO, Builder, Labels
from torch_ext.program.operations import INDEX_FITS, INTEGER_FITS
from torch_ext.program.refusals import DEPENDS_ON_BATCH, MIXES, Refusal
from torch_ext.program.sequences import LABEL, Layout, layout_of
from torch_ext.program.tape import Entry, Number, Result, Tape, Value, tensors_in

_MAY_OVERFLOW = {
    *("input", "state", "static", "_to_copy", "copy_"),
    *("abs", "add", "sub", "mul", "pow", "sum", "cumsum", "bmm", "scatter_add"),
}
_ROUNDINGS = {
    torch.float32: "to_float32",
    torch.bfloat16: "to_bfloat16",
    torch.float16: "to_float16",
}


def arithmetic_dtype(tape: Tape) -> torch.dtype:
    """A number that torch wraps in a tensor is float64 too, but widens nothing."""
    results = (each for entry in tape.entries for each in entry.results)
    is_wide = any(each.dtype == torch.float64 and each.shape for each in results)
    return torch.float64 if is_wide else torch.float32


def lower(tape: Tape) -> list[graph.Node]:
    return _Lowering(tape).run()


def _values_in(args: Any) -> Iterator[Value]:
    for each in args:
        if isinstance(each, Value):
            yield each
        elif isinstance(each, tuple):
            yield from _values_in(each)


def _from_memory_order(flat: Labels, shape: Sequence[int], order: Sequence[int]) -> Labels:
    return flat.reshape([shape[dim] for dim in order]).transpose(numpy.argsort(order))


class _Lowering:
    def __init__(self, tape: Tape) -> None:
        self.tape, self.batch, self.build = tape, tape.batch, Builder()
        self.values: dict[int, Tensor] = {}  # torch's own views then alias as the step's do
        self.dtypes = {each.value: each.dtype for entry in tape.entries for each in entry.results}
        self.constants = next(entry.args[0] for entry in tape.entries if entry.name == "constants")
        self.largest_integer = 2 / torch.finfo(arithmetic_dtype(tape)).eps - 1
        given = (
            entry.results[0].dtype for entry in tape.entries if entry.name in ("input", "state")
        )
        self.leaf_bytes = min((d.itemsize for d in given if d.is_floating_point), default=4)
        self.streams, self.backward = 0, False
        self.static_orders: dict[int, tuple[int, ...]] = {}

    def run(self) -> list[graph.Node]:
        entries = self.tape.entries
        last_uses = {
            each.value: step for step, entry in enumerate(entries) for each in entry.results
        }
        last_uses |= {v.index: step for step, e in enumerate(entries) for v in _values_in(e.args)}
        for step, (entry, source) in enumerate(zip(entries, self.tape.sources, strict=True)):
            self.build.source = source
            try:
                self._run(entry)
            except Refusal as refusal:
                refusal.source = source or self._origin(step)
                raise
            for index in [v.index for v in _values_in(entry.args)] + [
                r.value for r in entry.results
            ]:
                if last_uses[index] == step:
                    self.values.pop(index, None)
        kept = (*graph.SINKS, "input", "state", "constant", "static", "d_next")
        nodes = graph.in_order([node for node in self.build.nodes if node.op in kept])
        for node in nodes:
            if node.op == "row_numbers":
                raise Refusal(*DEPENDS_ON_BATCH, node.source)
        return nodes

    def _origin(self, step: int) -> Any:
        """For a result that is refused: the line that made it."""
        wanted = {value.index for value in _values_in(self.tape.entries[step].args)}
        made = zip(self.tape.entries, self.tape.sources, strict=True)
        return next((s for e, s in made if any(each.value in wanted for each in e.results)), None)

    def _tensor(self, arg: Any) -> Any:
        if isinstance(arg, Value):
            labels = self.values[arg.index]
            return labels | DETACHED if arg.detached else labels
        return [self._tensor(each) for each in arg] if isinstance(arg, tuple) else arg

    def _labels(self, arg: Any) -> Labels:
        if isinstance(arg, (Number, int, float)):
            return self.build.numbers([arg]).reshape(())
        return self._tensor(arg).numpy()

    def _run(self, entry: Entry) -> None:
        name, args = entry.name, entry.args
        if name == "move":
            made = entry.op(*self._tensor(args), **{k: self._tensor(v) for k, v in entry.kwargs})
            is_copy = not (
                entry.op.is_view
                or "unsafe" in str(entry.op)
                or torch.Tag.inplace_view in entry.op.tags
            )
            for result, labels in zip(entry.results, tensors_in(made), strict=True):
                self.values[result.value] = self._laid_out(labels, result) if is_copy else labels
        elif name in graph.SINKS:
            self._sink(name, args[0], self._labels(args[1]))
        elif not entry.results:
            self.backward |= name == "backward"
        else:
            result = entry.results[0]
            labels = self._compute(name, args, result)
            if name in _MAY_OVERFLOW and labels.size:
                self._require_integers(name, args, labels, result.dtype)
            tensor = torch.from_numpy(numpy.array(labels))  # a copy, which may be changed in place
            if name == "copy_":
                self.values[result.value] = self.values[args[0].index].copy_(tensor)
            else:
                self.values[result.value] = self._laid_out(tensor, result)

    def _laid_out(self, labels: Tensor, result: Result) -> Tensor:
        if (labels.shape, labels.stride()) == (result.shape, result.strides):
            return labels
        return labels.new_empty_strided(result.shape, result.strides).copy_(labels)

    def _compute(self, name: str, args: Any, result: Result) -> Labels:
        if name in ("input", "state", "d_output", "d_next"):
            return self._source(name, args[0], result.shape)
        empty = any(not self.values[each.index].numel() for each in _values_in(args))
        if not math.prod(result.shape) or (empty and name in ("sum", "bmm")):
            return numpy.full(result.shape, ZERO)
        if name in operations.MAPS:
            arity = 3 if name == "where" else 1 if name == "round" else 2
            return self._map(name, [self._labels(each) for each in args[:arity]], result.strides)
        return getattr(self, f"_{name.strip('_')}")(result, *args)

    def _source(self, name: str, slot: int, shape: Sequence[int]) -> Labels:
        if name == "state" and slot in self.constants:
            name, slot = "constant", self.constants.index(slot)
        elif name == "state":
            slot -= sum(each < slot for each in self.constants)
        width = math.prod(shape[1:])
        labels = self.build.node(name, (1, 1, max(width, 1)), slot=slot)
        if not width:
            return numpy.full(shape, ZERO)
        return Layout(self.batch, -len(shape)).of_all(labels.reshape(1, *shape[1:]))

    def _sink(self, name: str, slot: int, labels: Labels) -> None:
        if name == "d_static":
            own = Layout(self.batch, None).of_one(labels).transpose(self.static_orders[slot])
            return self.build.sink(name, slot, own)
        if not labels.size:
            return None
        if name == "require":
            return self.build.require(layout_of(self.batch, labels).of_one(labels), slot)
        return self.build.sink(name, slot, Layout(self.batch, -labels.ndim).of_one(labels))

    def _require_integers(self, name: str, args: Any, labels: Labels, dtype: torch.dtype) -> None:
        """Integers are held as floats, which is exact until they grow too large or would wrap."""
        if dtype.is_floating_point or dtype == torch.bool:
            return
        if name in ("_to_copy", "copy_"):
            source = self.dtypes[args[name == "copy_"].index]
            if source == torch.bool or (
                not source.is_floating_point and torch.promote_types(source, dtype) == dtype
            ):
                return
        limits, largest = torch.iinfo(dtype), self.largest_integer
        own = layout_of(self.batch, labels).of_one(labels)
        self.build.require_within(
            own, max(limits.min, -largest), min(limits.max, largest), INTEGER_FITS
        )

    def _map(self, name: str, operands: list[Labels], strides: Sequence[int] = ()) -> Labels:
        layout = layout_of(self.batch, *operands)
        own = numpy.broadcast_arrays(*map(layout.of_one, operands))
        # In the order of torch's result, which follows that of the operands.
        order = sorted(range(own[0].ndim), key=lambda dim: -strides[dim] if strides else dim)
        labels = self.build.map(name, *(each.transpose(order) for each in own))
        return layout.of_all(labels.transpose(numpy.argsort(order).astype(int)))

    def _static(self, result: Result, slot: int, order: tuple[int, ...]) -> Labels:
        self.static_orders[slot] = order
        labels = self.build.node("static", (1, 1, math.prod(result.shape)), slot=slot)
        return _from_memory_order(labels, result.shape, order) if order else labels.reshape(())

    def _full(self, result: Result, value: Any, like: Value | None) -> Labels:
        if not result.dtype.is_floating_point:
            value = self.tape.numbers[value.index] if isinstance(value, Number) else value
            value = bool(value) if result.dtype == torch.bool else int(value)
        labels = numpy.full(result.shape, self._labels(value))
        # Noise that is drawn in its place must know whose each element is.
        merged = any(size % self.batch == 0 and size > self.batch for size in result.shape)
        return labels | self._labels(like) & ~LABEL if like is not None and merged else labels

    def _literal(self, result: Result, values: Sequence[float]) -> Labels:
        return self.build.numbers(values).reshape(result.shape)

    def _row_numbers(self, result: Result) -> Labels:
        return Layout(self.batch, -1).of_all(self.build.node("row_numbers", (1, 1, 1)))

    def _noise(self, result: Result, like: Value) -> Labels:
        layout = layout_of(self.batch, self._labels(like))
        if layout.dim is None or self.backward:
            raise Refusal(
                "draws noise in its backward"
                if self.backward
                else "draws noise that all sequences would share",
                "Draw it in forward, with a batch dim",
            )
        shape = list(result.shape)
        shape[layout.dim] //= self.batch
        self.streams += 1
        labels = self.build.node("noise", (1, 1, math.prod(shape)), slot=self.streams)
        return layout.of_all(labels.reshape(shape))

    def _copy(self, result: Result, _: Value, source: Value, *rest: Any) -> Labels:
        return numpy.broadcast_to(self._to_copy(result, source), result.shape)

    def _to_copy(self, result: Result, source: Value) -> Labels:
        labels, old, new = self._labels(source), self.dtypes[source.index], result.dtype
        if new == torch.bool != old:
            return self._map("ne", [labels, numpy.array(ZERO)])
        if old.is_floating_point and not new.is_floating_point:
            return self._map("trunc", [labels])
        # The call's own half type is carried as float32, so only a narrower one rounds.
        rounds = new.is_floating_point and new != old and new.itemsize < self.leaf_bytes
        return self._map(_ROUNDINGS[new], [labels]) if rounds and not self.backward else labels

    def _reduce(self, op: str, labels: Labels, dims: Any, result: Result) -> Labels:
        layout = layout_of(self.batch, labels)
        dims = [dim % labels.ndim for dim in dims or range(labels.ndim)] if labels.ndim else []
        own = layout.of_one(labels)
        shape = [1 if dim in dims else size for dim, size in enumerate(own.shape)]
        rows = numpy.moveaxis(own, dims, range(-len(dims), 0)).reshape(math.prod(shape), -1)
        reduced = self.build.reduce(op, rows).reshape(shape)
        if layout.dim is None or layout.dim + labels.ndim not in dims:
            return layout.of_all(reduced).reshape(result.shape)
        if op != "sum" or not self.backward:
            raise Refusal(*MIXES)
        return self.build.total(reduced).reshape(result.shape)

    def _sum(self, result: Result, x: Value, dims: Any = None, *_: Any) -> Labels:
        return self._reduce("sum", self._labels(x), dims, result)

    def _amax(self, result: Result, x: Value, dims: Any = None, *_: Any) -> Labels:
        return self._reduce("max", self._labels(x), dims, result)

    def _along(self, dim: int, *tensors: Labels) -> tuple[Layout, list[Labels]]:
        """One sequence's labels, with `dim` last."""
        layout = layout_of(self.batch, *(each.take([0], dim) for each in tensors))
        if any(each.shape[dim] % self.batch == 0 for each in tensors):
            raise Refusal(*MIXES)
        return layout, [numpy.moveaxis(layout.of_one(each), dim, -1) for each in tensors]

    def _cumsum(self, result: Result, x: Value, dim: int) -> Labels:
        layout, (own,) = self._along(dim, self._labels(x))
        sums = self.build.cumsum(own.reshape(-1, own.shape[-1])).reshape(own.shape)
        return layout.of_all(numpy.moveaxis(sums, -1, dim))

    def _bmm(self, result: Result, first: Value, second: Value) -> Labels:
        a, b = self._labels(first), self._labels(second)
        left, right = layout_of(self.batch, a), layout_of(self.batch, b)
        if left.dim == -3:
            left = right = layout_of(self.batch, a[:, :1, :1], b[:, :1, :1])
        elif left.dim == -1 and self.backward:
            left = layout_of(self.batch, a[:, :1], b.transpose(0, 2, 1)[:, :1])
            pairs = zip(left.of_one(a), left._replace(dim=-2).of_one(b), strict=True)
            return numpy.stack([self.build.matmul_total(*pair) for pair in pairs])
        elif left.dim == -1 or (left.dim and right.dim):
            raise Refusal(*MIXES)
        product = self.build.matmul(left.of_one(a), right.of_one(b))
        return (left if left.dim else right).of_all(product)

    def _checked_index(self, index: Labels, count: int) -> Labels:
        self.build.require_within(index, 0, count - 1, INDEX_FITS)
        return index.reshape(-1)

    def _positions(self, index: Labels, count: int) -> Labels:
        """In a flattened matrix with that many columns, of indices for each of its rows."""
        index = self._checked_index(index, count).reshape(-1, index.shape[-1])
        starts = self.build.numbers(range(0, len(index) * count, count))
        return self.build.map("add", index, starts[:, None]).reshape(-1)

    def _like_index(self, labels: Labels, index: Labels, dim: int | None) -> Labels:
        """gather and scatter use only as much of their other tensors as the index covers."""
        kept = None if dim is None else dim % index.ndim
        return labels[tuple(slice(None if d == kept else n) for d, n in enumerate(index.shape))]

    def _gather(self, result: Result, x: Value, dim: int, at: Value, *_: Any) -> Labels:
        index = self._labels(at)
        layout, (own, index) = self._along(
            dim, self._like_index(self._labels(x), index, dim), index
        )
        taken = self.build.take(own.reshape(-1, 1), self._positions(index, own.shape[-1]))
        return layout.of_all(numpy.moveaxis(taken.reshape(index.shape), -1, dim))

    def _scatter_add(self, result: Result, x: Value, dim: int, at: Value, given: Value) -> Labels:
        labels, index = self._labels(x).copy(), self._labels(at)
        part, values = (
            self._like_index(labels, index, dim),
            self._like_index(self._labels(given), index, None),
        )
        layout, (own, index, values) = self._along(dim, part, index, values)
        sums = self.build.put(
            "put", values.reshape(-1, 1), self._positions(index, own.shape[-1]), own.size
        )
        part[...] = layout.of_all(
            numpy.moveaxis(self.build.map("add", own, sums.reshape(own.shape)), -1, dim)
        )
        return labels

    def _embedding(self, result: Result, table: Value, at: Value, *_: Any) -> Labels:
        index = self._labels(at)[..., None]
        layout, shared = (
            layout_of(self.batch, index),
            Layout(self.batch, None).of_one(self._labels(table)),
        )
        own = layout.of_one(index)
        rows = self.build.take(shared, self._checked_index(own, len(shared)))
        return layout.of_all(rows.reshape(*own.shape[:-1], -1))

    def _embedding_total(self, result: Result, given: Value, at: Value) -> Labels:
        rows, index = self._labels(given), self._labels(at)[..., None]
        layout = layout_of(self.batch, rows, index)
        if layout.dim is not None and not self.backward:
            raise Refusal(*MIXES)
        rows, index = (
            layout.of_one(rows).reshape(-1, rows.shape[-1]),
            layout.of_one(index).reshape(-1),
        )
        return self.build.put(
            "put" if layout.dim is None else "put_total", rows, index, result.shape[0]
        )
