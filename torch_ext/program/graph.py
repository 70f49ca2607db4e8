"""A step program's nodes, and its text. csrc/program/graph.h says what each operation does."""

import functools
import itertools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch_ext.program.refusals import Source

VERSION = 1
UNIFORM, ROW, TOTAL = range(3)  # scopes
ROW_SOURCES = ("input", "state", "constant", "noise", "d_output", "d_next")
TOTALS = ("total", "dot_total", "put_total")
SINKS = ("output", "next", "require", "d_input", "d_state", "d_constant", "d_static")
_WITHOUT_DEPTH = ("dot", "product", "max", "take", "dot_total")

Loops = tuple[int, int, int]  # outer, depth and inner


class Use(NamedTuple):
    node: "Node"
    offset: int = 0
    strides: Loops = (0, 0, 1)
    detached: bool = False


_serials = itertools.count()


@dataclass(eq=False)
class Node:
    op: str
    loops: Loops
    operands: tuple[Use, ...] = ()
    slot: int = 0
    numbers: tuple[Any, ...] = ()  # floats, or the tape's Numbers
    source: Source | None = None
    serial: int = field(default_factory=lambda: next(_serials))

    def __post_init__(self) -> None:
        used = [use.node for use in self.operands]
        outer, depth, inner = self.loops
        self.width = (1 if self.op in ("put", "put_total") else outer) * inner
        self.width *= 1 if self.op in _WITHOUT_DEPTH else depth
        own = TOTAL if self.op in TOTALS else ROW if self.op in ROW_SOURCES else UNIFORM
        self.scope: int = max([own, *(node.scope for node in used)])
        self.backward: bool = self.op in ("d_output", "d_next") or any(n.backward for n in used)
        # Whether it waits for the step before: for the state, or in backward for its gradient.
        self.late: bool = self.op in ("state", "d_next") or any(
            node.late and node.backward == self.backward for node in used
        )


def in_order(roots: Sequence[Node]) -> list[Node]:
    """All that the roots need, as they were made, but never before an operand."""

    def visit(starts: Sequence[Node]) -> list[Node]:
        done: dict[Node, None] = {}
        waiting = list(reversed(starts))
        while waiting:
            missing = [use.node for use in waiting[-1].operands if use.node not in done]
            if missing:
                waiting += missing
            else:
                done[waiting.pop()] = None
        return list(done)

    return visit(sorted(visit(roots), key=lambda node: node.serial))


def _bits(number: float) -> str:
    return struct.pack(">d", number).hex()


class Template:
    """A program's text, with places for the numbers that a tape keeps apart."""

    def __init__(self, nodes: Sequence[Node], has_custom_gradient: bool) -> None:
        places = {node: place for place, node in enumerate(nodes)}
        lines = [f"steps {VERSION} {int(has_custom_gradient)} {len(nodes)}"]
        for node in nodes:
            words: list[Any] = [node.op, *node.loops, node.slot, len(node.operands)]
            for use in node.operands:
                words += [places[use.node], use.offset, *use.strides, int(use.detached)]
            for number in node.numbers:
                words.append(_bits(number) if isinstance(number, float) else f"{{{number.index}}}")
            lines.append(" ".join(map(str, words)))
        self._text = "\n".join(lines)

    def text(self, numbers: Sequence[float]) -> str:
        return self._text.format(*map(_bits, numbers))


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    has_custom_gradient: bool

    def slots(self, op: str) -> list[int]:
        return sorted(node.slot for node in self.nodes if node.op == op)

    def widths(self, op: str) -> list[int]:
        """By slot."""
        return [w for _, w in sorted((n.slot, n.width) for n in self.nodes if n.op == op)]


@functools.lru_cache(maxsize=64)
def read(text: str) -> Graph:
    """Of a text that the native code has accepted."""
    words = iter(text.split())

    def integers(count: int) -> Any:
        return tuple(int(word) for word in itertools.islice(words, count))

    next(words)
    _, has_custom_gradient, count = integers(3)
    nodes: list[Node] = []
    for op in itertools.islice(words, count):
        loops, (slot, arity) = integers(3), integers(2)
        uses = [integers(6) for _ in range(arity)]
        operands = tuple(Use(nodes[use[0]], use[1], use[2:5], bool(use[5])) for use in uses)
        bits = itertools.islice(words, math.prod(loops) if op == "numbers" else 0)
        numbers = tuple(struct.unpack(">d", int(word, 16).to_bytes(8, "big"))[0] for word in bits)
        nodes.append(Node(op, loops, operands, slot, numbers))
    return Graph(nodes, bool(has_custom_gradient))
