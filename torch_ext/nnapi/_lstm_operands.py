"""Where BIDIRECTIONAL_SEQUENCE_LSTM keeps each of its 61 operands."""

from typing import NamedTuple

AUX_INPUT = 39
ACTIVATION, CELL_CLIP, PROJ_CLIP, MERGE_OUTPUTS, TIME_MAJOR = range(48, 53)


class Side(NamedTuple):
    """One direction's indices. A range has one per gate, and starts with the input gate."""

    prefix: str
    input: range
    recurrent: range
    peephole: range
    bias: range
    projection: int
    projection_bias: int
    h: int
    c: int
    aux: range
    layer_norm: range


def _side(prefix: str, first: int, state: int, aux: int, layer_norm: int) -> Side:
    return Side(
        prefix,
        input=range(first, first + 4),
        recurrent=range(first + 4, first + 8),
        peephole=range(first + 8, first + 11),
        bias=range(first + 11, first + 15),
        projection=first + 15,
        projection_bias=first + 16,
        h=state,
        c=state + 1,
        aux=range(aux, aux + 4),
        layer_norm=range(layer_norm, layer_norm + 4),
    )


SIDES = (_side("fw", 1, 35, 40, 53), _side("bw", 18, 37, 44, 57))


def _names() -> list[str]:
    names = {
        0: "input",
        AUX_INPUT: "aux_input",
        ACTIVATION: "activation",
        CELL_CLIP: "cell_clip",
        PROJ_CLIP: "proj_clip",
        MERGE_OUTPUTS: "merge_outputs",
        TIME_MAJOR: "time_major",
    }
    gates = ("input", "forget", "cell", "output")
    for side in SIDES:
        own = {
            side.projection: "projection_weights",
            side.projection_bias: "projection_bias",
            side.h: "activation_state",
            side.c: "cell_state",
        }
        for indices, pattern in (
            (side.input, "input_to_{}_weights"),
            (side.recurrent, "recurrent_to_{}_weights"),
            (side.bias, "{}_gate_bias"),
            (side.aux, "aux_input_to_{}_weights"),
            (side.layer_norm, "{}_layer_norm_weights"),
        ):
            own.update(zip(indices, map(pattern.format, gates), strict=True))
        peeping = ("input", "forget", "output")
        own.update(zip(side.peephole, map("cell_to_{}_weights".format, peeping), strict=True))
        names.update({index: f"{side.prefix}_{name}" for index, name in own.items()})
    return [names[index] for index in range(61)]


NAMES = _names()
