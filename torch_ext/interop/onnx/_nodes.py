"""Writes a cell as the one ONNX node that its declaration names."""

from typing import Any

import torch
from torch import Tensor

from torch_ext._activations import unpack
from torch_ext.cells.cell import COMMON_WEIGHTS, Cell
from torch_ext.cells.operator import Call
from torch_ext.interop.onnx._conventions import (
    ACTIVATIONS,
    DIRECTIONS,
    PARAMETER_QUEUES,
    negation_complements,
    reorder,
    without_candidate,
)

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
    x, states = call.input, call.states[: len(cell.states)]
    lengths = None if call.lengths is None else call.lengths.to(x.device)
    if call.batch_first:
        x = x.transpose(0, 1)  # ONNX Runtime refuses layout = 1.
    steps, batch = x.shape[:2]
    count, size = cell.direction_count(call), cell.sizes(call).cells
    w, r, b, *peepholes = _weights(cell, call)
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
    """W, R, B, and P if there is one."""
    directions, orders = cell.directions(call), (cell.gates(call), cell.onnx.gates)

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
