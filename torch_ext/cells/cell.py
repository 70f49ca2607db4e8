"""What a recurrent cell declares, besides an operator's names: its step and its ONNX node."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_ext._activations import encode, encode_limit
from torch_ext._checks import checked_probability
from torch_ext.cells.operator import (
    BIDIRECTIONAL,
    Call,
    Operator,
    SavedFor,
    Shapes,
    Weight,
    Weights,
)

Function = Callable[[Tensor], Tensor]
# step(x [B, I], h, states) gives the next states, of which the first is the output. h is the first
# state as the recurrent product sees it, which is after recurrent dropout.
Step = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]

# The first slots of every cell.
COMMON_WEIGHTS = (
    Weight("weight_ih", ("sums", "features")),
    Weight("weight_hh", ("sums", "outputs")),
    Weight("bias_ih", ("sums",), lambda layer: layer.bias),
    Weight("bias_hh", ("sums",), lambda layer: layer.bias),
)


class Sizes(NamedTuple):
    features: int
    sums: int  # of all the gates
    cells: int
    outputs: int

    @property
    def peepholes(self) -> int:
        return self.sums - self.cells


class OnnxNode(NamedTuple):
    """The standard operator for a cell. What it cannot express is written as a Scan."""

    op_type: str
    gates: str  # the order of its blocks
    flags: Mapping[str, str] = {}  # the option, and the module's keyword, for each attribute
    peephole: str | None = None  # the stem of its input P
    lacks: tuple[str, ...] = ()  # options that it cannot express
    activations: tuple[str, ...] | None = None  # those that ONNX Runtime takes, if not all


class Cell(Operator):
    module: str  # the class's name, in torch.nn and in torch_ext.nn
    activations: tuple[str, ...]  # one direction's usual ones
    onnx: OnnxNode

    weights: tuple[Weight, ...] = COMMON_WEIGHTS
    required_slots = len(COMMON_WEIGHTS)
    states: tuple[str, ...] = ("h",)
    per_step = ("input", "reset", "zoneout_mask")
    per_sequence = {"lengths": 0, "states": 1, "dropout_mask": 1}

    def gates(self, call: Call) -> str:
        """A letter for each block of the weights' rows."""
        raise NotImplementedError

    def step(self, call: Call, w: Weights, functions: Sequence[Function]) -> Step:
        """The equations in plain PyTorch. It reads only the options of `call`."""
        raise NotImplementedError

    def returned(self, call: Call) -> int:
        """How many of the states come back for every step. With none, the output has width 0."""
        return 1

    def options_of(self, layer: Any, directions: int) -> dict[str, Any]:
        """Checks a module's settings, and gives the options that they move from their defaults."""
        options: dict[str, Any] = {}
        if layer.activations is not None:
            options["activations"] = encode(layer.activations, len(self.activations), directions)
        if layer.clip is not None:
            options["clip"] = encode_limit(layer.clip, "clip")
        if type(layer.zoneout) is not float or layer.zoneout:
            rates = self._zoneout_rates(layer.zoneout)
            if any(rates):
                options["zoneout"] = rates
        return options

    def _zoneout_rates(self, given: Any) -> list[float]:
        rates = given if isinstance(given, (tuple, list)) else [given] * len(self.states)
        if len(rates) != len(self.states):
            raise ValueError(
                f"zoneout must be one probability, or one for each state "
                f"({', '.join(self.states)}), got {given!r}"
            )
        return [checked_probability(rate, "zoneout") for rate in rates]

    def direction_count(self, call: Call) -> int:
        return 2 if call.direction == BIDIRECTIONAL else 1

    def sizes(self, call: Call) -> Sizes:
        w = self.directions(call)[0]
        sums, outputs = map(int, w["weight_hh"].shape)
        return Sizes(w["weight_ih"].shape[-1], sums, sums // len(self.gates(call)), outputs)

    def state_widths(self, sizes: Sizes) -> list[int]:
        return [sizes.outputs, sizes.cells][: len(self.states)]

    def shapes(self, call: Call, batch: int) -> Shapes:
        count, widths = self.direction_count(call), self.state_widths(self.sizes(call))
        return Shapes(
            [count * width for width in widths[: self.returned(call)]] or [0],
            [(count, batch, width) for width in widths],
        )

    def saved_shape(self, batch: int, rows: int, saved_for: SavedFor) -> tuple[int, ...]:
        directions, _, record_width = saved_for(0, 0)
        return directions, rows, record_width
