"""New values for a file's tensors, gathered from the inputs of nodes that those tensors feed."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy
from torch import Tensor

from torch_ext.interop._layers import check_shape
from torch_ext.interop.onnx._constants import Shape
from torch_ext.interop.onnx._file import number_of
from torch_ext.interop.onnx._flow import MEASURES
from torch_ext.interop.onnx._origins import Origin, are_private, origin, upstream
from torch_ext.interop.onnx._protos import NUMBER_TYPES, label_of, to_torch
from torch_ext.interop.onnx._stored import Stored

_ADVICE = "train the whole model, from load_onnx"


class NodeInput(NamedTuple):
    name: str  # in the standard
    node: Any
    position: int
    live_shape: Shape | None = None

    @property
    def value(self) -> str:
        return self.node.input[self.position]


def is_same(new: Tensor, old: Tensor) -> bool:
    """As far as the new one's type can tell."""
    return new.cpu().equal(old.to(new.dtype) if new.is_floating_point() else old)


def _numbers(tensor: Tensor) -> Any:
    is_half = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_half else tensor).numpy(force=True)


class Draft:
    """Holds real numbers, also for quantised tensors."""

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self._tensors: dict[str, Any] = {}
        # The elements that are set so far, for the tensors that are not set as a whole.
        self._is_set: dict[str, Any] = {}
        self._spelt: dict[int, Tensor] = {}
        self._new_spelt: dict[int, Any] = {}
        self._changed: list[NodeInput] = []
        self._kept: list[NodeInput] = []

    def set_tensor(self, name: str, value: Tensor) -> None:
        old = self.stored.read(name)
        check_shape(value, repr(name), old.shape)
        if not is_same(value, old):
            self._tensors[name] = _numbers(value)

    def set_constant(self, name: str, value: Tensor) -> None:
        """For a Constant node that spells out its numbers, and so holds no tensor."""
        old = to_torch(self.stored.constants.array(name))
        attribute = self.stored.file.writers[name].attribute[0]
        check_shape(value, repr(name), old.shape)
        has_place = attribute.name in NUMBER_TYPES and attribute.doc_string
        if has_place and not is_same(value, self._spelt.setdefault(number_of(attribute), value)):
            raise ValueError(
                f"the file stores {name!r} once for all calls of a function, but training has "
                "moved its copies apart"
            )
        if not is_same(value, old):
            if not has_place:
                raise ValueError(
                    f"{name!r} must not change: it is sparse, or a function's attribute"
                )
            self._new_spelt[number_of(attribute)] = self.stored.cast(name, _numbers(value))

    def keep_input(self, input: NodeInput) -> None:
        self._kept.append(input)

    def set_input(self, input: NodeInput, blocks: list[Tensor]) -> None:
        """The blocks hold the input's elements in order."""
        try:
            place = origin(self.stored, input.value, input.live_shape)
        except ValueError as error:
            raise ValueError(f"{error}: {_ADVICE}") from error
        self._changed.append(input)
        news = [_numbers(block).reshape(-1) for block in blocks]
        positions, (first, shape) = place.positions, next(iter(place.shapes.items()))
        if isinstance(positions, slice):
            if first not in self._tensors:
                self._tensors[first] = _joined(news).reshape(shape)
                return
            positions = numpy.arange(math.prod(shape))
        flat, has_repeats = self._flat(place, self._tensors), place.has_repeats()
        flat = flat if all(name in self._is_set for name in place.shapes) else flat.copy()
        is_set = _joined([self._set_elements(name, shape) for name, shape in place.shapes.items()])
        ends = numpy.cumsum([len(new) for new in news[:-1]], dtype=int)
        for at, new in zip(numpy.split(positions, ends), news, strict=True):
            new, known = new.astype(flat.dtype, copy=False), is_set[at]
            self._check_equal(input, flat[at[known]], new[known])
            flat[at], is_set[at] = new, True
            if has_repeats:
                self._check_equal(input, flat[at], new)
        start = 0
        for name, shape in place.shapes.items():
            part = slice(start, start := start + math.prod(shape))
            self._tensors[name], self._is_set[name] = flat[part].reshape(shape), is_set[part]

    def finish(self) -> dict[int, Any]:
        """The new content of each tensor that must change, by its number in the file."""
        file = self.stored.file
        neighbours = [each for each in self._kept if self._reads_changes(each.value)]
        for each in neighbours:
            try:
                place = origin(self.stored, each.value, each.live_shape)
            except ValueError as error:
                raise ValueError(f"{error}: {_ADVICE}") from error
            self._check_equal(
                each, *(self._flat(place, x)[place.positions] for x in (self._tensors, {}))
            )
        inputs = [(x.node, x.position) for x in (*self._changed, *neighbours)]
        if not are_private(file, inputs, MEASURES):
            raise ValueError(
                f"other nodes share the layers' weights, and would change with them: {_ADVICE}"
            )
        return self.stored.encode(self._tensors) | self._new_spelt

    def _reads_changes(self, value: str) -> bool:
        file = self.stored.file
        return any(file.originals.get(name) in self._tensors for name in upstream(file, [value]))

    def _flat(self, place: Origin, changed: Mapping[str, Any]) -> Any:
        parts = [
            changed[x] if x in changed else _numbers(self.stored.read(x)) for x in place.shapes
        ]
        return _joined(parts)

    def _set_elements(self, name: str, shape: Shape) -> Any:
        if name in self._is_set:
            return self._is_set[name]
        return numpy.full(shape, name in self._tensors)

    def _check_equal(self, input: NodeInput, first: Any, second: Any) -> None:
        if not numpy.array_equal(first, second, equal_nan=True):
            raise ValueError(
                f"the file stores {input.name} of {label_of(input.node)} together with other "
                f"weights, but training has moved them apart: {_ADVICE}"
            )


def _joined(parts: list[Any]) -> Any:
    """A view if there is only one."""
    flat = [part.reshape(-1) for part in parts]
    return flat[0] if len(flat) == 1 else numpy.concatenate(flat)
