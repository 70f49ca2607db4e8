"""Says where each line of a step runs."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence

from torch_ext.program import graph, native
from torch_ext.program.graph import Node
from torch_ext.program.refusals import Source

_TITLES = {
    native.ONCE: "Once for each call",
    native.BEFORE: "Before the time loop, for many steps at once",
    native.LOOP: "In the time loop",
    native.AFTER: "After the time loop, for many steps at once",
    native.FINALLY: "Once, after the last step",
}
_WORDS = {
    "dot": "sum",
    "dot_total": "weight gradient",
    "put_total": "embedding gradient",
    "total": "parameter gradient",
    "mul_add": "multiply-add",
    "require": "check",
    "take": "lookup",
    "put": "scatter",
}
_BOOKKEEPING = {*graph.SINKS, *graph.ROW_SOURCES} - {"noise", "require"}


def explain(nodes: Sequence[Node], program: str, in_torch: Sequence[Source]) -> str:
    description = native.describe(program)
    lines = ["Forward"]
    if in_torch:
        lines += ["  In PyTorch, once for each call", *(f"    {_place(each)}" for each in in_torch)]
    lines += _section(nodes, description.forward_phases)
    if any(node.backward for node in nodes):
        lines += ["Backward", *_section(nodes, description.backward_phases)]
    return "\n".join(lines)


def _place(source: Source | None) -> str:
    if source is None:
        return "the gradients of values that several lines use"
    return f"{os.path.basename(source.file)}:{source.line}  {source.code()}"


def _word(node: Node) -> str:
    word = _WORDS.get(node.op, node.op)
    outer, depth, inner = node.loops
    if node.op == "product":
        return f"{word} {outer} x {depth} x {inner}" if outer > 1 else f"{word} {depth} x {inner}"
    return f"{word} {outer} x {inner}" if node.op == "dot_total" else word


def _section(nodes: Sequence[Node], phases: Sequence[int]) -> list[str]:
    lines = []
    for phase, title in _TITLES.items():
        by_source: dict[Source | None, Counter[str]] = defaultdict(Counter)
        for node, own in zip(nodes, phases, strict=True):
            if own == phase and node.op not in _BOOKKEEPING:
                by_source[node.source][_word(node)] += 1
        lines += [f"  {title}"] if by_source else []
        for source in sorted(by_source, key=lambda each: (each is None, each or ("", math.inf))):
            words = (
                word if n == 1 else f"{word} ({n} times)" for word, n in by_source[source].items()
            )
            lines += [f"    {_place(source)}", f"        {', '.join(words)}"]
    return lines
