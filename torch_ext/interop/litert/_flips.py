"""TFLite has no reversed LSTM: it runs a forward one between two flips of the time dim."""

from collections.abc import Iterator

from torch_ext.interop.litert._file import Operator, Slot

_FLIP = "REVERSE_V2"
# These change a tensor's form alone, so a flip behind them is still beside the layer.
_FORMS = (
    *("CAST", "CONCATENATION", "DEQUANTIZE", "EXPAND_DIMS", "PACK", "QUANTIZE", "RESHAPE"),
    *(_FLIP, "SLICE", "SPLIT", "SPLIT_V", "SQUEEZE", "STRIDED_SLICE", "TRANSPOSE", "UNPACK"),
)


class Flips:
    """Hands out flips in graph order. One that ends a reversed layer cannot begin another."""

    def __init__(self) -> None:
        self._beginnings: set[Operator] = set()
        self._ends: set[Operator] = set()

    def claim(self, op: Operator) -> bool:
        """Whether an LSTM's input is flipped, and all that reads its output flips it back."""
        dim = 0 if op.options.timeMajor else 1
        before, after = _neighbours(op)
        if (
            not (before and after)
            or before[0] in self._ends
            or op.output in op.graph.returned
            or not all(_flips(each, dim) for each in before + after)
        ):
            return False
        self._beginnings.update(before)
        self._ends.update(after)
        return True

    def refuse_the_rest(self, layers: dict[str, Operator]) -> None:
        """Chaining the modules would leave out these flips."""
        claimed = self._beginnings | self._ends
        seen: dict[str, set[Slot | Operator]] = {"input": set(), "output": set()}
        for name, layer in layers.items():
            for side, visited in seen.items():
                if any(_reverses(op) and op not in claimed for op in _beside(layer, side, visited)):
                    raise ValueError(
                        f"the file flips the {side} of {name!r}, which no module can stand for. "
                        "load_tflite runs the whole file, and has its layers in `model.layers`"
                    )


def _beside(layer: Operator, side: str, visited: set[Slot | Operator]) -> Iterator[Operator]:
    """The operators on that side of a layer, as far as they change the form alone."""
    graph = layer.graph
    pending = [layer.input(0)] if side == "input" else list(layer.outputs)
    while pending:
        if (slot := pending.pop()) in visited:
            continue
        visited.add(slot)
        for op in [graph.writers.get(slot)] if side == "input" else graph.readers[slot]:
            if op is not None and op.kind in _FORMS and op not in visited:
                visited.add(op)
                pending += filter(None, op.inputs) if side == "input" else op.outputs
                yield op


def _reverses(op: Operator) -> bool:
    if op.kind == "STRIDED_SLICE" and op.input(3).is_constant:
        return bool((op.input(3).read("the strides") < 0).any())
    return op.kind == _FLIP


def _neighbours(op: Operator) -> tuple[list[Operator], list[Operator]]:
    source = op.graph.writers.get(op.input(0))
    readers = [reader for output in op.outputs for reader in op.graph.readers[output]]
    return [source] if source else [], readers


def _flips(op: Operator, dim: int) -> bool:
    if op.kind != _FLIP or not op.input(1).is_constant:
        return False
    return op.input(1).read("the axis").flatten().tolist() in ([dim], [dim - 3])
