"""The SVDF is a sequence operator but not a cell: torch_ext/reference/svdf.py has its equations."""

from typing import NamedTuple

from torch_ext.cells.operator import Call, Operator, SavedFor, Shapes, Weight


class SvdfSizes(NamedTuple):
    features: int
    filters: int
    memory: int
    units: int


class Svdf(Operator):
    name = "svdf"
    weights = (
        Weight("weights_feature", ("filters", "features")),
        Weight("weights_time", ("filters", "memory")),
        Weight("bias", ("units",)),
    )
    required_slots = len(weights)
    states = ("state",)
    per_sequence = {"lengths": 0, "states": 0}

    def shapes(self, call: Call, batch: int) -> Shapes:
        filters, memory = map(int, self.directions(call)[0]["weights_time"].shape)
        return Shapes([filters // call.rank], [(batch, filters * memory)])

    def saved_shape(self, batch: int, rows: int, saved_for: SavedFor) -> tuple[int, ...]:
        (per_sequence,), (with_a_row,) = saved_for(0, 1), saved_for(1, 1)
        return (batch * per_sequence + rows * (with_a_row - per_sequence),)


SVDF = Svdf()
