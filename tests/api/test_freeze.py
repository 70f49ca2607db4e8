"""torch_ext.freeze: the copy, its calls, and what is saved of it."""

import copy
import io
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from layers import FEATURES, every_layer, floats, jagged, make_layer, packed
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

import torch_ext
from torch_ext import freeze, nn
from torch_ext.frozen import FrozenLayer

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
LENGTHS = [5, 2, 4]


def assert_same(got, want, exactly=False):
    tolerance = 0 if exactly else 1e-5
    torch.testing.assert_close(floats(got), floats(want), rtol=0, atol=tolerance)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(FEATURES, 6)
        self.lstm = torch.nn.LSTM(6, 18, 2, dropout=0.5, bidirectional=True, proj_size=5)
        self.rest = torch.nn.ModuleList([torch.nn.GRU(10, 7), nn.SVDF(7, 4, 3, rank=2)])

    def forward(self, input):
        output = self.lstm(self.first(input))[0]
        for layer in self.rest:
            output = layer(output)[0]
        return output


class Scaled(nn.GRU):
    def __init__(self):
        super().__init__(FEATURES, 4)
        self.scale = torch.nn.Parameter(torch.tensor(3.0))

    def forward(self, input):
        return self.scale * super().forward(input)[0]


@every_layer
def test_every_batch_form(kind):
    layer, x = make_layer(kind, dtype=torch.float32), torch.randn(3, 5, FEATURES)
    frozen, state = freeze(layer), torch.no_grad()(layer)(x)[1]
    reset = torch.rand(3, 5) < 0.3
    for args, named in [
        ((x,), {}),
        ((x, None), {}),
        ((x, state), {}),
        ((x.transpose(0, 1).contiguous().transpose(0, 1), state), {}),
        ((x[:, :0], state), {}),
        ((x[:0],), {}),
        ((x[0],), {}),
        ((x, state), {"lengths": LENGTHS}),
        ((x,), {"reset": reset}),
        ((jagged(x, LENGTHS), state), {}),
        ((packed(x, LENGTHS), state), {}),
    ]:
        assert_same(frozen(*args, **named), layer(*args, **named))


@pytest.mark.parametrize("make", [nn.GRU, nn.LSTM])
def test_training_options_act_as_in_eval_mode(make):
    options = {"dropout": 0.5, "recurrent_dropout": 0.5, "zoneout": 0.3, "layer_norm": "ba"}
    layer, x = make(FEATURES, 20, 2, bidirectional=True, **options), torch.randn(5, 3, FEATURES)
    frozen = freeze(layer).train()
    state = torch.no_grad()(layer.eval())(x)[1]
    assert_same(frozen(x, state), layer(x, state))
    named = {"reset": torch.rand(5, 3) < 0.3, "reset_state": state}
    named |= {"return_cells": True} if make is nn.LSTM else {}
    assert_same(frozen(x, **named), layer(x, **named))


@every_layer
@every_dtype
def test_the_shortcut_equals_the_general_route(kind, dtype):
    frozen, x = freeze(make_layer(kind), dtype), torch.randn(3, 5, FEATURES)
    output, state = frozen(x)
    assert output.dtype == torch.float32
    assert_same(frozen(x, state), frozen(x, state, lengths=[5, 5, 5]), exactly=True)


def test_a_model_is_copied_and_left_as_it_was():
    model, x = Model(), torch.randn(5, 2, FEATURES)
    model.again = model.lstm
    before = copy.deepcopy(model.state_dict())
    frozen = freeze(model)
    assert frozen.again is frozen.lstm and isinstance(frozen.lstm, FrozenLayer)
    assert type(model.lstm) is torch.nn.LSTM and model.training and model.first.bias.requires_grad
    assert_same(model.state_dict(), before, exactly=True)
    want = model.eval()(x)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same(frozen.train()(x), want)
    assert "FrozenGRU(10, 7, dtype=torch.float32)" in repr(frozen)


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
@pytest.mark.parametrize(("features", "hidden"), [(40, 128), (200, 64)])
@pytest.mark.filterwarnings("ignore")
def test_int8_is_as_close_as_torchs(name, features, hidden):
    layer, x = getattr(torch.nn, name)(features, hidden), torch.randn(30, 4, features)
    theirs = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(layer), {type(layer)})
    want = layer(x)[0]
    assert (freeze(layer, torch.int8)(x)[0] - want).norm() <= (theirs(x)[0] - want).norm()


@every_dtype
def test_a_sequence_does_not_depend_on_its_batch(dtype):
    frozen, x = freeze(nn.LSTM(9, 20, 2), dtype), torch.randn(6, 9, 9)
    x[:, 1] *= 1e6
    x[2, 2, 0] = torch.nan
    assert torch.equal(frozen(x)[0][:, :1], frozen(x[:, :1])[0])


@every_dtype
def test_copies_and_saved_forms(dtype):
    frozen, x = freeze(Model(), dtype), torch.randn(5, 2, FEATURES)
    want, file = frozen(x), io.BytesIO()
    torch.save(frozen.state_dict(), file)
    loaded = freeze(Model(), dtype)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    copies = [loaded, copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))]
    frozen.load_state_dict(freeze(Model(), dtype).state_dict())
    assert not torch.equal(frozen(x), want)
    del frozen
    for each in copies:
        assert torch.equal(each(x), want)


def test_the_state_dict_holds_plain_matrices():
    layer = nn.SVDF(7, 9, 3, rank=2)
    assert_same(freeze(layer).state_dict(), layer.state_dict(), exactly=True)
    frozen = freeze(layer, torch.int8)
    state = frozen.state_dict()
    assert state["weights_feature"].dtype == torch.int8
    scales = state["weights_feature_scale"][:, None]
    assert (
        (state["weights_feature"] * scales - layer.weights_feature).abs() <= 0.501 * scales
    ).all()
    assert torch.equal(frozen.weights_feature, state["weights_feature"][0] * scales)


@every_dtype
def test_float_weights_load_as_they_freeze(dtype):
    model, frozen, x = Model(), freeze(Model(), dtype), torch.randn(5, 2, FEATURES)
    frozen.load_state_dict(model.state_dict())
    assert torch.equal(frozen(x), freeze(model, dtype)(x))


def test_a_state_dict_that_does_not_fit():
    state = freeze(nn.GRU(3, 4), torch.int8).state_dict()
    with pytest.raises(
        RuntimeError, match=r"weight_ih_l0 must have .* got \[1, 12, 3\] and torch.int8"
    ):
        freeze(nn.GRU(3, 4)).load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match=r"weight_ih_l0 must have shape \[1, 15, 3\]"):
        freeze(nn.GRU(3, 5), torch.int8).load_state_dict(state)
    widened = {key: value.float() for key, value in state.items()}
    with pytest.raises(RuntimeError, match="weight_ih_l0 must be int8, since it has scales"):
        freeze(nn.GRU(3, 4), torch.int8).load_state_dict(widened, strict=False)
    del state["weight_hh_l0_scale"], state["bias_ih_l0"]
    with pytest.raises(RuntimeError, match="(?s)Missing.*bias_ih_l0.*weight_hh_l0_scale must be"):
        freeze(nn.GRU(3, 4), torch.int8).load_state_dict(state)


def test_nothing_goes_stale():
    layer, x = nn.GRU(FEATURES, 4), torch.randn(5, 2, FEATURES)
    frozen = freeze(layer)
    frozen.half().to("meta")
    with pytest.raises(AttributeError, match="weight_hh_l0 is frozen"):
        frozen.weight_hh_l0 = torch.zeros(12, 4)
    assert_same(frozen(x), layer(x))


@pytest.mark.parametrize(
    ("layer", "name", "value"),
    [
        (nn.GRU(3, 4), "clip", 0.1),
        (nn.GRU(3, 4, 2), "num_layers", 1),
        (nn.GRU(3, 4), "frozen_dtype", torch.int8),
        (nn.SVDF(3, 4, 2, rank=2), "rank", 4),
        (nn.SVDF(3, 4, 2, bias=False), "bias", torch.nn.Parameter(torch.ones(4))),
    ],
)
def test_the_settings_are_frozen(layer, name, value):
    frozen = freeze(layer)
    before = getattr(frozen, name)
    with pytest.raises(AttributeError, match=f"{name} is frozen"):
        setattr(frozen, name, value)
    assert getattr(frozen, name) == before


def test_no_setting_changes_unseen():
    frozen = freeze(nn.GRU(3, 4, activations=["sigmoid", "relu"]))
    frozen.training = True
    assert not frozen.training and frozen.activations == ("sigmoid", "relu")


def test_a_hook_may_rename_what_is_loaded():
    def rename(module, state, *rest):
        state["weight_hh_l0"] = state.pop("recurrent")

    layer, other, x = nn.GRU(FEATURES, 4), nn.GRU(FEATURES, 4), torch.randn(5, 2, FEATURES)
    layer.register_load_state_dict_pre_hook(rename)
    frozen, state = freeze(layer), other.state_dict()
    state["recurrent"], state["spare"] = state.pop("weight_hh_l0"), x
    assert frozen.load_state_dict(state, strict=False) == ([], ["spare"])
    assert_same(frozen(x), other(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("norm", [parametrizations.weight_norm, torch.nn.utils.spectral_norm])
def test_a_normalised_layer_saves_and_loads(norm):
    layer, x = norm(torch.nn.GRU(FEATURES, 4), "weight_hh_l0").eval(), torch.randn(5, 2, FEATURES)
    frozen = pickle.loads(pickle.dumps(freeze(layer)))
    frozen.load_state_dict(dict(frozen.state_dict()))
    assert_same(frozen(x), layer(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: parametrizations.weight_norm(layer, "weight_hh_l0"),
        lambda layer: torch.nn.utils.weight_norm(layer, "weight_hh_l0"),
        lambda layer: prune.l1_unstructured(layer, "weight_hh_l0", 0.5),
        lambda layer: layer.register_forward_hook(lambda _, args, results: -results[0]),
    ],
)
@pytest.mark.parametrize("make", [torch.nn.GRU, nn.GRU])
def test_computed_weights_and_hooks(change, make):
    layer, x = make(FEATURES, 4), torch.randn(5, 2, FEATURES)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        change(layer)
    for parameter in layer.parameters():
        parameter.data.mul_(1.5)  # as a last optimizer step does
    assert_same(freeze(layer)(x), layer(x))


def test_a_subclass_keeps_its_forward():
    layer, x = Scaled(), torch.randn(5, 2, FEATURES)
    assert_same(pickle.loads(pickle.dumps(freeze(layer)))(x), layer(x))


def test_freezing_again_and_in_inference_mode():
    layer, x = nn.LSTM(FEATURES, 4, dtype=torch.bfloat16), torch.randn(5, 2, FEATURES)
    with torch.inference_mode():
        frozen = freeze(freeze(layer), torch.int8)
    frozen.load_state_dict(frozen.state_dict())
    assert_same(frozen(x), freeze(layer, torch.int8)(x), exactly=True)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_whole(backend, fresh_compiler):
    frozen = freeze(Model(), torch.int8)
    if backend == "inductor":
        frozen = frozen.rest[0]
    compiled = torch.compile(frozen, backend=backend, fullgraph=True, dynamic=True)
    for steps, batch in [(5, 2), (7, 4)]:
        x = torch.randn(steps, batch, 10 if backend == "inductor" else FEATURES)
        assert_same(compiled(x), frozen(x))


@pytest.mark.filterwarnings("ignore")
def test_exports():
    frozen, x, file = freeze(Model(), torch.int8), torch.randn(5, 2, FEATURES), io.BytesIO()
    want = frozen(x)
    torch.export.save(torch.export.export(frozen, (x,)), file)
    assert_same(frozen(x), want, exactly=True)
    del frozen
    assert_same(torch.export.load(io.BytesIO(file.getvalue())).module()(x), want)


def test_other_kinds_of_tensor_and_mode():
    frozen, x = freeze(nn.GRU(3, 4), torch.int8), torch.randn(5, 2, 3).bfloat16().float()
    want = frozen(x)
    assert_same(frozen(torch._neg_view(-x)), want, exactly=True)
    with torch.autocast("cpu"):
        assert_same(frozen(x.bfloat16()), want, exactly=True)
    with FlopCounterMode(display=False) as counter:
        frozen(x)
    assert counter.get_total_flops() == 1680


def test_serves_several_threads():
    frozen = freeze(nn.LSTM(30, 130, 2), torch.int8)
    inputs = [torch.randn(20, 1 + index, 30) for index in range(6)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(frozen, inputs * 4)), list(map(frozen, inputs)) * 4, exactly=True)


@every_layer
def test_a_gradient_is_refused(kind):
    frozen, x = freeze(make_layer(kind)), torch.randn(3, 5, FEATURES, requires_grad=True)
    with torch.no_grad():
        state = frozen(x)[1]
    floats(state)[-1].requires_grad_()
    for ask in [
        lambda: frozen(x),
        lambda: frozen(x, lengths=LENGTHS),
        lambda: frozen(x.detach(), state),
        lambda: torch.func.grad(lambda x: frozen(x)[0].sum())(x.detach()),
    ]:
        with pytest.raises(RuntimeError, match="a frozen layer has no gradient"):
            ask()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f(torch.ones(5, 2, 3).double()), "input must be float32 .* got torch.float64"),
        (lambda f: f(torch.ones(5, 2, 4)), "input must have 3 features"),
        (lambda f: f(torch.ones(5, 2, 3), torch.ones(1, 2, 4)), "hx must be a pair"),
        (lambda f: f(torch.ones(5, 2, 3), (torch.ones(1, 3, 4),) * 2), r"hx\[0\] must have shape"),
        (lambda f: f([1.0]), "input must be a tensor"),
        (lambda f: freeze(f, torch.float16), "dtype must be one of .* got torch.float16"),
        (lambda f: freeze(f.state_dict()), "model must be a torch.nn.Module"),
        (lambda f: freeze(nn.GRU(3, 4, device="meta")), "meta device"),
        (lambda f: freeze(nn.GRU(65537, 1), torch.int8), "weight_ih_l0 may have at most 65536"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        call(freeze(nn.LSTM(3, 4)))


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("wrap", [lambda model: model, torch.jit.script])
def test_a_model_with_nothing_to_freeze(wrap):
    model = wrap(torch.nn.Linear(2, 2))
    assert not torch_ext.freeze(model).weight.requires_grad
    with pytest.raises(ValueError, match="must have a GRU, .* to freeze in torch.int8"):
        freeze(model, torch.int8)
