"""freeze(model)(x) equals model.eval()(x), or raises, however the model holds its layers."""

import copy
import functools
import io
import pickle
import weakref
from collections import namedtuple
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch.nn.functional import dropout
from torch.testing import assert_close

from torch_ext import convert, freeze, nn
from torch_ext.frozen._layer import FROZEN

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
X = torch.linspace(-2, 2, 30).sin().view(5, 2, 3)
NAME = "weight_hh_l0"


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(3, 4, 2, dropout=0.5)
        self.gain = torch.nn.Parameter(torch.tensor(2.0))
        self.run = None

    def forward(self, x):
        return self.plain(x) if self.run is None else self.run(x)

    def plain(self, x):
        return dropout(self.gru(x)[0], 0.5, self.training) * self.gain


def train(model, steps=1):
    optimizer = torch.optim.Adam(model.train().parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(X)[0].square().sum().backward()
        optimizer.step()
    return optimizer


def assert_frozen_is(model):
    frozen = freeze(model.train())
    with torch.no_grad():
        want = model.eval()(X)
        for parameter in model.train().parameters():  # which must not reach the copy
            parameter.mul_(3)
    assert_close(frozen(X), want)
    return frozen


def through_a_global(model):
    return eval("lambda x: [model.plain(x) for _ in 'a'][0]", {"model": model})


def through_a_list(model):
    stages = [model.plain]
    return lambda x: stages[0](x)


HOLDERS = {
    "partial": lambda m: functools.partial(m.gru, hx=None),
    "partial of a method": lambda m: functools.partial(m.gru.forward, hx=None),
    "closure": lambda m: lambda x: m.plain(x),
    "closure in a partial": lambda m: functools.partial(lambda x: m.plain(x)),
    "closure as a method": lambda m: MethodType(lambda self, x: m.plain(x), m),
    "closure over a list": through_a_list,
    "default": lambda m: lambda x, gru=m.gru, *, gain=m.gain: gru(x)[0] * gain,
    "global": through_a_global,
    "method of a tensor": lambda m: m.gain.mul,
    "weak reference": lambda m: functools.partial(lambda m, x: m().plain(x), weakref.ref(m)),
    "proxy": lambda m: functools.partial(Model.plain, weakref.proxy(m)),
    "closure over a weak reference": lambda m: (lambda r: lambda x: r().plain(x))(weakref.ref(m)),
    "closure over a view": lambda m: (lambda w: lambda x: m.plain(x) * w)(m.gain.detach()),
    "compiled method": lambda m: torch.compile(m.plain, backend="eager"),
    "compiled layer": lambda m: torch.compile(m.gru, backend="eager"),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_copy_runs_its_own_layers(holder, fresh_compiler):
    model = Model()
    model.run = HOLDERS[holder](model)
    assert_frozen_is(model)


def test_a_forward_that_was_compiled_and_run(fresh_compiler):
    model = convert(Model())
    model.forward = torch.compile(model.forward, backend="eager")
    train(model)
    assert_frozen_is(model)


def test_a_hook_gets_the_copy_and_keeps_its_log():
    model, log = Model(), []
    model.register_forward_hook(lambda _, args, output: log.append(model.training))
    freeze(model)(X)
    assert log == [False]


def test_a_holder_that_cannot_be_copied_is_refused():
    model = Model()
    model.held = namedtuple("Held", "run")(lambda x: model.gru(x))
    with pytest.raises(ValueError, match="the copy still reaches the original's Model"):
        freeze(model)


@pytest.mark.parametrize(
    "source",
    [
        "def helper(x): return model.plain(x)\nmodel.run = lambda x: helper(x)",
        "layers = [model.gru]\nmodel.run = lambda x: layers[0](x)",
        "plain = model.plain\nmodel.run = lambda x: plain(x)",
        "model.__class__ = type('Sub', (Model,), {'plain': lambda self, x: model.gru(x)})",
        "model.run = lambda x, table=weakref.WeakValueDictionary(a=model.gru): table['a'](x)",
        "model.run = lambda x, method=weakref.WeakMethod(model.plain): method()(x)",
    ],
)
def test_code_that_would_go_on_running_the_original_is_refused(source):
    model = Model()
    exec(source, {"model": model, "Model": Model, "weakref": weakref})
    with pytest.raises(ValueError, match="the copy still reaches the original's"):
        freeze(model)


def test_a_method_that_no_call_runs_may_read_the_original():
    model = Model()
    model.__class__ = type("Sub", (Model,), {"report": through_a_global(model)})
    assert_frozen_is(model)


def test_a_view_stays_a_view_of_its_parameter():
    model = Model().double()
    model.view = model.gain.detach()
    frozen = freeze(model)
    frozen.view.fill_(5)
    assert frozen.gain == 5 and model.gain == 2


def test_what_training_left_behind():
    model = Model()
    model.optimizer = train(model)
    output = model(X)
    model.last = {"steps": [SimpleNamespace(policy=torch.distributions.Normal(output, 1))]}
    frozen = assert_frozen_is(model)
    assert torch.equal(frozen.last["steps"][0].policy.loc, output)
    assert frozen.optimizer is None and model.optimizer.state
    assert b"exp_avg" not in pickle.dumps(frozen)


class FirstState(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(3, 4, bias=False)

    def forward(self, x):
        state = next(self.parameters()).new_zeros(1, x.shape[1], 4)
        return self.gru(x, state)[0] @ self.gru.weight_hh_l0.T


def test_a_first_state_from_the_parameters_and_a_weight_that_is_read(fresh_compiler):
    frozen = assert_frozen_is(FirstState()).half()
    assert_close(torch.compile(frozen, fullgraph=True, backend="eager")(X), frozen(X))
    assert_close(torch.export.export(frozen, (X,)).module()(X), frozen(X))


def assign(wrapper, weight):
    wrapper.lstm._parameters.pop(NAME, None)
    setattr(wrapper.lstm, NAME, weight)


def assign_item(wrapper, weight):
    wrapper.lstm._flat_weights[1] = weight


WRITES = {
    "attribute": assign,
    "parameter": lambda m, w: setattr(m.lstm, NAME, torch.nn.Parameter(w)),
    "table": lambda m, w: m.lstm._parameters.update({NAME: w}),
    "vars": lambda m, w: vars(m.lstm).update({NAME: w}),
    "data": lambda m, w: setattr(getattr(m.lstm, NAME), "data", w),
    "copy": lambda m, w: getattr(m.lstm, NAME).data.copy_(w),
    "index": lambda m, w: getattr(m.lstm, NAME).detach().__setitem__(..., w.detach()),
    "listed": lambda m, w: setattr(dict(m.named_parameters())[f"lstm.{NAME}"], "data", w),
    "listed copy": lambda m, w: dict(m.lstm.named_parameters())[NAME].data.copy_(w),
    "kept": lambda m, w: m.kept[0].data.copy_(w),
    "kept view": lambda m, w: m.kept[0].copy_(w.detach().T),
    "flat": lambda m, w: m.lstm._flat_weights[1].data.copy_(w),
    "flat item": assign_item,
}


class WeightDrop(torch.nn.Module):
    def __init__(self, write):
        super().__init__()
        self.lstm, self.write = torch.nn.LSTM(3, 4), write
        self.raw = torch.nn.Parameter(self.lstm.weight_hh_l0.detach().clone())
        weight = self.lstm.weight_hh_l0
        self.kept = [{"kept": weight, "kept view": weight.data.T}.get(write)]

    def forward(self, x):
        WRITES[self.write](self, dropout(self.raw, 0.5, self.training))
        return self.lstm(x)


@pytest.mark.parametrize("write", WRITES)
def test_weight_drop_never_keeps_its_last_mask(write):
    model = WeightDrop(write)
    train(model, 3)
    frozen = freeze(model)
    for _ in range(2):
        with pytest.raises(
            (AttributeError, RuntimeError), match="frozen layer|must match the size"
        ):
            frozen(X)


@pytest.mark.parametrize("write", WRITES)
def test_weight_drop_survives_convert(write):
    model = WeightDrop(write)
    train(model)
    want = torch.nn.LSTM(3, 4)
    want.load_state_dict(model.lstm.state_dict() | {NAME: model.raw})
    assert_close(convert(model).eval()(X), want(X))


def test_a_tied_weight_loads():
    def make():
        model = Model()
        model.table = torch.nn.Embedding(12, 4)
        model.table.weight = model.gru.weight_hh_l0
        return model.eval()

    frozen, other = freeze(make()), make()
    frozen.load_state_dict(other.state_dict())
    assert_close(frozen(X), other(X))
    frozen.table.weight.zero_()
    with pytest.raises(RuntimeError, match=f"a tensor that is tied to {NAME} changed"):
        frozen(X)


EDITS = [
    lambda w: w.zero_(),
    lambda w: w.data.mul_(2),
    lambda w: w[0].fill_(1),
    lambda w: w.chunk(3, -1)[1].detach().zero_(),
    lambda w: w.__setitem__(0, 1),
    lambda w: w.__imul__(2),
    lambda w: setattr(w, "data", torch.zeros_like(w)),
    lambda w: torch.neg(w, out=w),
    lambda w: torch.nn.init.zeros_(w),
    lambda w: w.view(torch.uint8).numpy().fill(0),
]


@every_dtype
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_no_edit_is_lost(dtype, mode):
    frozen = freeze(nn.GRU(3, 4), dtype)
    want = frozen(X)
    with mode():
        for edit in EDITS:
            for weight in (frozen.weight_hh_l0, frozen.bias_ih_l0, frozen.state_dict()[NAME]):
                with pytest.raises((RuntimeError, ValueError), match="be written|read-only"):
                    edit(weight)
        with pytest.raises(RuntimeError, match="cannot be written"):
            frozen.reset_parameters()
    assert_close(frozen(X), want, rtol=0, atol=0)


def test_what_is_made_of_a_weight_is_a_plain_tensor():
    layer, file = nn.GRU(3, 4), io.BytesIO()
    frozen = freeze(layer)
    weight = frozen.weight_hh_l0
    torch.save(frozen.state_dict(), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)[NAME]
    for each in (weight.clone(), weight * 1, copy.deepcopy(weight), loaded):
        assert type(each) is torch.Tensor and torch.equal(each, layer.weight_hh_l0)
    assert f"{weight[0, 0]:.3f}" == f"{layer.weight_hh_l0[0, 0].item():.3f}"
    other = nn.GRU(3, 4)
    other.load_state_dict(frozen.state_dict())
    assert torch.equal(other.weight_hh_l0, layer.weight_hh_l0)


def test_share_memory_reaches_the_weights():
    frozen = freeze(Model(), torch.int8)
    want, stream = frozen(X), frozen.gru.stream(2)
    frozen.share_memory()
    assert [buffer.is_shared() for buffer in frozen.buffers()] == [True] * 8
    assert torch.equal(frozen(X), want) and torch.equal(2 * stream(X[0]), want[0])


def test_functional_call_uses_the_tensors_that_it_is_given():
    frozen, other = (freeze(nn.GRU(3, 4), torch.int8) for _ in range(2))
    assert_close(torch.func.functional_call(frozen, dict(other.named_buffers()), X), other(X))
    with pytest.raises(RuntimeError, match=f"{NAME} was replaced"):
        torch.func.functional_call(frozen, {NAME: torch.ones(12, 4)}, X)


def test_an_exported_program_refuses_a_gradient_and_loads_its_weights():
    frozen, other = (freeze(Model(), torch.int8) for _ in range(2))
    module, theirs = (torch.export.export(each, (X,)).module() for each in (frozen, other))
    with pytest.raises(RuntimeError, match="a frozen layer has no gradient"):
        module(X.clone().requires_grad_()).sum().backward()
    module.load_state_dict(theirs.state_dict())
    assert torch.equal(module(X), other(X))
    for strict in (True, False):
        with pytest.raises(RuntimeError, match=f"size mismatch for gru.{NAME}"):
            module.load_state_dict(frozen.state_dict(), strict=strict)


@pytest.mark.parametrize("make", [torch.nn.GRU, nn.GRU])
def test_a_float_layer_refuses_int8_weights(make):
    state = pickle.loads(pickle.dumps(freeze(make(3, 4), torch.int8).state_dict()))
    with pytest.raises(RuntimeError, match=f"size mismatch for {NAME}|a float dtype, got int8"):
        make(3, 4).load_state_dict(state, strict=False)


@pytest.mark.parametrize("make", [nn.GRU, nn.LSTMCell, lambda *sizes: nn.SVDF(*sizes, 2)])
def test_our_float_layers_refuse_int8_weights_in_their_own_shape(make):
    layer = make(3, 4)
    name, weight = next(layer.named_parameters())
    state = {name: torch.full_like(weight, 127, dtype=torch.int8)}  # as 0.2.0 saved them
    with pytest.raises(RuntimeError, match=f"{name} must have a float dtype, got int8"):
        layer.load_state_dict(state, strict=False)
    assert weight.abs().max() < 127


@pytest.mark.parametrize("make", [nn.GRU, nn.LSTM, nn.RNN, lambda *sizes: nn.SVDF(*sizes, 4)])
@pytest.mark.parametrize("gains", [[100], [3], [1e4, 30, 0.01], [100] * 25], ids=len)
@torch.no_grad()
def test_int8_with_loud_features(make, gains):
    layer, x = make(40, 64), torch.randn(30, 4, 40)
    gains = torch.tensor(gains)
    x[..., : len(gains)] *= gains
    next(layer.parameters())[:, : len(gains)] /= gains
    frozen, loaded, want = freeze(layer, torch.int8), freeze(make(40, 64), torch.int8), layer(x)[0]
    got, stream = frozen(x)[0], loaded.stream(4)
    assert (got - want).norm() < 0.03 * want.norm()
    loaded.load_state_dict(frozen.state_dict())
    assert torch.equal(torch.stack([stream(frame) for frame in x]), got)


@torch.no_grad()
def test_int8_ignores_a_loud_feature_that_has_no_weights():
    layer, x = nn.GRU(40, 64), torch.randn(30, 4, 40)
    x[..., 0] *= 1e4
    layer.weight_ih_l0[:, 0] = 0
    assert (freeze(layer, torch.int8)(x)[0] - layer(x)[0]).norm() < 0.03 * layer(x)[0].norm()


def test_a_layer_that_is_left_is_right_in_float32_and_refused_in_a_narrow_dtype():
    model = Model()
    model.gru = type("Custom", (torch.nn.GRU,), {})(3, 4, 2, dropout=0.5)
    with pytest.raises(ValueError, match="cannot freeze Custom in torch.int8: a subclass"):
        freeze(model, torch.int8)
    with pytest.warns(UserWarning, match="freeze left Custom as it is"):
        assert_frozen_is(model)


def test_every_layer_has_a_frozen_class():
    assert {getattr(nn, name) for name in nn.__all__} - {nn.StepError} <= FROZEN.keys()
