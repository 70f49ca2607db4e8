"""The modules for sequences against their namesakes in torch.nn."""

import pytest
import torch
from layers import jagged, packed, random, to_padded, with_gradients
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import torch_ext

SHARED = [
    {},
    {"bias": False, "batch_first": True},
    {"num_layers": 3},
    {"num_layers": 2, "bidirectional": True, "batch_first": True},
]
CONFIGURATIONS = [
    *((name, options) for name in ("GRU", "LSTM", "RNN") for options in SHARED),
    ("RNN", {"nonlinearity": "relu", "num_layers": 2, "bidirectional": True}),
    ("LSTM", {"proj_size": 2, "bias": False}),
    ("LSTM", {"proj_size": 4, "num_layers": 2, "bidirectional": True}),
]
every_configuration = pytest.mark.parametrize(("name", "options"), CONFIGURATIONS, ids=str)
every_cell = pytest.mark.parametrize("name", ["GRU", "LSTM", "RNN"])


def make_pair(name, device, dtype=torch.float64, **options):
    pair = []
    for library in (torch_ext.nn, torch.nn):
        torch.manual_seed(1)
        pair.append(getattr(library, name)(3, 5, **options, device=device, dtype=dtype))
    return pair


def random_state(module, *batch):
    count, weight = module.num_layers * (1 + module.bidirectional), module.weight_ih_l0
    h, c = (
        random(count, *batch, size, device=weight.device, dtype=weight.dtype)
        for size in (module.proj_size or module.hidden_size, module.hidden_size)
    )
    return (h, c) if module.mode == "LSTM" else h


@every_configuration
def test_same_parameters_from_the_same_seed(name, options, device):
    ours, theirs = make_pair(name, device, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert_close(ours.all_weights, theirs.all_weights, rtol=0, atol=0)
    assert repr(ours).startswith(f"{name}(3, 5")
    text = repr(ours).replace(", nonlinearity='relu'", "")  # which torch.nn leaves out
    assert sorted(text[:-1].split(", ")) == sorted(repr(theirs)[:-1].split(", "))


@every_configuration
@pytest.mark.parametrize("form", ["batched", "unbatched", "packed", "sorted"])
@pytest.mark.parametrize("has_state", [False, True])
def test_values_and_gradients(name, options, form, has_state, device):
    pair = make_pair(name, device, **options)
    x = random(4, 3, device=device) if form == "unbatched" else random(4, 6, 3, device=device)
    batch = {"batched": [4 if pair[0].batch_first else 6], "unbatched": []}.get(form, [4])
    state = random_state(pair[0], *batch) if has_state else None
    input = x
    if form == "packed":
        input = packed(x, [2, 6, 1, 4])
    elif form == "sorted":
        input = pack_padded_sequence(x, [6, 4, 4, 1], batch_first=True)
    results = [module(input, state) for module in pair]
    assert_close(*results)
    assert type(results[0][0]) is type(results[1][0])
    assert_close(*(with_gradients(r, x, state, m) for r, m in zip(results, pair, strict=True)))


@every_cell
def test_float32(name, device):
    """Against float64: two float32 results may each be right and still differ by twice as much."""
    ours, theirs = make_pair(name, device, torch.float32, num_layers=2, bidirectional=True)
    x = random(7, 2, 3, device=device, dtype=torch.float32)
    theirs, exact_x = theirs.double(), x.detach().double().requires_grad_()
    exact = with_gradients(theirs(exact_x), exact_x, theirs)
    assert_close(with_gradients(ours(x), x, ours), [result.float() for result in exact])


@every_configuration
@pytest.mark.parametrize("form", ["lengths", "jagged"])
def test_ragged_forms_equal_packing(name, options, form, device):
    ours, theirs = make_pair(name, device, **options | {"batch_first": True})
    x, lengths, state = random(4, 6, 3, device=device), [2, 5, 1, 4], random_state(ours, 4)
    got = ours(x, state, lengths=lengths) if form == "lengths" else ours(jagged(x, lengths), state)
    want = theirs(packed(x, lengths), state)
    assert_close(
        with_gradients((to_padded(got[0], 6), got[1]), x, state, ours),
        with_gradients((to_padded(want[0], 6), want[1]), x, state, theirs),
    )


@every_configuration
@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts_load_both_ways(name, options, assign, device):
    pair, x = make_pair(name, device, **options), random(4, 2, 3, device=device)
    for source, target in (pair, pair[::-1]):
        source.reset_parameters()
        target.load_state_dict(
            {k: v.clone() for k, v in source.state_dict().items()}, assign=assign
        )
        target.flatten_parameters()
        assert_close(target(x), source(x))


@every_cell
def test_dropout_acts_between_layers_in_training_only(name, device):
    pair = make_pair(name, device, num_layers=3, dropout=1.0)
    x = random(4, 2, 3, device=device)
    assert_close(*(module(x) for module in pair))
    trained = pair[0](x)[0]
    assert_close(*(module.eval()(x) for module in pair))
    assert not torch.allclose(pair[0](x)[0], trained)


@every_cell
def test_dropout_draws_the_same_masks(name):
    pair, x = make_pair(name, "cpu", num_layers=3, dropout=0.4), random(4, 2, 3)
    results = []
    for module in pair:
        torch.manual_seed(2)
        results.append(with_gradients(module(x), x, module))
    assert_close(*results)


@every_cell
def test_dropout_with_one_layer_warns(name):
    with pytest.warns(UserWarning, match="num_layers > 1"):
        getattr(torch_ext.nn, name)(3, 5, dropout=0.5)


@every_cell
def test_reverse_is_the_forward_module_on_flipped_input(name, device):
    theirs = make_pair(name, device, num_layers=2)[1]
    ours = getattr(torch_ext.nn, name)(3, 5, 2, reverse=True, device=device, dtype=torch.float64)
    ours.load_state_dict(theirs.state_dict())
    x = random(4, 2, 3, device=device)
    output, state = theirs(x.flip(0))
    assert_close(ours(x), (output.flip(0), state))


def test_lstm_options_mean_what_they_do_in_the_function(device):
    shared = {"activations": ["sigmoid", "softsign", "relu"], "clip": 0.9}
    shared |= {"cell_clip": 0.3, "proj_clip": 0.2}
    switches = dict.fromkeys(("peephole", "coupled", "layer_norm", "proj_bias"), True)
    m = torch_ext.nn.LSTM(3, 4, proj_size=6, **switches, **shared).to(device, torch.float64)
    assert m.weight_ln_l0.eq(1).all()
    extras = m.weight_peephole_l0, m.weight_hr_l0, m.bias_hr_l0, m.weight_ln_l0
    weights = torch_ext.LSTMWeights(
        m.weight_ih_l0, m.weight_hh_l0, m.bias_ih_l0 + m.bias_hh_l0, *extras, coupled=True
    )
    x = random(5, 2, 3, device=device)
    output, (h, c), _ = torch_ext.lstm(x, weights, **shared)
    assert_close(m(x), (output, (h[None], c[None])))


def test_gru_options_mean_what_they_do_in_the_function(device):
    shared = {"activations": ["hard_sigmoid", "elu"], "clip": 0.4, "linear_before_reset": False}
    m = torch_ext.nn.GRU(3, 4, **shared).to(device, torch.float64)
    weight, recurrence, *biases = (torch.cat([p[4:8], p[:4], p[8:]])[None] for p in m.parameters())
    x = random(5, 2, 3, device=device)
    sequence, single = torch_ext.gru(x, weight, recurrence, torch.cat(biases, 1), **shared)
    assert_close(m(x), (sequence[:, 0], single))


@every_cell
def test_a_subclass_can_be_printed(name):
    class Narrow(getattr(torch_ext.nn, name)):
        def __init__(self, size):
            super().__init__(size, 1, batch_first=True)

    assert repr(Narrow(3)) == "Narrow(3, 1, batch_first=True)"


def test_reset_parameters_leaves_submodules_alone():
    module = torch_ext.nn.GRU(3, 4, linear_before_reset=False)
    module.layer_norm = torch.nn.LayerNorm(4)  # a name that is a setting too
    module.reset_parameters()
    assert module.layer_norm.weight.eq(1).all()
    assert module.layer_norm(module(torch.ones(2, 3))[0]).shape == (2, 4)


@every_configuration
def test_the_attributes_that_recipes_read(name, options):
    ours, theirs = make_pair(name, "cpu", **options)
    for attribute in ("mode", "_all_weights", "_flat_weights_names", *theirs.__constants__):
        assert getattr(ours, attribute) == getattr(theirs, attribute)
    assert_close(ours._flat_weights, theirs._flat_weights)
    x, order = random(2, 2, 3), torch.tensor([1, 0])
    state = random_state(ours, 2)
    assert ours.get_expected_hidden_size(x, None) == theirs.get_expected_hidden_size(x, None)
    assert_close(ours.permute_hidden(state, order), theirs.permute_hidden(state, order))
    ours.check_forward_args(x, state, None)
    with pytest.raises(RuntimeError, match="Expected hidden"):
        ours.check_forward_args(x, random_state(ours, 3), None)


@every_cell
def test_weight_drop_as_recipes_write_it(name):
    pair, x = make_pair(name, "cpu"), random(4, 2, 3)
    for module in pair:
        dropped = module._parameters.pop("weight_hh_l0").tril()
        module.weight_hh_l0 = dropped
        module._flat_weights = [getattr(module, name) for name in module._flat_weights_names]
        module._init_flat_weights()
    assert_close(pair[0](x), pair[1](x))


@pytest.mark.parametrize("named", [{}, {"lengths": [2, 1]}])
def test_a_property_of_the_class_comes_before_the_parameter(named):
    layer, x = torch_ext.nn.GRU(3, 4), torch.randn(2, 2, 3)
    doubled = 2 * layer.weight_hh_l0
    want = torch.func.functional_call(layer, {"weight_hh_l0": doubled}, x, named)
    layer.__class__ = type("Sharded", (type(layer),), {"weight_hh_l0": property(lambda _: doubled)})
    assert_close(layer(x, **named), want)


def test_the_nonlinearity_of_an_rnn():
    theirs, x = torch.nn.RNN(3, 4, 2, "relu", False).double(), random(4, 2, 3)
    assert_close(torch_ext.convert(theirs)(x), theirs(x))
    cell = torch.nn.RNNCell(3, 4, True, "relu").double()
    assert_close(torch_ext.convert(cell)(x[0]), cell(x[0]))
    assert torch_ext.nn.RNN(3, 4, activations=["relu"]).mode == "RNN_RELU"
    with pytest.raises(ValueError, match="nonlinearity must be 'tanh' or 'relu', got 'gelu'"):
        torch_ext.nn.RNN(3, 4, nonlinearity="gelu")
    with pytest.raises(ValueError, match="activations replace the nonlinearity"):
        torch_ext.nn.RNN(3, 4, nonlinearity="relu", activations=["gelu"])


def test_an_item_of_flat_weights_can_be_replaced():
    theirs, ours, x = torch.nn.GRU(3, 4), torch_ext.nn.GRU(3, 4), torch.randn(5, 2, 3)
    ours.load_state_dict(theirs.state_dict())
    theirs._flat_weights[1] = ours._flat_weights[1] = torch.nn.Parameter(torch.randn(12, 4))
    assert_close(ours(x), theirs(x))
    with pytest.raises(TypeError, match="weight_hh_l0"):
        ours._flat_weights[1] = torch.zeros(12, 4)


@pytest.mark.parametrize(
    "change", [{"layer_norm": "ba"}, {"peephole": True}, {"bias": False}, {"proj_size": 2}]
)
def test_a_setting_that_decides_the_parameters_cannot_change(change):
    layer, ((name, value),) = torch_ext.nn.LSTM(3, 4), change.items()
    setattr(layer, name, getattr(layer, name))
    with pytest.raises(AttributeError, match=f"{name} decides which parameters"):
        setattr(layer, name, value)
