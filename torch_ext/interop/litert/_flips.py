"""TFLite has no reversed LSTM: it runs a forward one between two flips of the time dim."""

import warnings

from torch_ext.interop._layers import caller_level
from torch_ext.interop.litert._file import Operator

_FLIP = "REVERSE_V2"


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
            or op.output in op.graph.outputs
            or not all(_flips(each, dim) for each in before + after)
        ):
            return False
        self._beginnings.update(before)
        self._ends.update(after)
        return True

    def warn_of_the_rest(self, forward: dict[str, Operator]) -> None:
        """Chaining the modules would leave out these flips."""
        for name, op in forward.items():
            before, after = _neighbours(op)
            sides = {"input": (before, self._ends), "output": (after, self._beginnings)}
            for side, (neighbours, claimed) in sides.items():
                if any(each.kind == _FLIP and each not in claimed for each in neighbours):
                    warnings.warn(
                        f"the file flips the {side} of {name!r}, and no module does: flip it "
                        "yourself, or run the whole file with load_tflite",
                        stacklevel=caller_level(),
                    )


def _neighbours(op: Operator) -> tuple[list[Operator], list[Operator]]:
    source = op.graph.writers.get(op.input(0))
    readers = [reader for output in op.outputs for reader in op.graph.readers[output]]
    return [source] if source else [], readers


def _flips(op: Operator, dim: int) -> bool:
    if op.kind != _FLIP or not op.input(1).is_constant:
        return False
    return op.input(1).read("the axis").flatten().tolist() in ([dim], [dim - 3])
