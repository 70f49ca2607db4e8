"""Where TFLite's LSTM operators keep their operands, and how it codes activations."""

from typing import NamedTuple

# Ours, by the schema's ActivationFunctionType. Code 5, the sign bit, has no gradient.
ACTIVATIONS = ("identity", "relu", "relu1", "relu6", "tanh")
ACTIVATION_OPERATORS = {"relu": "RELU", "relu1": "RELU_N1_TO_1", "relu6": "RELU6", "tanh": "TANH"}


class Operands(NamedTuple):
    """One direction's input positions."""

    weights: dict[str, range]  # by our parameter's stem, with one position per gate block
    states: tuple[int, int]


def _weights(first: int) -> dict[str, range]:
    counts = {
        "weight_ih": 4,
        "weight_hh": 4,
        "weight_peephole": 3,
        "bias_ih": 4,
        "weight_hr": 1,
        "bias_hr": 1,
    }
    positions = {}
    for stem, count in counts.items():
        positions[stem] = range(first, first + count)
        first += count
    return positions


UNIDIRECTIONAL = (Operands({**_weights(1), "weight_ln": range(20, 24)}, (18, 19)),)
BIDIRECTIONAL = (Operands(_weights(1), (35, 36)), Operands(_weights(18), (37, 38)))
LSTMS = {
    "UNIDIRECTIONAL_SEQUENCE_LSTM": UNIDIRECTIONAL,
    "BIDIRECTIONAL_SEQUENCE_LSTM": BIDIRECTIONAL,
}
AUX = range(39, 48)  # the bidirectional operator's aux input and its weights


def blocks(positions: range, coupled: bool) -> range:
    """The positions in use: a coupled cell leaves out the input gate's, which come first."""
    return positions[1:] if coupled and len(positions) > 1 else positions
