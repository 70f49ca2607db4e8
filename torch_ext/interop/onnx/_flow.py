"""What each value of an ONNX file depends on. Nothing here recurses, as chains can be long."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from functools import cached_property
from typing import Any

from torch_ext.interop.onnx._file import File
from torch_ext.interop.onnx._protos import kind, subgraphs

_RANDOM = ("Random", "Bernoulli", "Multinomial")
MEASURES = ("Shape", "Size")
# The input of each operator whose elements it does not read.
_UNREAD = {
    **dict.fromkeys((*MEASURES, "EyeLike", "RandomNormalLike", "RandomUniformLike"), 0),
    "CastLike": 1,
}
# The input that only says how often the elements of another are repeated, or in what shape.
_EXTENTS = {"ConstantOfShape": 0, **dict.fromkeys(("CastLike", "Expand", "Reshape", "Tile"), 1)}


class Flow:
    def __init__(self, file: File) -> None:
        self._file = file

    @cached_property
    def live(self) -> set[str]:
        """The values that depend on the elements of a graph's inputs."""
        return downstream(self._file, self._inputs(), _UNREAD)

    @cached_property
    def varying(self) -> set[str]:
        """Those, and the values that depend on the inputs' shapes, on a subgraph or on chance."""
        return downstream(self._file, [*self._inputs(), *self._results_of(_is_opaque)])

    @cached_property
    def irregular(self) -> set[str]:
        """The values whose elements, and not only whose extent, depend on a shape or on chance."""
        measured = self.varying.intersection(self._results_of(lambda x: kind(x) in MEASURES))
        return downstream(self._file, [*measured, *self._results_of(_is_opaque)], _EXTENTS)

    def _inputs(self) -> list[str]:
        file = self._file
        used = (*file.readers, *file.outputs)
        return [
            name for name in used if name and name not in file.tensors and name not in file.writers
        ]

    def _results_of(self, is_wanted: Callable[[Any], bool]) -> list[str]:
        return [name for name, node in self._file.writers.items() if is_wanted(node)]


def _is_opaque(node: Any) -> bool:
    """Whether its inputs leave its results open."""
    return node.op_type.startswith(_RANDOM) or bool(subgraphs(node))


def downstream(
    file: File, values: Iterable[str], barred: Mapping[str, int] | None = None
) -> set[str]:
    """The values and all that they lead to, but not through an operator's `barred` input."""
    owners = defaultdict(list)
    for node in file.nodes:
        for graph in subgraphs(node).values():
            for output in graph.output:
                owners[output.name].append((node, -1))
    found = set(values)
    pending = list(found)
    while pending:
        value = pending.pop()
        for node, position in (*file.readers.get(value, ()), *owners.get(value, ())):
            if not barred or barred.get(kind(node)) != position:
                new = set(node.output) - found - {""}
                found |= new
                pending += new
    return found


def ancestry(
    value: str, inputs_of: Callable[[str], Iterable[str]], known: Container[str] = ()
) -> list[str]:
    """The value and those behind it, each after its inputs, without the known ones."""
    found: list[str] = []
    seen, pending = {""}, [(value, False)]
    while pending:
        name, inputs_done = pending.pop()
        if inputs_done:
            found.append(name)
        elif name not in seen and name not in known:
            seen.add(name)
            pending += [(name, True), *((each, False) for each in inputs_of(name))]
    return found
