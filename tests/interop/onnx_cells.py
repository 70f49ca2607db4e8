"""Recurrent nodes with random weights."""

import torch
from onnx_helpers import onnx

make_node = onnx.helper.make_node
STEPS, BATCH, INPUTS, SIZE = 5, 3, 2, 4
X = {"X": torch.zeros(STEPS, BATCH, INPUTS)}
BOTH = {"direction": "bidirectional"}


def cell(op_type, optional="B", name="cell", **attributes):
    """A node with W, R and the `optional` inputs, and random values for all but the lengths."""
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    gates, outputs = (3, ["Y", "Y_h"]) if op_type == "GRU" else (4, ["Y", "Y_h", "Y_c"])
    shapes = {
        "W": (count, gates * SIZE, INPUTS),
        "R": (count, gates * SIZE, SIZE),
        "B": (count, 2 * gates * SIZE),
        "lengths": None,
        "h": (count, BATCH, SIZE),
        "c": (count, BATCH, SIZE),
        "P": (count, 3 * SIZE),
    }
    given = ["W", "R", *optional.split()]
    inputs = ["X", *(each if each in given else "" for each in shapes)]
    while not inputs[-1]:
        inputs.pop()
    values = {each: torch.randn(shapes[each]) / 2 for each in given if shapes[each]}
    node = make_node(op_type, inputs, outputs, name, **{"hidden_size": SIZE, **attributes})
    return node, values


CELLS = {
    "gru_defaults": ("GRU", "", {}),
    "gru_torch": ("GRU", "B", {"linear_before_reset": 1, **BOTH}),
    "gru_reverse_clip": ("GRU", "B", {"direction": "reverse", "clip": 0.4}),
    "gru_parameter_queues": (
        "GRU",
        "B",
        {
            "activations": ["sigmoid", "LeakyRelu", "HardSigmoid", "ScaledTanh"],
            "activation_alpha": [0.3, 0.25, 0.9],
            "activation_beta": [0.4, 0.7],
            **BOTH,
        },
    ),
    "gru_default_parameters": ("GRU", "B", {"activations": ["HardSigmoid", "Elu"]}),
    "lstm_defaults": ("LSTM", "", {}),
    "lstm_peephole_clip": ("LSTM", "B P", {"clip": 0.6, **BOTH}),
    "lstm_coupled": ("LSTM", "B P", {"input_forget": 1, "direction": "reverse"}),
    "lstm_coupled_hard": (
        "LSTM",
        "B",
        {"input_forget": 1, "activations": ["HardSigmoid", "Relu", "Softsign"]},
    ),
    "lstm_functions": (
        "LSTM",
        "B",
        {
            "activations": ["Sigmoid", "ThresholdedRelu", "Affine", "Sigmoid", "Softplus", "Tanh"],
            "activation_alpha": [0.1, 0.8],
            "activation_beta": [0.2],
            **BOTH,
        },
    ),
}
