"""Opens an ONNX file, walks its graphs, and evaluates the values that are constant."""

import copy
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError  # type: ignore[import]
from onnx import helper, inliner, numpy_helper, version_converter
from onnx.reference import ReferenceEvaluator
from torch import Tensor

STANDARD_DOMAINS = ("", "ai.onnx")
_DEQUANTIZE_OPSET = 19  # The evaluator has no older DequantizeLinear.
_FIRST_BYTE = b"\x08"  # The format has no signature, but its first field is ir_version.
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def load(path: Path) -> Any:
    data = path.read_bytes()
    if not data.startswith(_FIRST_BYTE):
        raise ValueError(f"not an ONNX model: the file starts with {data[:8]!r}")
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise ValueError(f"the ONNX file is truncated or damaged ({error})") from error
    if not (model.HasField("graph") and model.opset_import):
        raise ValueError("the ONNX file is truncated: it lacks its graph or its opset")
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, ValueError) as error:
        raise ValueError(f"the external data file is missing or truncated ({error})") from error
    return inliner.inline_local_functions(model) if model.functions else model


class Scope:
    """The values that one graph's nodes can see, which include those of the graphs around it."""

    def __init__(self, graph: Any, opsets: Any, outer: "Scope | None" = None) -> None:
        self.graph, self.opsets = graph, opsets
        own: dict[str, Any] = dict.fromkeys(value.name for value in graph.input)
        own |= {tensor.name: tensor for tensor in graph.initializer}
        own |= {name: node for node in graph.node for name in node.output}
        self.sources: ChainMap[str, Any] = outer.sources.new_child(own) if outer else ChainMap(own)

    def walk(self) -> Iterator[tuple[Any, "Scope"]]:
        """Every node with its scope, in graph order."""
        for node in self.graph.node:
            yield node, self
            for graph in _subgraphs(node):
                yield from Scope(graph, self.opsets, self).walk()

    def constant(self, name: str, live_size: int | None = None) -> Tensor | None:
        """None for a value that is only known when the model runs.

        With `live_size`, the shape of such a value counts as known: three dims of that size.
        """
        sources = self._ancestry(name, live_size)
        if sources is None:
            return None
        graph = helper.make_graph(
            [source for source in sources if isinstance(source, onnx.NodeProto)],
            "constant",
            [],
            [helper.make_empty_tensor_value_info(name)],
            [source for source in sources if isinstance(source, onnx.TensorProto)],
        )
        try:
            array = _evaluate(helper.make_model(graph, opset_imports=self.opsets))
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"the constant {name!r} cannot be evaluated ({error})") from error
        if array.dtype.name == "bfloat16":  # which torch does not take from NumPy
            return torch.tensor(array.astype("float32"), dtype=torch.bfloat16)
        return torch.from_numpy(array.copy())

    def _ancestry(self, name: str, live_size: int | None = None) -> list[Any] | None:
        """The initializers and nodes behind a value, each after its inputs."""
        # No recursion: an initial state may lie behind thousands of nodes.
        found: list[Any] = []
        seen: set[str] = set()
        pending = [(name, False)]
        while pending:
            value, inputs_done = pending.pop()
            source = self.sources.get(value)
            if inputs_done:
                found.append(source)
            elif value not in seen:
                if source is None:
                    return None
                seen.add(value)
                if live_size and self._is_live_shape(source):
                    found += _stand_in(source, live_size)
                    continue
                pending.append((value, True))
                if isinstance(source, onnx.NodeProto):
                    if source.op_type.startswith(_RANDOM) or _subgraphs(source):
                        return None
                    pending += [(input, False) for input in source.input if input]
        return found

    def _is_live_shape(self, source: Any) -> bool:
        is_shape = isinstance(source, onnx.NodeProto) and source.op_type == "Shape"
        return is_shape and self._ancestry(source.input[0]) is None


def _stand_in(shape_node: Any, size: int) -> list[Any]:
    node = copy.deepcopy(shape_node)
    node.input[0] = f"{node.output[0]}/stand_in"
    return [numpy_helper.from_array(torch.zeros([size] * 3).numpy(), node.input[0]), node]


def _evaluate(model: Any) -> Any:
    opset = max(entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS)
    if opset < _DEQUANTIZE_OPSET and any(n.op_type == "DequantizeLinear" for n in model.graph.node):
        model = version_converter.convert_version(model, _DEQUANTIZE_OPSET)
    return ReferenceEvaluator(model).run(None, {})[0]


def _subgraphs(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]
