"""Lengths, jagged and packed batches, resets and chunks, through the modules."""

from functools import partial

import numpy as np
import pytest
import torch
from layers import (
    FEATURES,
    every_layer,
    floats,
    jagged,
    make_layer,
    packed,
    random,
    to_padded,
    with_gradients,
)
from torch.testing import assert_close

from torch_ext import nn

LENGTHS = [2, 5, 1, 4]


def with_holes(padded, lengths):
    lengths = torch.tensor(lengths, device=padded.device)
    starts = torch.zeros_like(lengths)
    return torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged)


@every_layer
@pytest.mark.parametrize("form", [jagged, packed])
def test_every_form_gives_the_same_results(kind, form, device):
    layer, x = make_layer(kind, device), random(4, 5, FEATURES, device=device)
    initial = layer(x)[1]
    output, state = layer(form(x, LENGTHS), initial)
    assert_close(
        with_gradients((to_padded(output, 5), state), x, layer),
        with_gradients(layer(x, initial, lengths=LENGTHS), x, layer),
    )


@every_layer
def test_each_sequence_equals_an_unbatched_run(kind, device):
    layer, x = make_layer(kind, device), random(4, 5, FEATURES, device=device)
    output, state = layer(x, lengths=LENGTHS)
    for b, length in enumerate(LENGTHS):
        own_state = [part.select(-2, b) for part in floats(state)]
        assert_close(floats(layer(x[b, :length])), [output[b, :length], *own_state])


@every_layer
def test_jagged_view_with_holes(kind, device):
    layer, x = make_layer(kind, device), random(4, 5, FEATURES, device=device).detach()
    output, state = layer(with_holes(x, LENGTHS))
    want, want_state = layer(x, lengths=LENGTHS)
    rows = [row[:length] for row, length in zip(want, LENGTHS, strict=True)]
    assert_close((output.unbind(), state), (rows, want_state))


@pytest.mark.parametrize(
    "make", [lambda: nn.GRU(3, 3, 2), lambda: nn.LSTM(3, 3), lambda: nn.SVDF(3, 3, 2)]
)
def test_jagged_residual(make, device):
    layer, x = make().to(device, torch.float64), random(4, 5, 3, device=device)
    nested = jagged(x, LENGTHS)
    got = to_padded(nested + layer(nested)[0], 5)
    want = to_padded(nested, 5) + layer(x.transpose(0, 1), lengths=LENGTHS)[0].transpose(0, 1)
    assert_close(with_gradients(got, x, layer), with_gradients(want, x, layer))


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        np.array,
        lambda n: list(torch.tensor(n)),
        lambda n: torch.tensor(n, dtype=torch.uint8),
    ],
    ids=["tuple", "numpy", "scalar tensors", "uint8"],
)
def test_kinds_of_lengths(convert, device):
    layer, x = make_layer("gru", device), random(4, 5, FEATURES, device=device)
    want = layer(x, lengths=torch.tensor(LENGTHS, device=device))
    assert_close(layer(x, lengths=convert(LENGTHS)), want)


@every_layer
def test_no_steps_and_no_sequences(kind, device):
    layer, x = make_layer(kind, device), random(2, 5, FEATURES, device=device)
    whole, initial = layer(x)
    assert_close(layer(x[:, :0], initial), (whole[:, :0], initial))
    assert layer(x[:0], lengths=[])[0].shape == whole[:0].shape


@pytest.mark.parametrize("kind", ["gru", "lstm", "svdf"])
@pytest.mark.parametrize("chunk", [1, 2, 4])
def test_chunks_equal_the_whole(kind, chunk, device):
    layer, x = make_layer(kind, device), random(4, 6, FEATURES, device=device)
    lengths, outputs, state = torch.tensor(LENGTHS), [], None
    for index, part in enumerate(x.split(chunk, 1)):
        output, state = layer(
            part, state, lengths=(lengths - index * chunk).clamp(0, part.shape[1])
        )
        outputs.append(output)
    assert_close(
        with_gradients((torch.cat(outputs, 1), state), x, layer),
        with_gradients(layer(x, lengths=lengths), x, layer),
    )


@pytest.mark.parametrize("kind", ["gru-options", "lstm-options"])
def test_reset_equals_splitting_the_sequence(kind, device):
    layer, x = make_layer(kind, device), random(7, FEATURES, device=device)
    reset = torch.tensor([0, 0, 1, 1, 0, 0, 1], device=device).bool()
    want = torch.cat([layer(part)[0] for part in x.tensor_split([2, 3, 6])])
    assert_close(with_gradients(layer(x, reset=reset)[0], x, layer), with_gradients(want, x, layer))


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_reset_at_the_first_step_drops_the_initial_state(kind, device):
    layer, x = make_layer(kind, device), random(3, FEATURES, device=device)
    reset = torch.tensor([True, False, False], device=device)
    assert_close(layer(x, layer(x)[1], reset=reset), layer(x))


@pytest.mark.parametrize("kind", ["gru-options", "lstm-options"])
@pytest.mark.parametrize("form", [jagged, packed])
def test_reset_comes_in_the_form_of_the_input(kind, form, device):
    layer, x = make_layer(kind, device), random(4, 5, FEATURES, device=device)
    reset = torch.rand(4, 5, device=device) < 0.4
    output, state = layer(form(x, LENGTHS), reset=form(reset, LENGTHS))
    assert_close((to_padded(output, 5), state), layer(x, lengths=LENGTHS, reset=reset))


@pytest.mark.parametrize("kind", ["gru", "lstm", "svdf"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8, torch.int64])
def test_reset_may_be_numbers(kind, dtype, device):
    layer, x = make_layer(kind, device), random(4, 5, FEATURES, device=device)
    reset = torch.rand(4, 5, device=device) < 0.4
    want, numbers = layer(x, lengths=LENGTHS, reset=reset), reset.to(dtype)
    assert_close(layer(jagged(x, LENGTHS), reset=jagged(numbers, LENGTHS))[1], want[1])
    assert_close(layer(x[0], reset=numbers[0]), layer(x[0], reset=reset[0]))
    for row, length in zip(numbers, LENGTHS, strict=True):
        row[length:] = 7
    assert_close(layer(x, lengths=LENGTHS, reset=numbers), want)


@pytest.mark.parametrize("route", ["eager", "vmap", "export"])
def test_reset_refuses_other_numbers(route):
    layer, x, reset = make_layer("gru"), random(3, 2, FEATURES), torch.eye(3, 2)
    run = {
        "eager": lambda: lambda reset: layer(x, reset=reset)[0],
        "vmap": lambda: lambda reset: torch.vmap(lambda r: layer(x, reset=r)[0])(reset[None])[0],
        "export": lambda: partial(
            lambda program, reset: program(x, reset=reset)[0],
            torch.export.export(layer, (x,), {"reset": reset}).module(),
        ),
    }[route]()
    assert_close(run(reset), layer(x, reset=reset.bool())[0])
    for wrong in (2, -1, 0.5, torch.nan):
        with pytest.raises(RuntimeError, match="reset must be bool, or hold only 0 and 1"):
            run(reset * wrong)
