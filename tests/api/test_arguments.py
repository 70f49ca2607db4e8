"""Flags, lengths, and the types of errors, as those who come from torch.nn expect them."""

import inspect

import numpy
import pytest
import torch
from layers import FEATURES, every_op, gru_weights, lstm_weights, make_layer, random
from torch import zeros
from torch.testing import assert_close

import torch_ext
from torch_ext.cells import CELLS

STACKS = [cell.module for cell in CELLS.values()]
STEPS = [f"{name}Cell" for name in STACKS]
X = random(5, 2, FEATURES)
WEIGHTS = lstm_weights()
CALLABLES = {name: (getattr(torch_ext.nn, name), 3, 4) for name in STACKS + STEPS} | {
    "SVDF": (torch_ext.nn.SVDF, 3, 4, 2),
    "gru": (torch_ext.gru, X, *gru_weights(1)),
    "lstm": (torch_ext.lstm, X, WEIGHTS),
    "svdf": (torch_ext.svdf, X[0], random(4, FEATURES), random(4, 2)),
}


@pytest.mark.parametrize("name", CALLABLES)
def test_every_flag_is_a_bool_or_0_or_1(name):
    function, *args = CALLABLES[name]
    arguments = inspect.signature(function).parameters.values()
    flags = {each.name: each.default for each in arguments if isinstance(each.default, bool)}
    assert flags
    for flag, default in flags.items():
        for good in (int(default), numpy.bool_(default), numpy.int64(default)):
            function(*args, **{flag: good})
        for bad in ("False", 0.5, 1.0, 2, None):
            with pytest.raises(TypeError, match=f"{flag} must be .*False.*, got {bad!r}"):
                function(*args, **{flag: bad})


def test_flags_that_are_not_keywords():
    with pytest.raises(TypeError, match="bias must be True or False, got 0.5"):
        torch_ext.nn.LSTM(3, 4, 2, 0.5)
    with pytest.raises(TypeError, match="forward.coupled must be True or False, got 'no'"):
        torch_ext.lstm(X, WEIGHTS._replace(coupled="no"))


def both(name, *states):
    """An LSTM's hx has a tensor twice."""
    return [(state, state) if "LSTM" in name else state for state in states]


def mistakes(name):
    """The constructor's keywords, and a call's arguments."""
    x, wrong = (zeros(2, 3), []) if "Cell" in name else (zeros(5, 2, 3), [{"num_layers": 0}])
    h = zeros(*x.shape[:-1], 4)[:1] if x.dim() == 3 else zeros(2, 4)
    if "Cell" not in name:
        wrong += [{"hidden_size": 0}, {"hidden_size": 4.0}, {"dropout": 2}, {"proj_size": -1}]
        wrong += [{"dropout": None}, {"dropout": "half"}]
    wrong += [{"hidden_size": -1}, {"input_size": -1}]
    states = both(name, h[..., :3], h[None], h[None, None], h[..., :1, :], h[0], h.double())
    calls = [(x, state) for state in states] + [(x[0], *both(name, h[None]))]
    calls += [(x[..., :2],), (x[None, None],), (x.sum(),), (x.double(),), (x.long(),)]
    calls += [(x, (h,) * 3)] if "LSTM" in name else []
    return [(options, (x,)) for options in wrong] + [({}, call) for call in calls]


@pytest.mark.parametrize("name", STACKS + STEPS)
def test_a_handler_of_torch_nn_s_error_catches_ours(name):
    for options, args in mistakes(name):

        def run(library, options=options, args=args):
            getattr(library, name)(**{"input_size": 3, "hidden_size": 4} | options)(*args)

        with pytest.raises((RuntimeError, TypeError, ValueError)) as theirs:
            run(torch.nn)
        with pytest.raises(theirs.type):
            run(torch_ext.nn)


def test_a_handler_of_the_released_error_still_does():
    for error, mistake in [
        (RuntimeError, lambda: torch_ext.nn.GRU(3, 4)(X)),
        (RuntimeError, lambda: torch_ext.nn.GRU(3, 4)(zeros(1, 5, 2, 3))),
        (TypeError, lambda: torch_ext.nn.GRU(3, 4, proj_size=2)),
        (TypeError, lambda: torch_ext.nn.LSTM(3, 4)(zeros(5, 2, 3), zeros(1, 2, 4))),
    ]:
        with pytest.raises(error):
            mistake()


@every_op
def test_lengths_may_be_whole_floats(kind, device, fresh_compiler):
    layer, x = make_layer(kind, device), random(2, 5, FEATURES, device=device)
    mask = torch.tensor([[1.0] * 5, [1, 1, 0, 0, 0]], device=device, requires_grad=True)
    want = layer(x, lengths=[5, 2])
    for lengths in (mask.sum(1), mask.sum(1).half(), [5.0, 2], numpy.array([5.0, 2.0])):
        assert_close(layer(x, lengths=lengths), want)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    assert_close(compiled(x, lengths=mask.sum(1)), want)


def test_lengths_may_be_a_reversed_array():
    layer, x = make_layer("gru"), X.transpose(0, 1)
    assert_close(layer(x, lengths=numpy.sort([2, 5])[::-1]), layer(x, lengths=[5, 2]))


@pytest.mark.parametrize("bad", [1.5, 2 + 1e-9, torch.nan, torch.inf])
def test_other_floats_are_no_lengths(bad):
    with pytest.raises(ValueError, match=f"lengths must be whole numbers, got {bad}"):
        make_layer("gru")(X.transpose(0, 1), lengths=[5, bad])


def test_a_compiled_call_refuses_a_fraction(fresh_compiler):
    compiled = torch.compile(make_layer("gru"), fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match=r"lengths\[1\] must lie in"):
        compiled(X.transpose(0, 1), lengths=torch.tensor([5, 1.5]))
