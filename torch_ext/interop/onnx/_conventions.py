"""How ONNX's recurrent nodes order their gates and name their activations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext.cells.cell import COMMON_WEIGHTS, Cell
from torch_ext.cells.operator import Weights

QUANTISED_LSTM = "com.microsoft.DynamicQuantizeLSTM"  # Its W and R are transposed codes.
DIRECTIONS = ("forward", "reverse", "bidirectional")  # by the ops' direction code

# Ours by ONNX's name, with how many of alpha and beta each takes from the attributes' queues.
ACTIVATIONS = {
    "Affine": ("linear", 2),
    "Elu": ("elu", 1),
    "HardSigmoid": ("hard_sigmoid", 2),
    "LeakyRelu": ("leaky_relu", 1),
    "Relu": ("relu", 0),
    "ScaledTanh": ("scaled_tanh", 2),
    "Sigmoid": ("sigmoid", 0),
    "Softplus": ("softplus", 0),
    "Softsign": ("softsign", 0),
    "Tanh": ("tanh", 0),
    "ThresholdedRelu": ("thresholded_relu", 1),
}
PARAMETER_QUEUES = ("activation_alpha", "activation_beta")


def reorder(tensor: Tensor, source: str, target: str) -> Tensor:
    return torch.cat(gate_blocks(tensor, source, target))


def gate_blocks(tensor: Tensor, source: str, target: str) -> list[Tensor]:
    """The gate blocks of dim 0 in another order, where each string has one letter per block.

    A coupled LSTM stores only one of its gates i and f. The other comes out as its negation.
    """
    size = tensor.shape[0] // len(source)
    blocks = {gate: tensor[i * size : (i + 1) * size] for i, gate in enumerate(source)}
    twin = {"i": "f", "f": "i"}
    return [blocks[gate] if gate in blocks else -blocks[twin[gate]] for gate in target]


def node_weights(cell: Cell, gates: str, directions: Sequence[Weights]) -> list[Any]:
    """W, R, B, and P if there is one."""
    orders = gates, cell.onnx.gates

    # ONNX does not say which of two coupled gates is read, so `reorder` writes both.
    def stacked(stem: str, source: str, target: str) -> Tensor | None:
        if directions[0][stem] is None:
            return None
        return torch.stack([reorder(own[stem], source, target) for own in directions])

    w, r, *biases = (stacked(weight.stem, *orders) for weight in COMMON_WEIGHTS)
    given = [bias for bias in biases if bias is not None]
    filled = given and [torch.zeros_like(given[0]) if bias is None else bias for bias in biases]
    p = stacked(cell.onnx.peephole, *map(without_candidate, orders)) if cell.onnx.peephole else None
    return [w, r, torch.cat(filled, 1) if filled else None, *([] if p is None else [p])]


def without_candidate(gates: str) -> str:
    """The order of the peepholes' blocks."""
    return gates.replace("c", "")


def negation_complements(name: str, beta: float | None) -> bool:
    """Whether gate(-x) = 1 - gate(x), so that either of two coupled gates can stand for both."""
    return beta in (None, 0.5) if name in ("hard_sigmoid", "linear") else name == "sigmoid"
