"""Inlines a model's functions, and gives each value a name that no other graph of it uses.

onnx.inliner would drop the defaults of a function's attributes, and sets no limit on the result.
"""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import onnx

from torch_ext.interop._files import Allowance, check_depth, check_node_count
from torch_ext.interop.onnx._protos import nodes_in, text

Names = ChainMap[str, str]


def inlined(model: Any, allowance: Allowance) -> Any:
    inliner, graph = _Inliner(model, allowance), onnx.GraphProto()
    check_node_count(inliner.count(model.graph, 0))
    inliner.copy_graph(model.graph, graph, ChainMap({"": ""}), _Call({}, "", 0))
    return graph


class _Call(NamedTuple):
    attributes: Mapping[str, Any]
    suffix: str  # of its names
    depth: int


class _Inliner:
    def __init__(self, model: Any, allowance: Allowance) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._allowance = allowance
        self._counts: dict[tuple[str, str, str], int] = {}
        self._taken: set[str] = set()
        self._calls = self._copied = 0

    def count(self, owner: Any, depth: int) -> int:
        """How many nodes it will have, found before any is made."""
        check_depth(depth)
        total = 0
        for key in ((node.domain, node.op_type, node.overload) for node in nodes_in(owner)):
            if key in self._functions and key not in self._counts:
                self._counts[key] = self.count(self._functions[key], depth + 1)
            total += 1 + self._counts.get(key, 0)
        return total

    def copy_graph(self, source: Any, target: Any, outer: Names, call: _Call) -> None:
        sparse = [each.values for each in source.sparse_initializer]
        own = (each.name for each in (*source.input, *source.initializer, *sparse))
        names = outer.new_child(self._fresh([*own, *_outputs(source)], call.suffix))
        for field in ("input", "initializer", "output"):
            for each in getattr(source, field):
                self._add_copy(each, getattr(target, field), call).name = _renamed(each.name, names)
        for values in sparse:  # Only its name is kept.
            target.sparse_initializer.add().values.name = names[values.name]
        self._copy_nodes(source.node, target, names, call)

    def _copy_nodes(self, nodes: Iterable[Any], target: Any, names: Names, call: _Call) -> None:
        check_depth(call.depth)
        for node in nodes:
            self._copied += 1
            check_node_count(self._copied)  # A graph passed as an attribute escapes `count`.
            inputs, outputs = ([_renamed(n, names) for n in x] for x in (node.input, node.output))
            attributes = {text(each.name): _resolved(each, call) for each in node.attribute}
            given = {name: each for name, each in attributes.items() if each is not None}
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                self._inline(function, inputs, outputs, given, target, call.depth + 1)
                continue
            copy = target.node.add(op_type=text(node.op_type), domain=text(node.domain))
            copy.name = text(node.name) and text(node.name) + call.suffix
            copy.input[:], copy.output[:] = inputs, outputs
            for name, attribute in given.items():
                if attribute.HasField("g"):
                    inner = call._replace(depth=call.depth + 1)
                    graph = copy.attribute.add(name=name, type=attribute.type).g
                    self.copy_graph(attribute.g, graph, names, inner)
                else:
                    self._add_copy(attribute, copy.attribute, call).name = name

    def _inline(
        self,
        function: Any,
        inputs: list[str],
        outputs: list[str],
        attributes: dict[str, Any],
        target: Any,
        depth: int,
    ) -> None:
        self._calls += 1
        defaults = {text(each.name): each for each in function.attribute_proto}
        call = _Call(defaults | attributes, f"__{self._calls}", depth)
        for attribute in call.attributes.values():
            attribute.ClearField("doc_string")  # Only a Constant's own attribute has a number.
        names = self._fresh(_outputs(function), call.suffix) | dict.fromkeys(
            ["", *function.input], ""
        )
        names |= dict(zip(function.input, inputs, strict=False))
        self._copy_nodes(function.node, target, ChainMap(names), call)
        for own, theirs in zip(function.output, outputs, strict=False):
            if theirs:
                target.node.add(op_type="Identity", input=[names[own]], output=[theirs])

    def _add_copy(self, message: Any, target: Any, call: _Call) -> Any:
        if call.suffix:
            self._allowance.spend(message.ByteSize(), "a function's constant")
        copy = target.add()
        copy.CopyFrom(message)
        return copy

    def _fresh(self, names: Iterable[str], suffix: str) -> dict[str, str]:
        fresh = {}
        for name in dict.fromkeys(filter(None, names)):
            unique = text(name) + suffix
            while unique in self._taken:
                unique = f"{unique}_{len(self._taken)}"
            self._taken.add(unique)
            fresh[name] = unique
        return fresh


def _outputs(owner: Any) -> list[str]:
    return [name for node in owner.node for name in node.output]


def _renamed(name: str, names: Names) -> str:
    if name not in names:
        raise ValueError(f"the file is damaged: nothing gives the value {name!r}")
    return names[name]


def _resolved(attribute: Any, call: _Call) -> Any:
    return call.attributes.get(name) if (name := text(attribute.ref_attr_name)) else attribute
