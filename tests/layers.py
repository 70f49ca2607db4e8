"""Small modules and batches for the tests of the public API."""

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from torch_ext import Activation, LSTMWeights, nn

FEATURES = 3
LAYERS = {
    "gru": lambda: nn.GRU(FEATURES, 4, batch_first=True),
    "lstm": lambda: nn.LSTM(FEATURES, 4, batch_first=True),
    "svdf": lambda: nn.SVDF(FEATURES, 4, 3, 2, activation=Activation("elu", 0.7), batch_first=True),
    "rnn": lambda: nn.RNN(FEATURES, 4, nonlinearity="relu", batch_first=True),
    "gru-options": lambda: nn.GRU(
        FEATURES,
        2,
        num_layers=2,
        batch_first=True,
        bidirectional=True,
        linear_before_reset=False,
        activations=[Activation("hard_sigmoid", 0.3), "softsign"],
        clip=1.5,
    ),
    "lstm-options": lambda: nn.LSTM(
        FEATURES,
        4,
        batch_first=True,
        bidirectional=True,
        proj_size=2,
        peephole=True,
        coupled=True,
        layer_norm=True,
        proj_bias=True,
        activations=["sigmoid", Activation("scaled_tanh", 1.2, 0.8), "tanh"],
        clip=2.0,
        cell_clip=0.9,
        proj_clip=0.8,
    ),
}
every_layer = pytest.mark.parametrize("kind", LAYERS)
every_op = pytest.mark.parametrize("kind", ["gru-options", "lstm-options", "svdf"])


def make_layer(kind, device="cpu", dtype=torch.float64):
    return LAYERS[kind]().to(device, dtype)


def random(*shape, device="cpu", dtype=torch.float64):
    return (0.5 * torch.randn(shape, device=device, dtype=dtype)).requires_grad_()


def gru_weights(directions, size=4, features=FEATURES, **where):
    shapes = [(3 * size, features), (3 * size, size), (6 * size,)]
    return [random(directions, *shape, **where) for shape in shapes]


def lstm_weights(cells=4, outputs=None, features=FEATURES, aux=None, coupled=False, **where):
    """With `outputs`, every optional part is there."""
    rows = (3 if coupled else 4) * cells
    shapes = {"input": (rows, features), "recurrent": (rows, outputs or cells), "bias": (rows,)}
    if outputs:
        shapes |= {"peephole": (rows - cells,), "layer_norm": (rows,)}
        shapes |= {"projection": (outputs, cells), "projection_bias": (outputs,)}
    if aux:
        shapes["aux"] = (rows, aux)
    tensors = {name: random(*shape, **where) for name, shape in shapes.items()}
    return LSTMWeights(**tensors, coupled=coupled)


def jagged(padded, lengths):
    """Of a batch-first tensor."""
    offsets = torch.tensor([0, *lengths], device=padded.device).cumsum(0)
    values = torch.cat([row[:length] for row, length in zip(padded, lengths, strict=True)])
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def packed(padded, lengths):
    return pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)


def to_padded(sequence, steps):
    if isinstance(sequence, PackedSequence):
        return pad_packed_sequence(sequence, batch_first=True, total_length=steps)[0]
    if not sequence.is_nested:
        return sequence
    return sequence.to_padded_tensor(0, (sequence.shape[0], steps, *sequence.shape[2:]))


def floats(results):
    """Every float tensor in a nest of results; of a jagged one, its values."""
    tensors = [t for t in tree_leaves(results) if torch.is_tensor(t) and t.is_floating_point()]
    return [t.values() if t.is_nested else t for t in tensors]


def loss_of(results):
    return sum((t + 0.3).sin().sum() for t in floats(results))


def with_gradients(results, *variables, retain_graph=True):
    """The results, then their loss's gradients. A module stands for its parameters."""
    groups = [v.parameters() if isinstance(v, torch.nn.Module) else floats(v) for v in variables]
    leaves = [t for group in groups for t in group]
    gradients = torch.autograd.grad(loss_of(results), leaves, retain_graph=retain_graph)
    return [*floats(results), *gradients]
