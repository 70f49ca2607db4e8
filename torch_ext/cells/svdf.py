"""The SVDF is a sequence operator but not a cell: torch_ext/reference/svdf.py has its equations."""

from typing import NamedTuple

from torch_ext.cells.operator import HINTS, Call, Operator, Shapes, Weight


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
    options = {"rank": 1, "activation": None, **HINTS}
    per_sequence = {"lengths": 0, "states": 0}

    def shapes(self, call: Call, batch: int, rows: int) -> Shapes:
        filters, memory = map(int, self.directions(call)[0]["weights_time"].shape)
        units = filters // call.rank
        saved = (rows + batch * (memory - 1)) * filters + rows * units
        return Shapes([units], [(batch, filters * memory)], (saved,))


SVDF = Svdf()
