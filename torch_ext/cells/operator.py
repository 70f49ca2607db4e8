"""What every sequence operator declares: its weights, states and options, by name."""

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_ext._library import arguments_of

FORWARD, BACKWARD, BIDIRECTIONAL = range(3)

# An operator's `Call`: the named tuple of all its op's arguments, with their defaults.
Call = Any
# One direction's weights by stem, with None for those that it lacks.
Weights = dict[str, Any]

# The arguments that give a batch its form, as they are for a dense one that is time-major.
LAYOUT = {**dict.fromkeys(("lengths", "offsets", "batch_sizes", "reset")), "batch_first": False}
# saved_for(steps, batch) is the shape of what the kernel saves for a dense batch of those sizes.
SavedFor = Callable[[int, int], Sequence[int]]


class Weight(NamedTuple):
    stem: str  # of the parameter's name
    dims: tuple[str, ...]  # its shape, as fields of the operator's sizes
    when: Callable[[Any], Any] = lambda layer: True  # whether a module has it
    fill: float | None = None  # its initial value, if that is not random

    def shape(self, sizes: Any) -> tuple[int, ...]:
        return tuple(getattr(sizes, dim) for dim in self.dims)


class Shapes(NamedTuple):
    """Of an op's results: the output and further sequences, and the final states."""

    sequence_widths: list[int]
    states: list[tuple[int, ...]]


class Operator:
    name: str
    weights: tuple[Weight, ...]  # in the order of the op's slots; the first multiplies the input
    required_slots: int  # those after them may be left off
    states: tuple[str, ...]
    per_step: tuple[str, ...] = ("input", "reset")  # arguments with the input's leading dims
    per_sequence: Mapping[str, int]  # each argument's batch dim

    def __init__(self) -> None:
        arguments = arguments_of(self.name)
        self.Call: Any = namedtuple("Call", arguments, defaults=arguments.values())  # type: ignore[misc]
        self._rest = [*arguments.values()][3:]  # those after the input, weights and states
        self._places = {name: place - 3 for place, name in enumerate(arguments)}
        self.stems = tuple(weight.stem for weight in self.weights)

    def positional(self, named: Mapping[str, Any], given: Sequence[Any] = ()) -> list[Any]:
        """The arguments after the states, as far as the last that is set: each one costs time."""
        rest = [*given]
        for name, value in named.items():
            rest += self._rest[len(rest) : self._places[name] + 1]
            rest[self._places[name]] = value
        return rest

    def shapes(self, call: Call, batch: int) -> Shapes:
        """The batch size may be symbolic. The weights' sizes are made concrete: their products
        with a jagged batch's size would lead to guards that cannot be evaluated."""
        raise NotImplementedError

    def saved_shape(self, batch: int, rows: int, saved_for: SavedFor) -> tuple[int, ...]:
        """Of what forward keeps for backward, for sizes that may be symbolic."""
        raise NotImplementedError

    def direction_count(self, call: Call) -> int:
        return 1

    def directions(self, call: Call) -> list[Weights]:
        """The call's weights by name."""
        return self.by_stem(call.weights, self.direction_count(call))

    def by_stem(self, slots: Sequence[Any], directions: int) -> list[Weights]:
        count = len(slots) // directions
        return [
            dict.fromkeys(self.stems) | dict(zip(self.stems, slots[first:][:count]))  # noqa: B905
            for first in range(0, len(slots), count)
        ]

    def slots(self, directions: Sequence[Mapping[str, Any]]) -> list[Any]:
        """The inverse of `by_stem`. An empty slot costs time, so the last ones are left off."""
        count = len(self.stems)
        while count > self.required_slots and directions[0].get(self.stems[count - 1]) is None:
            count -= 1
        return [own.get(stem) for own in directions for stem in self.stems[:count]]

    def is_state(self, result: int) -> bool:
        """Whether the op's result of that index is a state. The others are sequences."""
        return 1 <= result <= len(self.states)

    def flops(self, call: Call) -> tuple[int, int]:
        """Of one step of one sequence: the input's products, and all the others."""
        sizes = [
            [2 * w.numel() for w in own.values() if isinstance(w, Tensor) and w.dim() == 2]
            for own in self.directions(call)
        ]
        return sum(own[0] for own in sizes), sum(sum(own[1:]) for own in sizes)
