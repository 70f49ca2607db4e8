"""Writes a cell as the one ONNX node that its declaration names."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from torch_ext import _compat
from torch_ext._activations import unpack
from torch_ext.cells.cell import COMMON_WEIGHTS, Cell
from torch_ext.cells.operator import Call
from torch_ext.interop.onnx._conventions import (
    ACTIVATIONS,
    DIRECTIONS,
    PARAMETER_QUEUES,
    negation_complements,
    node_weights,
)
from torch_ext.reference.sequences import widened

_CONSTANTS = WeakTensorKeyDictionary()  # for as long as one export lasts
_ONNX_NAMES = {ours: (name, count) for name, (ours, count) in ACTIVATIONS.items()}
_NO_NODE_HAS = ("reset", "dropout_mask", "zoneout_mask", "zoneout")


def fits_node(cell: Cell, call: Call) -> bool:
    """ONNX Runtime's nodes refuse float64."""
    functions, facts = _functions(call), cell.onnx
    stems = [*(weight.stem for weight in COMMON_WEIGHTS), facts.peephole]
    coupled = len(cell.gates(call)) < len(facts.gates)
    gates = functions[:: len(cell.activations)]
    return (
        call.input.dtype == torch.float32
        and all(getattr(call, name) is None for name in _NO_NODE_HAS)
        and not any(getattr(call, name) for name in facts.lacks)
        and all(w is None or stem in stems for stem, w in cell.directions(call)[0].items())
        and all(name in (facts.activations or _ONNX_NAMES) for name, _, _ in functions)
        and all(alpha == 1 for name, alpha, _ in functions if name == "softplus")
        and not (coupled and not all(negation_complements(name, b) for name, _, b in gates))
    )


def node(cell: Cell, call: Call) -> list[Tensor]:
    w, r, b, *peepholes = _weights(cell, call)
    call = widened(call)
    x, states = call.input, call.states[: len(cell.states)]
    lengths = None if call.lengths is None else call.lengths.to(x.device)
    if call.batch_first:
        x = x.transpose(0, 1)  # ONNX Runtime refuses layout = 1.
    steps, batch = x.shape[:2]
    count, size = cell.direction_count(call), cell.sizes(call).cells
    shapes = [(steps, count, batch, size), *[(count, batch, size)] * len(states)]
    y, *finals = torch.onnx.ops.symbolic_multi_out(
        cell.onnx.op_type,
        [x, w, r, b, None if lengths is None else lengths.to(torch.int32), *states, *peepholes],
        {"hidden_size": size, **_attributes(cell, call)},
        dtypes=[x.dtype] * len(shapes),
        shapes=shapes,
    )
    if lengths is not None:
        # For length 0, ONNX Runtime gives zeros rather than the initial state.
        finals = [
            final if initial is None else torch.where((lengths == 0)[:, None], initial, final)
            for initial, final in zip(states, finals, strict=True)
        ]
    y = (y.permute(2, 0, 1, 3) if call.batch_first else y.transpose(1, 2)).flatten(2)
    return [y if cell.returned(call) else y[..., :0], *finals]


def _weights(cell: Cell, call: Call) -> list[Any]:
    """As plain constants where they are parameters, since other tools look for no other kind.

    Left to the exporter, the reordering of the gates stays in the file for all but small layers.
    """
    real = [None if w is None else _compat.parameter_behind(w) for w in call.weights]
    if any(w is not None and own is None for w, own in zip(call.weights, real, strict=True)):
        return node_weights(cell, cell.gates(call), cell.directions(widened(call)))
    # A layer that is called twice must not be stored twice.
    made = _CONSTANTS.setdefault(call.weights[0], {})
    key = (cell.gates(call), *map(id, real))
    if key not in made:
        with _compat.outside_tracing(), torch.no_grad():
            weights = [None if w is None else w.detach().float() for w in real]
            directions = cell.directions(call._replace(weights=weights))
            made[key] = node_weights(cell, cell.gates(call), directions)
    return made[key]


def _functions(call: Call) -> list[tuple[str, float, float]]:
    """An op's activations; none for the usual ones, which are ONNX's defaults too."""
    return [
        ("linear", 1.0, 0.0) if f[0] == "identity" else f for f in unpack(call.activations or ())
    ]


def _attributes(cell: Cell, call: Call) -> dict[str, Any]:
    """Spells out every parameter, since runtimes disagree on the defaults."""
    attributes: dict[str, Any] = {"direction": DIRECTIONS[call.direction]}
    attributes |= {name: int(getattr(call, option)) for name, option in cell.onnx.flags.items()}
    if call.clip:
        attributes["clip"] = call.clip
    for ours, *parameters in _functions(call):
        name, count = _ONNX_NAMES[ours]
        attributes.setdefault("activations", []).append(name)
        for queue, value in zip(PARAMETER_QUEUES[:count], parameters, strict=False):
            attributes.setdefault(queue, []).append(value)
    return attributes
