"""torch_ext.convert."""

import copy
import pickle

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
    for _ in range(2):
        for each, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            loss_of(each(x)).backward()
            optimizer.step()
        torch_ext.convert(model)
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


def test_a_subclass_is_left_with_a_warning():
    class Custom(torch.nn.GRU):
        pass

    with pytest.warns(UserWarning, match="left Custom as it is") as caught:
        assert type(torch_ext.convert(torch.nn.Sequential(Custom(3, 4)))[0]) is Custom
    assert caught[0].filename == __file__


def test_needs_a_module():
    with pytest.raises(TypeError, match="model must be a torch.nn.Module, got list"):
        torch_ext.convert([torch.nn.GRU(3, 4)])
