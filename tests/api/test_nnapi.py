"""NNAPI's calling convention. Indices are written out here, apart from the product's tables."""

import re

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torch_ext import nnapi

STEPS, BATCH, FEATURES = 4, 2, 3
# Where each direction's weights, states, aux weights and layer norm weights start.
STARTS = ((1, 35, 40, 53), (18, 37, 44, 57))
ACTIVATIONS = {
    0: lambda x: x,
    1: torch.relu,
    2: lambda x: x.clamp(-1, 1),
    3: lambda x: x.clamp(0, 6),
    4: torch.tanh,
    6: torch.sigmoid,
}
PLAIN = {"cells": 4}
FULL = {"cells": 4, "outputs": 2, "peephole": True, "norm": True}
COUPLED = {"cells": 5, "outputs": 6, "peephole": True, "norm": True, "coupled": True}


def side_shapes(
    starts, features, aux, cells, outputs=None, peephole=False, norm=False, coupled=False
):
    first, state, aux_first, norm_first = starts
    shapes = {state: (BATCH, outputs or cells), state + 1: (BATCH, cells)}
    for start, count, shape, present in (
        (first, 4, (cells, features), True),
        (first + 4, 4, (cells, outputs or cells), True),
        (first + 8, 3, (cells,), peephole),
        (first + 11, 4, (cells,), True),
        (aux_first, 4, (cells, aux), aux),
        (norm_first, 4, (cells,), norm),
    ):
        if present:
            shapes |= dict.fromkeys(range(start + coupled, start + count), shape)
    if outputs:
        shapes |= {first + 15: (outputs, cells), first + 16: (outputs,)}
    return shapes


def lstm_operands(sides=(FULL, FULL), link=None, merge=True, time_major=True, **where):
    leading = (STEPS, BATCH) if time_major else (BATCH, STEPS)
    shapes = {0: (*leading, FEATURES)} | ({39: (*leading, 5)} if link else {})
    widths = (FEATURES, 5 if link == "parallel" else FEATURES)
    for starts, side, features in zip(STARTS, sides, widths, strict=True):
        shapes |= side_shapes(starts, features, 5 if link == "cross" else None, **side)
    operands = [0.5 * torch.randn(shapes[i], **where) if i in shapes else None for i in range(61)]
    operands[48:53] = 4, 0.9, 0.7, merge, time_major
    return operands


def one_direction(operands, backward):
    """NNAPI's equations, a gate at a time, in float64. Gives the output, h and c."""
    at = [value.double() if torch.is_tensor(value) else value for value in operands]
    first, state, aux_first, norm_first = STARTS[backward]
    act, cell_clip, proj_clip, time_dim = ACTIVATIONS[at[48]], at[49], at[50], int(not at[52])
    x = at[39] if backward and at[39] is not None and at[aux_first + 1] is None else at[0]
    h, c, outputs = at[state], at[state + 1], [None] * STEPS

    def gate(k, t, h, c):
        total = x.select(time_dim, t) @ at[first + k].T + h @ at[first + 4 + k].T
        if at[aux_first + k] is not None:
            total = total + at[39].select(time_dim, t) @ at[aux_first + k].T
        if k != 2 and at[first + 9] is not None:
            total = total + at[first + 8 + min(k, 2)] * c
        if at[norm_first + k] is not None:
            total = torch.layer_norm(total, total.shape[1:], at[norm_first + k], eps=1e-8)
        return total + at[first + 11 + k]

    for t in range(STEPS)[:: -1 if backward else 1]:
        forget = gate(1, t, h, c).sigmoid()
        admit = 1 - forget if at[first] is None else gate(0, t, h, c).sigmoid()
        c = (forget * c + admit * act(gate(2, t, h, c))).clamp(-cell_clip, cell_clip)
        h = gate(3, t, h, c).sigmoid() * act(c)
        if at[first + 15] is not None:
            h = (h @ at[first + 15].T + at[first + 16]).clamp(-proj_clip, proj_clip)
        outputs[t] = h
    return torch.stack(outputs, time_dim), h, c


def check_lstm(operands, count):
    (forward, *fw_state), (backward, *bw_state) = (one_direction(operands, d) for d in (0, 1))
    outputs = [torch.cat([forward, backward], -1)] if operands[51] else [forward, backward]
    want = [t.to(operands[0].dtype) for t in (outputs + fw_state + bw_state)[:count]]
    assert_close(nnapi.bidirectional_sequence_lstm(operands, count), want)


@pytest.mark.parametrize(
    "sides",
    [(PLAIN, PLAIN), (FULL, FULL), (COUPLED, COUPLED), (COUPLED, PLAIN), (FULL, COUPLED)],
    ids=["plain", "full", "coupled", "coupled-plain", "full-coupled"],
)
@pytest.mark.parametrize("link", [None, "cross", "parallel"])
@pytest.mark.parametrize("time_major", [False, True])
def test_lstm_follows_the_equations(sides, link, time_major, device):
    check_lstm(lstm_operands(sides, link, False, time_major, device=device), 6)


@pytest.mark.parametrize(("count", "level"), [(1, 3), (2, 3), (5, 4), (6, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_output_counts_and_feature_levels(count, level, dtype, device):
    operands = lstm_operands(merge=count in (1, 5), dtype=dtype, device=device)
    assert nnapi.validate_bidirectional_sequence_lstm(operands, count) == level
    check_lstm(operands, count)


@pytest.mark.parametrize("code", ACTIVATIONS)
def test_lstm_activation_codes(code, device):
    operands = lstm_operands(device=device)
    operands[48] = code
    check_lstm(operands, 5)


def test_gradients_reach_every_operand(device):
    operands = lstm_operands(link="cross", device=device)
    tensors = [value.requires_grad_() for value in operands if torch.is_tensor(value)]
    got = nnapi.bidirectional_sequence_lstm(operands, 1)[0].sum()
    want = sum(one_direction(operands, backward)[0].sum() for backward in (0, 1))
    assert_close(torch.autograd.grad(got, tensors), torch.autograd.grad(want, tensors))


def test_scalars_may_be_tensors_or_numpy_values():
    operands = lstm_operands()
    operands[49:51] = 0.5, 0
    want = nnapi.bidirectional_sequence_lstm(operands, 5)
    scalars = np.int32(4), np.float32(0.5), np.float32(0), np.True_, np.True_
    for operands[48:53] in (scalars, [torch.tensor([scalar]) for scalar in scalars]):
        assert_close(nnapi.bidirectional_sequence_lstm(operands, 5), want, rtol=0, atol=0)


def test_a_coupled_cell_ignores_the_input_peephole():
    operands = lstm_operands((COUPLED, COUPLED))
    operands[9] = torch.full((5,), torch.nan)
    check_lstm(operands, 5)


def refusal(operands, count=1):
    """The text that both the validator and the operator refuse with."""
    texts = set()
    for call in (nnapi.validate_bidirectional_sequence_lstm, nnapi.bidirectional_sequence_lstm):
        with pytest.raises(ValueError) as caught:
            call(operands, count)
        texts.add(str(caught.value))
    (text,) = texts
    return text


@pytest.mark.parametrize("index", range(61))
def test_each_operand_is_checked(index):
    operands = lstm_operands(link="cross")
    good = operands[index]
    faults = ["text", torch.zeros(2, 2, dtype=torch.int8)]
    if index not in (17, 34):  # the projection biases are optional on their own
        faults += [None] * (index not in (1, 16, 18, 33))  # those four switch other rules
    if torch.is_tensor(good):
        faults += [good.double(), good[None]]
        if index > 0:
            faults += [good.half(), good.to("meta")]
        if index not in (0, 4, 21):  # these set the sizes
            faults += [torch.cat([good, good])]
    for operands[index] in faults:
        assert re.match(rf"operand {index} \([a-z_]+\) ", refusal(operands))


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        (
            {},
            {1: None},
            "operand 5 (fw_recurrent_to_input_weights) must be omitted when "
            "operand 1 (fw_input_to_input_weights) is, got a value",
        ),
        ({}, {18: None, 22: None}, "operand 29 (bw_input_gate_bias) must be omitted"),
        ({}, dict.fromkeys((1, 5, 12)), "operand 53 (fw_input_layer_norm_weights) must be omitted"),
        (
            {"sides": (COUPLED, COUPLED), "link": "cross"},
            {44: torch.zeros(5, 5)},
            "operand 44 (bw_aux_input_to_input_weights) must be omitted",
        ),
        (
            {},
            {28: None},
            "operand 28 (bw_cell_to_output_weights) is required with "
            "operand 26 (bw_cell_to_input_weights), got None",
        ),
        (
            {"sides": (PLAIN, PLAIN)},
            {17: torch.zeros(4)},
            "operand 16 (fw_projection_weights) is required with operand 17 (fw_projection_bias)",
        ),
        (
            {},
            {33: None, 34: None},
            "operand 25 (bw_recurrent_to_output_weights) must have shape [4, 4], got [4, 2]",
        ),
        ({"link": "cross"}, {39: None}, "operand 39 (aux_input) is required with operand 40"),
        (
            {"link": "cross"},
            dict.fromkeys(range(44, 48)),
            "operand 44 (bw_aux_input_to_input_weights) must be a dense tensor, got None",
        ),
        (
            {},
            {39: torch.zeros(STEPS, BATCH, 5)},
            "operand 21 (bw_input_to_output_weights) must have shape [any, 5], got [4, 3]",
        ),
        ({}, {52: False}, "operand 35 (fw_activation_state) must have shape [4, 2], got [2, 2]"),
        ({}, {4: torch.zeros(0, 3)}, "operand 4 (fw_input_to_output_weights) must have at least"),
        ({}, {48: 5}, "operand 48 (activation) must be one of the codes [0, 1, 2, 3, 4, 6], got 5"),
        ({}, {48: True}, "operand 48 (activation) must be a Python int or a torch.int32 scalar"),
        ({}, {49: -1.0}, "operand 49 (cell_clip) must be zero or positive, got -1.0"),
        ({}, {50: torch.nan}, "operand 50 (proj_clip) must be zero or positive, got nan"),
        (
            {},
            {50: np.float16(1)},
            "operand 50 (proj_clip) must be a Python float or a torch.float32",
        ),
        ({}, {51: False}, "operand 51 (merge_outputs) must be True for 1 output(s), got False"),
        ({}, {52: 1}, "operand 52 (time_major) must be a Python bool"),
    ],
)
def test_consistency_rules(options, changes, message):
    operands = [changes.get(i, value) for i, value in enumerate(lstm_operands(**options))]
    assert refusal(operands).startswith(message)


def test_counts():
    assert refusal(lstm_operands()[:48]) == "operands must have 61 entries, got 48"
    for count in (0, 3, 4, 7, True):
        assert refusal(lstm_operands(), count) == f"num_outputs must be 1, 2, 5 or 6, got {count}"


def svdf_operands(**where):
    """Three units of rank 2, with a memory of 4."""
    shapes = [(BATCH, FEATURES), (6, FEATURES), (6, 4), (3,), (BATCH, 24)]
    return [*(torch.randn(shape, **where) for shape in shapes), 2, 1]


@pytest.mark.parametrize("code", ACTIVATIONS)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_svdf_gives_the_state_then_the_output(code, has_bias, dtype, device):
    operands = svdf_operands(dtype=dtype, device=device)
    x, feature, time, bias, state = (tensor.double() for tensor in operands[:5])
    operands[3], operands[6] = operands[3] if has_bias else None, code
    window = torch.cat([state.view(BATCH, 6, 4)[..., :-1], (x @ feature.T)[..., None]], -1)
    output = ACTIVATIONS[code]((window * time).view(BATCH, 3, 8).sum(-1) + bias * has_bias)
    state = torch.nn.functional.pad(window[..., 1:], (0, 1)).flatten(1)
    assert_close(nnapi.svdf(operands), [state.to(dtype), output.to(dtype)])


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (0, torch.zeros(1, 2, 3), "(input) must have shape [any, any], got [1, 2, 3]"),
        (0, torch.zeros(2, 3).bfloat16(), "(input) must be float32 or float16, got torch.bfloat16"),
        (1, torch.zeros(6, 4), "(weights_feature) must have shape [any, 3], got [6, 4]"),
        (1, torch.zeros(0, 3), "(weights_feature) must have at least one row, got 0"),
        (2, torch.zeros(3, 4), "(weights_time) must have shape [6, any], got [3, 4]"),
        (2, torch.zeros(6, 0), "(weights_time) must have at least one column, got 0"),
        (3, torch.zeros(6), "(bias) must have shape [3], got [6]"),
        (4, torch.zeros(2, 18), "(state_in) must have shape [2, 24], got [2, 18]"),
        (4, None, "(state_in) must be a dense tensor, got None"),
        (5, 0, "(rank) must be positive and divide the 6 filters, got 0"),
        (5, 4, "(rank) must be positive and divide the 6 filters, got 4"),
        (6, 7, "(activation) must be one of the codes [0, 1, 2, 3, 4, 6], got 7"),
    ],
)
def test_svdf_refusals(index, value, message):
    operands = svdf_operands()
    operands[index] = value
    with pytest.raises(ValueError, match=re.escape(f"operand {index} {message}")):
        nnapi.svdf(operands)
