"""Builds a step program's nodes from arrays of *labels*.

A label names one element of one node. An array of them stands for a tensor of one sequence, so a
view, a slice or a broadcast is simply done to the labels. When a node reads an array, its labels
are matched to strides, and only those that fit none are copied.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy

from torch_ext.program.graph import ROW, TOTAL, UNIFORM, Loops, Node, Use
from torch_ext.program.refusals import MIXES, Refusal, Source

Labels = Any  # a numpy array of int64

_NODE_SHIFT, _NODES = 32, 1 << 18
_COLUMN = (1 << _NODE_SHIFT) - 1
DETACHED = 1 << 50
ZERO = 0  # so that torch's own padding gives it
MAX_WIDTH = 1 << 28
_EXACT_INTEGERS = 1 << 24
_MOST_RUNS, _MOST_PARTS, _NARROWEST_PRODUCT = 64, 4, 4


def _cuts(flat: Labels) -> set[int] | None:
    """The counts of elements after which the stride changes, if nested loops give these labels."""
    cuts, covered = set(), 1
    while len(flat) > 1:
        steps = numpy.diff(flat)
        breaks = numpy.flatnonzero(steps != steps[0]) + 1
        count = int(breaks[0]) if len(breaks) else len(flat)
        if not 0 <= steps[0] <= MAX_WIDTH or len(flat) % count or (breaks % count).any():
            return None
        cuts.add(covered := covered * count)
        flat = flat[::count]
    return cuts - {covered}


def _nest(cuts: set[int], most: int) -> bool:
    return len(cuts) <= most and all(b % a == 0 for a, b in pairwise(sorted(cuts)))


class Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.source: Source | None = None
        self._known: dict[Any, Labels] = {}
        self._places: dict[Node, int] = {}
        self.numbers([0.0])
        self.one = self.numbers([1.0])[0]

    def node(
        self, op: str, loops: Loops, operands: Sequence[Use] = (), slot: int = 0, numbers: Any = ()
    ) -> Labels:
        """The labels of its elements. An operation is done once, however often a step asks."""
        key = op, loops, tuple(operands), slot, repr(numbers)
        if key not in self._known:
            node = Node(op, loops, tuple(operands), slot, numbers, self.source)
            if node.width > MAX_WIDTH or len(self.nodes) == _NODES:
                raise Refusal(
                    f"is too large: it has a value of {node.width} elements for each sequence, "
                    f"among {len(self.nodes)} operations",
                    "Split the cell; the manual's page on cells has the limits",
                )
            self._check_totals(node)
            self._known[key] = self._places[node] = len(self.nodes)
            self.nodes.append(node)
        return self.labels_of(self.nodes[self._known[key]])

    def labels_of(self, node: Node) -> Labels:
        first = self._places[node] << _NODE_SHIFT
        return numpy.arange(first, first + node.width)

    def node_of(self, label: Any) -> Node:
        return self.nodes[int(label) >> _NODE_SHIFT & _NODES - 1]

    def nodes_of(self, labels: Labels) -> list[Node]:
        low, high = self.node_of(labels.min()), self.node_of(labels.max())
        if low is high and labels.max() - labels.min() <= _COLUMN:
            return [low]
        return [self.nodes[each] for each in numpy.unique(labels >> _NODE_SHIFT & _NODES - 1)]

    def numbers(self, values: Sequence[Any]) -> Labels:
        numbers = tuple(float(v) if isinstance(v, (int, float)) else v for v in values)
        return self.node("numbers", (1, 1, len(numbers)), numbers=numbers)

    def _check_totals(self, node: Node) -> None:
        """The loop sums each step's gradient apart, so only what is linear in a total agrees."""
        totals = [use.node.scope == TOTAL for use in node.operands]
        if not any(totals):
            return
        terms = [
            is_total or use.node is self.nodes[0]
            for is_total, use in zip(totals, node.operands, strict=True)
        ]
        linear = {
            **dict.fromkeys(("copy", "concat", "add", "sub", "d_static", "cumsum"), all(terms)),
            **dict.fromkeys(("mul", "dot"), sum(totals) == 1),
            **dict.fromkeys(("div", "take", "put"), not totals[-1]),
            "mul_add": sum(totals[:2]) <= 1 and any(terms[:2]) and terms[-1],
            "where": not totals[0] and all(terms[1:]),
        }
        if not linear.get(node.op) or any(use.node.scope == ROW for use in node.operands):
            raise Refusal(*MIXES)

    def _fitting(self, labels: Labels) -> Use | None:
        """For labels shaped like three loops, where a size of 1 stands still."""
        first = int(labels[0, 0, 0])
        strides = []
        for axis in range(3):
            steps = numpy.diff(labels, axis=axis)
            strides.append(int(steps.flat[0]) if steps.size else 0)
            if not 0 <= strides[-1] <= MAX_WIDTH or (steps != strides[-1]).any():
                return None
            labels = labels.take([0], axis)
        return Use(
            self.node_of(first),
            first & _COLUMN,
            (strides[0], strides[1], strides[2]),
            bool(first & DETACHED),
        )

    def use(self, labels: Labels, adjacent: int | None = None) -> Use:
        """As an operand. Along the axis `adjacent`, its stride is 1."""
        use = self._fitting(labels) or self._fitting(self._joined(labels))
        if adjacent is not None and (
            use is None or (labels.shape[adjacent] > 1 and use.strides[adjacent] != 1)
        ):
            moved = numpy.moveaxis(labels, adjacent, 2)
            use = self._fitting(numpy.moveaxis(self.dense(moved), 2, adjacent))
        use = use or self._fitting(self.dense(labels))
        assert use is not None
        strides: Any = tuple(1 if axis == adjacent else s for axis, s in enumerate(use.strides))
        return use._replace(strides=strides)

    def whole(self, labels: Labels) -> Use:
        return self.use(labels.reshape(1, 1, -1), 2)

    def _joined(self, labels: Labels) -> Labels:
        """The same elements, out of one node that holds the stretches which they come from."""
        owners = labels >> _NODE_SHIFT
        if owners.min() == owners.max():
            return labels
        distinct, firsts = numpy.unique(owners, return_index=True)
        parts, result, start = [], numpy.empty_like(labels), 0
        for owner in distinct[numpy.argsort(firsts)]:
            own = labels[owners == owner]
            low, high = own.min(), own.max()
            # A value that fills a stretch, as padding does, takes that much room.
            spread = numpy.arange(own.size) if low == high else own - low
            parts.append(own if low == high else numpy.arange(low, high + 1))
            result[owners == owner] = spread + start
            start += len(parts[-1])
        return self._concat(parts)[result]

    def _concat(self, parts: Sequence[Labels]) -> Labels:
        nodes = []
        for part in parts:
            node = self.node_of(part[0])
            if not numpy.array_equal(part, self.labels_of(node)):
                node = self.node_of(self._copy(part)[0])
            nodes.append(Use(node, 0, (0, 0, 0)))
        return self.node("concat", (1, 1, sum(map(len, parts))), nodes)

    def _copy(self, flat: Labels) -> Labels:
        return self._map_node("copy", [flat], _cuts(flat) or set())

    def dense(self, labels: Labels) -> Labels:
        """The same elements, adjacent in one node."""
        flat = labels.reshape(-1)
        if (numpy.diff(flat) == 1).all():
            return labels
        if (cuts := _cuts(flat)) is not None and _nest(cuts, 2):
            return self._copy(flat).reshape(labels.shape)
        if (runs := self._runs(flat)) is not None and len(runs) <= 2 * len(self.nodes_of(flat)):
            return self._concat(runs).reshape(labels.shape)
        if (
            (joined := self._joined(flat)) is not flat
            and (cuts := _cuts(joined)) is not None
            and _nest(cuts, 2)
        ):
            return self.dense(joined).reshape(labels.shape)
        if runs is not None:
            return self._concat(runs).reshape(labels.shape)
        low = joined.min()
        table = numpy.arange(low, joined.max() + 1)[:, None]
        return self.take(table, self.numbers((joined - low).tolist())).reshape(labels.shape)

    def _runs(self, flat: Labels) -> list[Labels] | None:
        """Stretches that count up or stand still, if they are few."""
        runs: list[Labels] = []
        steps, start = numpy.diff(flat), 0
        while start < len(flat):
            if len(runs) == _MOST_RUNS:
                return None
            stride = steps[start] if start < len(steps) and steps[start] in (0, 1) else 1
            breaks = numpy.flatnonzero(steps[start:] != stride)
            end = start + 1 + int(breaks[0]) if len(breaks) else len(flat)
            runs.append(flat[start:end])
            start = end
        return runs

    def _map_node(self, op: str, flats: Sequence[Labels], cuts: set[int]) -> Labels:
        inner, middle, count = [*sorted(cuts), len(flats[0]), len(flats[0]), len(flats[0])][:3]
        # With one cut, the loops are outer and inner, like a product's.
        loops = (
            (count // inner, 1, inner)
            if len(cuts) < 2
            else (count // middle, middle // inner, inner)
        )
        steps = (loops[1] * inner, inner, 1)
        uses = []
        for flat in flats:
            first = int(flat[0])
            strides: Any = tuple(
                int(flat[step]) - first if n > 1 else 0
                for step, n in zip(steps, loops, strict=True)
            )
            uses.append(Use(self.node_of(first), first & _COLUMN, strides, bool(first & DETACHED)))
        return self.node(op, loops, uses)

    def _factors(self, labels: Labels) -> list[Labels] | None:
        """If these are elements of a multiplication, the two that each is made of."""
        low, node = int(labels.min()), self.node_of(labels.flat[0])
        if node.op != "mul" or low & DETACHED or int(labels.max()) - low > _COLUMN:
            return None
        columns, factors = labels & _COLUMN, []
        for use in node.operands:
            first = (self._places[use.node] << _NODE_SHIFT) + use.offset + DETACHED * use.detached
            outer, depth, inner = (
                numpy.arange(n) * s for n, s in zip(node.loops, use.strides, strict=True)
            )
            factors.append(
                (first + outer[:, None, None] + depth[:, None] + inner).reshape(-1)[columns]
            )
        return factors

    def map(self, op: str, *operands: Labels) -> Labels:
        operands = tuple(numpy.broadcast_arrays(*map(numpy.asarray, operands)))
        if (plain := self._without_work(op, *operands)) is not None:
            return plain
        shape, flats = operands[0].shape, [each.reshape(-1) for each in operands]
        for product, other in (flats, flats[::-1]) if op == "add" else ():
            if factors := self._factors(product):
                own = [_cuts(each) for each in (*factors, other)]
                if None not in own and _nest(cuts := set().union(*own), 2):  # type: ignore[arg-type]
                    return self._map_node("mul_add", [*factors, other], cuts).reshape(shape)
        cuts = set()
        for place, flat in enumerate(flats):
            if (found := _cuts(flat)) is None:
                found = _cuts(flat := self._joined(flat))
            if found is None or not _nest(cuts | found, 2):
                flat, found = self.dense(flats[place]), set()
            flats[place], cuts = flat, cuts | found
        return self._map_node(op, flats, cuts).reshape(shape)

    def _without_work(self, op: str, a: Labels, b: Labels = None, *_: Labels) -> Labels | None:
        # The gradients of a tensor's slices are padded with zeros, and then added.
        if op == "add" and ((a == ZERO) | (b == ZERO)).all():
            return numpy.where(a == ZERO, b, a)
        if (op in ("mul", "div") and (b == self.one).all()) or (op == "sub" and (b == ZERO).all()):
            return a
        return b if op == "mul" and (a == self.one).all() else None

    def reduce(self, op: str, labels: Labels) -> Labels:
        """The sum or the maximum of each row of a matrix."""
        count, depth = labels.shape
        if depth == 1:
            return labels[:, 0]
        plain = [labels] if op == "max" else [labels, numpy.full((count, 1), self.one)]
        for operands in ([] if op == "max" else [self._factors(labels)]) + [plain]:
            if operands is None:
                continue
            cuts = set().union(*(_cuts(each[:, 0]) or () for each in operands))
            inner = min(cuts, default=count)
            shaped = [
                each.reshape(-1, inner, each.shape[1]).transpose(0, 2, 1) for each in operands
            ]
            uses: list[Any] = [
                (self.use if operands is plain else self._fitting)(each) for each in shaped
            ]
            if None not in uses:
                break
        return self.node("max" if op == "max" else "dot", (count // inner, depth, inner), uses)

    def cumsum(self, labels: Labels) -> Labels:
        """Along each row of a matrix."""
        loops = len(labels), labels.shape[1], 1
        return self.node("cumsum", loops, [self.use(labels[:, :, None])]).reshape(labels.shape)

    def dot(self, a: Labels, b: Labels) -> Labels:
        """Over the middle dim of two arrays that broadcast."""
        loops: Any = numpy.broadcast_shapes(a.shape, b.shape)
        if loops[1] == 1:
            return self.map("mul", a[:, 0], b[:, 0])
        return self.node("dot", loops, [self.use(a), self.use(b)]).reshape(loops[0], loops[2])

    def _scope(self, labels: Labels) -> int:
        return max(node.scope for node in self.nodes_of(labels))

    def matmul(self, a: Labels, b: Labels) -> Labels:
        """Of two stacks of matrices."""
        scopes = self._scope(a), self._scope(b)
        if scopes == (UNIFORM, ROW):
            return self.matmul(b.transpose(0, 2, 1), a.transpose(0, 2, 1)).transpose(0, 2, 1)
        if scopes == (ROW, UNIFORM) and b.shape[2] >= _NARROWEST_PRODUCT and b.shape[1] > 1:
            return numpy.stack([self._product(*pair) for pair in zip(a, b, strict=True)])
        if a.shape[1] == 1:
            return self.dot(a.transpose(0, 2, 1), b)[:, None]
        if b.shape[2] == 1:
            return self.dot(a.transpose(0, 2, 1), b)[:, :, None]
        return numpy.stack([self.dot(x[:, :, None], y[None]) for x, y in zip(a, b, strict=True)])

    def _product(self, x: Labels, matrix: Labels) -> Labels:
        """The columns of x that need no state get a product of their own, outside the loop."""
        nodes = self.nodes_of(x)
        late = [self._places[node] for node in nodes if node.late]
        waits = numpy.isin(x >> _NODE_SHIFT & _NODES - 1, late).any(0)
        bounds = [0, *(numpy.flatnonzero(numpy.diff(waits)) + 1).tolist(), len(waits)]
        if len(bounds) > _MOST_PARTS + 1 or any(node.backward for node in nodes):
            bounds = [0, len(waits)]
        result = numpy.array(ZERO)
        for begin, end in pairwise(bounds):
            part, weight = x[:, begin:end, None], matrix[None, begin:end]
            if self._scope(part) != ROW:
                term = self.dot(part, weight)
            else:
                uses = [self.use(part, 1), self.use(weight), Use(self.nodes[0], 0, (0, 0, 0))]
                term = self.node("product", (len(x), end - begin, matrix.shape[1]), uses)
            result = self.map("add", result, term.reshape(len(x), -1))
        return result

    def total(self, labels: Labels) -> Labels:
        """The sum over all steps and sequences."""
        return self.node("total", (1, 1, labels.size), [self.whole(labels)]).reshape(labels.shape)

    def matmul_total(self, a: Labels, b: Labels) -> Labels:
        uses = [self.use(a[:, :, None], 0), self.use(b[None], 2)]
        return self.node("dot_total", (len(a), len(b), b.shape[1]), uses).reshape(len(a), -1)

    def take(self, table: Labels, index: Labels) -> Labels:
        """The table's rows at a vector of indices."""
        self._check_table(len(table))
        uses = [self.use(table[None]), self.use(index[:, None, None])]
        return self.node("take", (len(index), len(table), table.shape[1]), uses).reshape(
            len(index), -1
        )

    def put(self, op: str, rows: Labels, index: Labels, count: int) -> Labels:
        """A table of `count` rows, each the sum of those whose index it has."""
        self._check_table(count)
        uses = [self.use(rows[:, None]), self.use(index[:, None, None])]
        return self.node(op, (len(index), count, rows.shape[1]), uses).reshape(count, -1)

    def _check_table(self, rows: int) -> None:
        if rows > _EXACT_INTEGERS:
            raise Refusal(
                f"indexes among {rows} places, where at most {_EXACT_INTEGERS} are fused",
                "Look the values up before the layer, and pass them as inputs",
            )

    def require_within(self, labels: Labels, low: float, high: float, slot: int) -> None:
        bounds = [self.numbers([each]) for each in (low, high)]
        flat = labels.reshape(-1)
        holds = self.map("mul", self.map("le", bounds[0], flat), self.map("le", flat, bounds[1]))
        self.require(holds, slot)

    def require(self, holds: Labels, slot: int) -> None:
        if self._scope(holds) == UNIFORM:  # so that a step has one value to look at
            fails = self.map("eq", holds.reshape(1, -1), ZERO)
            holds = self.map("eq", self.reduce("max", fails), ZERO)
        self.sink("require", slot, holds)

    def sink(self, op: str, slot: int, labels: Labels) -> None:
        self.node(op, (1, 1, math.prod(labels.shape)), [self.whole(labels)], slot)
