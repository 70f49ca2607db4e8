"""torch_ext.convert and revert."""

import asyncio
import contextlib
import copy
import functools
import pickle
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from layers import loss_of, random, with_gradients
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import torch_ext


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(3, 4, 2, dropout=0.5, bidirectional=True, batch_first=True)
        self.inner = torch.nn.ModuleDict({"lstm": torch.nn.LSTM(8, 5, bias=False, proj_size=2)})
        self.alias = self.gru
        self.head = torch.nn.Linear(2, 1)

    def forward(self, x):
        return self.head(self.inner["lstm"](self.gru(x)[0])[0])


def test_swaps_in_place_and_keeps_the_parameters(device):
    model, x = Model().to(device, torch.float64), random(2, 4, 3, device=device)
    model.gru.dropout = 0.0
    parameters, want = dict(model.named_parameters()), with_gradients(model(x), model)
    assert torch_ext.convert(model) is model
    assert type(model.gru) is torch_ext.nn.GRU and type(model.inner["lstm"]) is torch_ext.nn.LSTM
    assert model.alias is model.gru
    assert [(k, id(p)) for k, p in model.named_parameters()] == [
        (k, id(p)) for k, p in parameters.items()
    ]
    assert_close(with_gradients(model(x), model), want)


def test_keeps_mode_dropout_and_frozen_weights_and_draws_no_random_numbers():
    model = Model().eval()
    model.gru.weight_hh_l0.requires_grad_(False)
    before = torch.get_rng_state()
    gru = torch_ext.convert(model).gru
    assert (gru.training, gru.dropout, gru.weight_hh_l0.requires_grad) == (False, 0.5, False)
    assert torch.equal(torch.get_rng_state(), before)


def test_an_existing_optimizer_keeps_working():
    model, x = Model().double().eval(), random(2, 4, 3)
    models = [model, copy.deepcopy(model)]
    optimizers = [torch.optim.Adam(each.parameters(), 0.1) for each in models]
    for swap in (torch_ext.convert, torch_ext.revert, torch_ext.convert):
        for each, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            loss_of(each(x)).backward()
            optimizer.step()
        swap(model)
    assert_close(*(each.state_dict() for each in models))


def test_a_bare_module_gets_a_replacement_and_still_works():
    theirs, x = torch.nn.LSTM(3, 4).double(), random(4, 2, 3)
    ours = torch_ext.convert(theirs)
    assert (type(ours), type(theirs)) == (torch_ext.nn.LSTM, torch.nn.LSTM)
    assert ours.weight_ih_l0 is theirs.weight_ih_l0
    assert_close(pickle.loads(pickle.dumps(ours))(x), theirs(x))


def test_hooks_keep_running_until_their_handles_remove_them():
    theirs, seen = torch.nn.GRU(3, 4).double(), []
    handle = theirs.register_forward_hook(lambda module, *_: seen.append(module))
    ours = torch_ext.convert(theirs)
    ours(random(4, 2, 3))
    handle.remove()
    ours(random(4, 2, 3))
    assert seen == [ours]


@pytest.mark.parametrize(
    "apply",
    [parametrizations.weight_norm, lambda module, name: prune.l1_unstructured(module, name, 0.5)],
    ids=["weight_norm", "prune"],
)
def test_computed_weights_stay_computed(apply):
    theirs, x = apply(torch.nn.GRU(3, 4).double(), "weight_hh_l0"), random(4, 2, 3)
    ours = torch_ext.convert(theirs)
    assert isinstance(ours, torch_ext.nn.GRU)
    for parameter in ours.parameters():
        parameter.data.mul_(2)
    assert_close(with_gradients(ours(x), ours), with_gradients(theirs(x), theirs))


def test_a_parametrized_replacement_can_be_copied_and_made_plain():
    theirs, x = parametrizations.weight_norm(torch.nn.GRU(3, 4), "weight_hh_l0"), torch.ones(2, 3)
    ours = copy.deepcopy(torch_ext.convert(theirs))
    parametrize.remove_parametrizations(ours, "weight_hh_l0")
    assert type(ours) is torch_ext.nn.GRU
    assert_close(ours(x), theirs(x))


def test_load_state_dict_hooks_are_given_the_replacement():
    model, seen = torch.nn.Sequential(torch.nn.GRU(3, 4)), []
    model[0].register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    torch_ext.convert(model).load_state_dict(model.state_dict())
    assert seen == [model[0]]


class Custom(torch.nn.GRU):
    pass


def with_wrapped_forward(layer):
    layer.forward = functools.partial(layer.forward)
    return layer


def with_attribute(layer, name, value):
    setattr(layer, name, value)
    return layer


def compiled_in_place(layer):
    layer.compile(backend="eager")
    return layer


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "make, reason",
    [
        (lambda: Custom(3, 4), "Custom as it is: a subclass"),
        (lambda: torch.nn.GRU(3, 4, dtype=torch.cfloat), "GRU as it is: .* no complex types"),
        (lambda: torch.nn.LSTMCell(3, 4, dtype=torch.cfloat), "LSTMCell .* no complex types"),
        (lambda: torch.jit.script(torch.nn.GRU(3, 4)), "GRU as it is: it is scripted"),
        (lambda: torch.nn.GRUCell(3, 4, bias="no"), "bias must be True or False"),
        (lambda: with_attribute(torch.nn.GRU(3, 4), "reverse", True), "attribute reverse"),
        (lambda: with_attribute(torch.nn.LSTMCell(3, 4), "zoneout", 0.1), "attribute zoneout"),
        (
            lambda: with_attribute(torch.nn.LSTM(3, 4), "layer_norm", torch.nn.LayerNorm(4)),
            "attribute layer_norm",
        ),
        (lambda: with_attribute(torch.nn.RNN(3, 4), "nonlinearity", "relu"), "mode='RNN_TANH'"),
    ],
)
def test_a_layer_that_cannot_be_replaced_is_left_with_a_warning(make, reason):
    model = torch.nn.ModuleDict({"odd": make(), "plain": torch.nn.GRU(3, 4)})
    before = type(model["odd"])
    with pytest.warns(UserWarning, match=f"{reason}.*at 'odd") as caught:
        torch_ext.convert(model)
    assert [warning.filename for warning in caught] == [__file__]
    assert type(model["odd"]) is before and type(model["plain"]) is torch_ext.nn.GRU


def closure(layer):
    forward = layer.forward
    return lambda x: forward(x)


HOLDERS = {
    "partial": lambda layer: functools.partial(layer, hx=None),
    "partial of a method": lambda layer: functools.partial(layer.forward, hx=None),
    "closure": lambda layer: lambda x: layer(x),
    "closure over a method": closure,
    "object": lambda layer: functools.partial(
        lambda held, x: held.run(x), SimpleNamespace(run=layer.forward)
    ),
    "proxy": weakref.proxy,
    "wrapped forward": with_wrapped_forward,
    "compiled": lambda layer: torch.compile(layer, backend="eager"),
    "compiled in place": compiled_in_place,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_whatever_holds_a_layer_follows_it(holder, fresh_compiler):
    model, x = Model().double(), random(2, 4, 3)
    want, layer = copy.deepcopy(model).eval().gru(x), model.gru
    model.held = [HOLDERS[holder](layer)]
    for swap, ours in [(torch_ext.convert, True), (torch_ext.revert, False)]:
        swap(model.train()).eval()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert_close(model.held[0](x), want)
        assert any(event.name.startswith("torch_ext::") for event in profile.events()) == ours
        assert model.gru is layer


def test_a_model_may_hold_anything():
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        model = Model()
        model.held = [
            loop.create_future(),
            functools.update_wrapper(functools.partial(Model), torch.nn.Module),
        ]
        assert type(torch_ext.convert(model).gru) is torch_ext.nn.GRU
    assert model.held[1].func is Model


def test_a_bare_layer_whose_forward_was_replaced_is_changed_in_place():
    layer = with_wrapped_forward(torch.nn.GRU(3, 4))
    assert torch_ext.convert(layer) is layer
    assert layer.forward.func.__func__ is torch_ext.nn.GRU.forward


def test_lists_and_bound_methods_follow_the_layer():
    model, untouched = Model(), (1, [2])
    model.stages, model.run = [("first", {"layer": model.gru}), untouched], model.gru.forward
    model.stages += [model.stages, weakref.proxy(model), weakref.proxy(Model())]
    for swap, kind in [(torch_ext.convert, torch_ext.nn.GRU), (torch_ext.revert, torch.nn.GRU)]:
        model.pair = (model.gru, model.head)
        swap(model)
        assert type(model.gru) is kind and model.pair == (model.gru, model.head)
        assert model.stages[0][1]["layer"] is model.run.__self__ is model.gru
        assert model.stages[1] is untouched


def test_revert_follows_a_nonlinearity_that_was_changed():
    ours, x = torch_ext.convert(torch.nn.RNN(3, 4).double()), random(4, 2, 3)
    ours.nonlinearity = "relu"
    assert_close(torch_ext.revert(ours)(x), ours(x))


def test_a_forward_that_was_put_back_is_no_obstacle():
    theirs, x = torch.nn.GRU(3, 4, 2, dropout=0.5).double(), random(2, 4, 3)
    theirs.forward = theirs.forward
    ours = torch_ext.convert(theirs).eval()
    assert ours.forward.__self__ is ours and torch.equal(ours(x)[0], ours(x)[0])


def test_converting_again_changes_nothing():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = torch_ext.convert(Model())
        assert torch_ext.convert(model) is model and type(model.gru) is torch_ext.nn.GRU


PLAIN = [
    ("LSTM", {"num_layers": 2, "proj_size": 2, "bidirectional": True, "dropout": 0.5}),
    ("GRU", {"bias": False, "batch_first": True}),
    ("RNN", {"nonlinearity": "relu"}),
    ("LSTMCell", {}),
    ("GRUCell", {"bias": False}),
    ("RNNCell", {"nonlinearity": "relu"}),
]


@pytest.mark.parametrize("name, options", PLAIN)
@pytest.mark.parametrize("start", ["converted", "ours"])
def test_revert_gives_torchs_module_with_the_same_parameters(name, options, start):
    theirs, x = getattr(torch.nn, name)(3, 4, **options).double().eval(), random(2, 3)
    if start == "converted":
        ours = torch_ext.convert(theirs)
    else:
        ours = getattr(torch_ext.nn, name)(3, 4, **options).double().eval()
        ours.load_state_dict(theirs.state_dict())
    back = torch_ext.revert(ours)
    assert type(back) is type(theirs) and repr(back) == repr(theirs)
    assert vars(back).keys() == vars(theirs).keys()
    assert list(map(id, back.parameters())) == list(map(id, ours.parameters()))
    assert b"torch_ext" not in pickle.dumps(back)
    assert_close(with_gradients(back(x), back), with_gradients(theirs(x), theirs), rtol=0, atol=0)


def test_revert_keeps_aliases_hooks_and_parametrizations():
    model, x, seen = torch_ext.convert(Model().double().eval()), random(2, 4, 3), []
    parametrizations.weight_norm(model.gru, "weight_hh_l0")
    want = with_gradients(model(x), model)
    model.gru.register_forward_hook(lambda module, *_: seen.append(module))
    assert torch_ext.revert(model) is model
    assert_close(with_gradients(model(x), model), want)
    assert isinstance(model.gru, torch.nn.GRU) and seen == [model.gru] == [model.alias]


# A value other than the default for each setting that torch.nn may lack, with any that it needs.
UNUSUAL = {
    "proj_size": {"proj_size": 4},
    "proj_bias": {"proj_bias": True, "proj_size": 2},
    "proj_clip": {"proj_clip": 0.5, "proj_size": 2},
    "layer_norm_eps": {"layer_norm_eps": 0.1, "layer_norm": "ba"},
    "layer_norm": {"layer_norm": "ba"},
}


@pytest.mark.parametrize("name", [name for name, _ in PLAIN])
def test_revert_refuses_every_option_that_torch_lacks(name):
    kind = getattr(torch_ext.nn, name)
    options = kind.__init__.__kwdefaults__ | ({"proj_size": 0} if name == "LSTM" else {})
    for option, default in options.items():
        other = not default if isinstance(default, bool) else 0.5
        other = ["elu"] * len(kind._cell.activations) if option == "activations" else other
        layer = kind(3, 4, **UNUSUAL.get(option, {option: other}))
        model = torch.nn.Sequential(torch_ext.nn.GRU(3, 3), layer)
        with pytest.raises(ValueError, match=f"cannot revert {name}: .*{option}=.*at '1'"):
            torch_ext.revert(model)
        assert type(model[0]) is torch_ext.nn.GRU


def test_revert_takes_defaults_that_are_spelled_out():
    usual = ["sigmoid", torch_ext.Activation("tanh"), "tanh"]
    ours = torch_ext.nn.LSTM(3, 4, activations=usual, cell_clip=0, zoneout=(0, 0))
    assert type(torch_ext.revert(ours)) is torch.nn.LSTM


@pytest.mark.parametrize("name", ["RNN", "RNNCell"])
@pytest.mark.parametrize("relu", ["relu", torch_ext.Activation("relu")])
def test_revert_knows_torchs_word_for_an_activation(name, relu):
    ours, x = getattr(torch_ext.nn, name)(3, 4, activations=[relu]).double(), random(2, 3)
    back = torch_ext.revert(ours)
    assert back.nonlinearity == "relu"
    assert_close(back(x), ours(x))


def test_revert_refuses_other_layers_of_ours():
    class Mine(torch_ext.nn.GRU):
        pass

    for layer, reason in [
        (torch_ext.nn.SVDF(3, 4, 2), "SVDF: torch.nn has no such layer"),
        (torch_ext.freeze(torch_ext.nn.GRU(3, 4)), "FrozenGRU: it is frozen"),
        (Mine(3, 4), "Mine: a subclass"),
    ]:
        with pytest.raises(ValueError, match=f"cannot revert {reason}"):
            torch_ext.revert(layer)


@pytest.mark.parametrize("swap", [torch_ext.convert, torch_ext.revert])
def test_needs_a_module(swap):
    with pytest.raises(TypeError, match="model must be a torch.nn.Module, got list"):
        swap([torch.nn.GRU(3, 4)])
