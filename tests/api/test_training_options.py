"""Recurrent dropout, zoneout, Ba's layer norm, reset states, cell states and the SVDF's resets."""

import pytest
import torch
from layers import floats, jagged, loss_of, packed, random, to_padded, with_gradients
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import torch_ext
from torch_ext import nn
from torch_ext._ops.prepared import PreparedCall
from torch_ext.cells import CELLS

B, T, H = 3, 5, 6
LENGTHS = [4, 5, 2]
RANDOM = {"recurrent_dropout": 0.3, "zoneout": 0.25}
EVERYTHING = {
    "RNN": RANDOM,
    "GRU": RANDOM | {"layer_norm": "ba", "layer_norm_eps": 0.01},
    "LSTM": RANDOM | {"layer_norm": "ba", "layer_norm_eps": 0.01, "zoneout": (0.2, 0.5)},
}
every_cell = pytest.mark.parametrize("name", EVERYTHING)


def make(name, device="cpu", **options):
    layer = getattr(nn, name)(3, H, batch_first=True, **options).to(device, torch.float64)
    with torch.no_grad():
        for parameter in layer.parameters():  # so that gains differ from 1, and from each other
            parameter.add_(torch.randn_like(parameter) / 8)
    return layer


def random_state(layer):
    shape = (layer.num_layers * (1 + layer.bidirectional), B, H)
    h, c = (random(*shape, device=layer.weight_ih_l0.device) for _ in range(2))
    return (h, c) if layer.mode == "LSTM" else h


def random_reset(device):
    return torch.rand(B, T, device=device) < 0.3


def run(layer, x, hx=None, **named):
    """With the same masks each time, and the cell states where there are any."""
    torch.manual_seed(3)
    return layer(x, hx, **named, **({"return_cells": True} if layer.mode == "LSTM" else {}))


@pytest.fixture
def calls(monkeypatch):
    """The named arguments of each call of an op."""
    seen, run = [], PreparedCall.run

    def record(call, input, layers, states, varying=None, *rest):
        if len(layers) == 1 and not varying:
            seen.append(call.options)
        return run(call, input, layers, states, varying, *rest)

    monkeypatch.setattr(PreparedCall, "run", record)
    return seen


def from_the_papers(layer, x, hx, reset, reset_state, masks):
    """One forward layer, after Gal and Ghahramani, Krueger et al. and Ba et al."""
    p = {name.removesuffix("_l0"): value for name, value in layer.named_parameters()}
    state, restart = ([part[0] for part in floats(each)] for each in (hx, reset_state))
    rates = layer.zoneout if isinstance(layer.zoneout, tuple) else [layer.zoneout] * len(state)

    def norm(v, gain, bias):
        if gain not in p:
            return v + p.get(bias, 0)
        return F.layer_norm(v, v.shape[-1:], p[gain], p[bias], layer.layer_norm_eps or 1e-5)

    history = []
    for t in range(T):
        old = [torch.where(reset[:, t, None], *pair) for pair in zip(restart, state, strict=True)]
        h = old[0]
        if layer.training and layer.recurrent_dropout:
            h = h * masks["dropout_mask"][0] / (1 - layer.recurrent_dropout)
        a = norm(x[:, t] @ p["weight_ih"].T, "weight_ln_ih", "bias_ih")
        b = norm(h @ p["weight_hh"].T, "weight_ln_hh", "bias_hh")
        if layer.mode == "LSTM":
            i, f, g, o = (a + b).chunk(4, 1)
            c = f.sigmoid() * old[1] + i.sigmoid() * g.tanh()
            new = [o.sigmoid() * norm(c, "weight_ln_c", "bias_ln_c").tanh(), c]
        elif layer.mode == "GRU":
            r, z = (a + b)[:, : 2 * H].sigmoid().chunk(2, 1)
            new = [z * old[0] + (1 - z) * (a[:, 2 * H :] + r * b[:, 2 * H :]).tanh()]
        else:
            new = [(a + b).tanh()]
        if layer.training and layer.zoneout:
            shares = [(masks["zoneout_mask"][:, t] >> bit & 1).to(x) for bit in range(len(new))]
        else:
            shares = rates
        state = [d * was + (1 - d) * now for d, was, now in zip(shares, old, new, strict=True)]
        history.append(state)
    output, *cells = (torch.stack(parts, 1) for parts in zip(*history, strict=True))
    return output, [part[None] for part in state], *cells


ALONE = [{}, {"recurrent_dropout": 0.4}, {"zoneout": 0.3}, {"layer_norm": "ba"}]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (n, o)
        for n, every in EVERYTHING.items()
        for o in (*ALONE, every)
        if o.keys() <= every.keys()
    ],
    ids=str,
)
@pytest.mark.parametrize("training", [True, False])
def test_against_the_papers(name, options, training, device, calls):
    layer, x = make(name, device, **options).train(training), random(B, T, 3, device=device)
    hx, restart, reset = random_state(layer), random_state(layer), random_reset(device)
    got = run(layer, x, hx, reset=reset, reset_state=restart)
    want = from_the_papers(layer, x, hx, reset, restart, *calls)
    assert_close(*(with_gradients(results, x, hx, restart, layer) for results in (got, want)))


def test_the_masks_have_their_probabilities(calls):
    layer = nn.LSTM(1, 50, 2, bidirectional=True, recurrent_dropout=0.25, zoneout=(0.1, 0.6))
    layer(torch.zeros(20, 50, 1))
    first, second = calls
    assert first["dropout_mask"].shape == (2, 50, 50)
    assert first["dropout_mask"].float().mean() == pytest.approx(0.75, abs=0.02)
    joint = first["zoneout_mask"].flatten().bincount() / 100_000
    assert joint.tolist() == pytest.approx([0.36, 0.04, 0.54, 0.06], abs=0.006)
    by_lane = (first["zoneout_mask"] >> 1).view(-1, 4).float().mean(0)
    assert by_lane.tolist() == pytest.approx([0.6] * 4, abs=0.012)
    assert not any(first[key].equal(second[key]) for key in ("dropout_mask", "zoneout_mask"))


def test_a_probability_near_one_or_of_zero(calls):
    nn.LSTM(1, 9, zoneout=(1 - 1e-9, 0))(torch.zeros(20, 50, 1))
    assert calls[0]["zoneout_mask"].eq(1).all()


def test_zoneout_of_zero_draws_no_mask(calls):
    nn.LSTM(1, 9, zoneout=(0, 0.0))(torch.zeros(2, 5, 1))
    assert calls == [{}]


@every_cell
@pytest.mark.parametrize("form", ["jagged", "packed", "unbatched"])
def test_every_form_of_a_stack(name, form, device):
    layer = make(name, device, num_layers=2, bidirectional=True, **EVERYTHING[name]).eval()
    x, reset = random(B, T, 3, device=device), random_reset(device)
    hx, restart = random_state(layer), random_state(layer)
    want = run(layer, x, hx, lengths=LENGTHS, reset=reset, reset_state=restart)
    if form == "unbatched":
        own, start = tree_map(lambda state: state[:, 1], (hx, restart))
        args, named = (x[1], own), {"reset": reset[1], "reset_state": start}
        want = want[0][1], tree_map(lambda state: state[:, 1], want[1]), *(c[1] for c in want[2:])
    else:
        pack = jagged if form == "jagged" else packed
        args, named = (
            (pack(x, LENGTHS), hx),
            {"reset": pack(reset, LENGTHS), "reset_state": restart},
        )
    output, state, *cells = run(layer, *args, **named)
    assert all(type(each) is type(output) for each in cells)
    got = to_padded(output, T), state, *(to_padded(each, T) for each in cells)
    assert_close(*(with_gradients(results, x, hx, restart, layer) for results in (got, want)))
    trained = [floats(run(layer.train(), *args, **named)) for _ in range(2)]
    assert_close(*trained, rtol=0, atol=0)
    assert not torch.allclose(trained[0][0], floats(output)[0])


def test_stored_cell_states_restart_a_sequence(device):
    layer, x = make("LSTM", device, proj_size=2), random(B, T, 3, device=device)
    output, _, cells = layer(x, return_cells=True)
    assert_close(layer(x[:, 3:], (output[None, :, 2], cells[None, :, 2]))[0], output[:, 3:])


@every_cell
def test_first_and_second_derivatives(name, device):
    layer = make(name, device, bidirectional=True, **EVERYTHING[name])
    names, reset = [name for name, _ in layer.named_parameters()], random_reset(device)[:, :3]

    def function(x, start, *weights):
        torch.manual_seed(3)
        named = {"reset": reset, "reset_state": (start, -start) if name == "LSTM" else start}
        named |= {"return_cells": True} if name == "LSTM" else {}
        parameters = dict(zip(names, weights, strict=True))
        return tuple(floats(torch.func.functional_call(layer, parameters, x, named)))

    variables = [
        random(B, 3, 3, device=device),
        random(2, B, H, device=device),
        *layer.parameters(),
    ]
    assert torch.autograd.gradcheck(function, variables, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, variables, fast_mode=True)


@every_cell
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks(name, reentrant, device):
    layer, x = make(name, device, **EVERYTHING[name]), random(B, T, 3, device=device)
    torch.manual_seed(3)
    loss_of(checkpoint(lambda x: layer(x)[0], x, use_reentrant=reentrant)).backward()
    assert_close(x.grad, with_gradients(run(layer, x)[0], x)[-1])


@pytest.mark.parametrize(
    ("name", "form"),
    [("RNN", "sorted"), ("GRU", "jagged"), ("LSTM", "lengths"), ("LSTM", "jagged")],
)
def test_compiled(name, form, device, fresh_compiler):
    layer = make(name, device, bidirectional=True, **EVERYTHING[name])
    x, reset, restart = random(B, T, 3, device=device), random_reset(device), random_state(layer)

    def results(module):
        named = {"reset": reset, "lengths": torch.tensor(LENGTHS)}
        input = x
        if form == "jagged":
            input, named = jagged(x, LENGTHS), {"reset": jagged(reset, LENGTHS)}
        elif form == "sorted":
            input, named = torch.nn.utils.rnn.pack_padded_sequence(x, [5, 4, 2], True), {}
        outputs = run(module, input, reset_state=restart, **named)
        return with_gradients(outputs, x, restart, layer, retain_graph=False)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(results(compiled), results(layer))


def test_inductor_draws_masks_of_its_own(device, fresh_compiler):
    layer = nn.RNN(1, 50, zoneout=0.3, recurrent_dropout=0.2).to(device)
    compiled, x = torch.compile(layer, fullgraph=True), torch.randn(20, 40, 1, device=device)
    with torch.no_grad():
        first, second, again = run(compiled, x)[0], compiled(x)[0], run(compiled, x)[0]
    assert first.equal(again) and not first.equal(second)
    assert first[1:].eq(first[:-1]).float().mean().item() == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("grad_mode", [False, True])
def test_vmap_follows_its_randomness_argument(grad_mode, device):
    layer = make("LSTM", device, **EVERYTHING["LSTM"])
    xs = random(B, T, 3, device=device).expand(2, B, T, 3)
    with torch.set_grad_enabled(grad_mode):
        same, different = (
            torch.func.vmap(lambda x: run(layer, x), randomness=kind)(xs)[2]
            for kind in ("same", "different")
        )
    assert_close(same, run(layer, xs[0])[2].expand_as(same))
    assert not torch.allclose(*different)


@every_cell
def test_masks_add_a_byte_per_unit_and_step(name):
    def saved_bytes(**options):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            make(name, **options)(random(B, T, 3))
        return sum(sizes)

    plain = saved_bytes()
    assert saved_bytes(zoneout=0.1) - plain == B * T * H
    assert saved_bytes(recurrent_dropout=0.1) - plain == B * H


@every_cell
@pytest.mark.parametrize("training", [True, False])
def test_the_one_step_modules(name, training, device):
    options = {key: value for key, value in EVERYTHING[name].items() if key != "recurrent_dropout"}
    layer, x = make(name, device, **options).train(training), random(B, 1, 3, device=device)
    cell = getattr(nn, f"{name}Cell")(3, H, **options).to(device, torch.float64).train(training)
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in layer.state_dict().items()})
    hx = random_state(layer)
    want = tree_map(lambda state: state[0], run(layer, x, hx)[1])
    torch.manual_seed(3)
    got = cell(x[:, 0], tree_map(lambda state: state[0], hx))
    assert_close(with_gradients(got, x, hx, cell), with_gradients(want, x, hx, layer))


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (2, 0)])
def test_an_empty_batch(steps, batch, device):
    layer = make("LSTM", device, **EVERYTHING["LSTM"])
    assert run(layer, random(batch, steps, 3, device=device))[2].shape == (batch, steps, H)


def test_the_parameters_of_ba_s_form():
    parameters = dict(nn.LSTM(3, 4, layer_norm="ba").named_parameters())
    assert {
        name: (p.shape[0], *p.unique().tolist()) for name, p in parameters.items() if "_ln" in name
    } == {
        "weight_ln_ih_l0": (16, 1),
        "weight_ln_hh_l0": (16, 1),
        "weight_ln_c_l0": (4, 1),
        "bias_ln_c_l0": (4, 0),
    }


def test_the_epsilon_of_nnapi_s_form(device):
    """Scaling the sums by k is scaling epsilon by 1 / k**2."""
    usual, other = (make("LSTM", device, layer_norm=True, layer_norm_eps=e) for e in (None, 1.0))
    other.load_state_dict(usual.state_dict())
    with torch.no_grad():
        usual.weight_ih_l0.mul_(1e-4)
        usual.weight_hh_l0.mul_(1e-4)
    x = random(B, T, 3, device=device)
    assert_close(usual(x), other(x))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        *(
            (c.module, {"zoneout": p}, r"zoneout must be .* \[0, 1\)")
            for c in CELLS.values()
            for p in (1, -0.1)
        ),
        ("GRU", {"recurrent_dropout": 1.0}, r"recurrent_dropout must be .* \[0, 1\), got 1.0"),
        ("RNN", {"recurrent_dropout": None}, "recurrent_dropout must be"),
        ("LSTMCell", {"zoneout": (0.1, torch.nan)}, "zoneout must be .* got nan"),
        ("LSTM", {"zoneout": torch.zeros(2)}, "zoneout must be .* got tensor"),
        ("GRU", {"zoneout": (0.1, 0.2)}, r"one for each state \(h\)"),
        ("GRU", {"layer_norm": True}, r"one of \[False, 'ba'\], got True"),
        ("LSTM", {"layer_norm": "Ba"}, r"one of \[False, True, 'ba'\], got 'Ba'"),
        ("GRU", {"layer_norm": "ba", "linear_before_reset": False}, "needs linear_before_reset"),
        ("LSTM", {"layer_norm_eps": 1e-3}, "layer_norm_eps needs a layer_norm"),
        ("LSTM", {"layer_norm": True, "layer_norm_eps": 0}, "layer_norm_eps must be a positive"),
    ],
    ids=str,
)
def test_wrong_settings(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(nn, name)(3, 4, **options)


def test_wrong_calls():
    layer, x = make("LSTM"), random(B, T, 3)
    with pytest.raises(TypeError, match="reset_state must be a pair of tensors"):
        layer(x, reset_state=random(1, B, H))
    with pytest.raises(RuntimeError, match=r"reset_state\[1\] must have shape \[1, 3, 6\]"):
        layer(x, reset_state=(random(1, B, H), random(1, 1, H)))
    with pytest.raises(TypeError, match="return_cells must be True or False"):
        layer(x, return_cells="no")


def test_the_svdf_s_resets(device, fresh_compiler):
    layer = nn.SVDF(3, 4, 3, rank=2, activation="tanh", batch_first=True).to(device, torch.float64)
    x, start = random(B, T, 3, device=device), random(B, 24, device=device)
    reset, state, outputs = random_reset(device), start, []
    weights, options = list(layer.parameters()), {"rank": 2, "activation": "tanh"}
    for frame, cut in zip(x.unbind(1), reset.unbind(1), strict=True):
        given = layer.step(frame, state, reset=cut)
        assert_close(tuple(torch_ext.svdf(frame, *weights, state, reset=cut, **options)), given)
        output, state = layer.step(frame, state * ~cut[:, None])
        assert_close(given, (output, state))
        outputs.append(output)
    want = with_gradients((torch.stack(outputs, 1), state), x, start, layer)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for results in (
        layer(x, start, reset=reset),
        compiled(x, start, reset=reset),
        torch_ext.svdf(x, *weights, start, reset=reset, batch_first=True, **options),
    ):
        assert_close(with_gradients(results, x, start, layer, retain_graph=False), want)
    assert_close(layer(x[0], start[0], reset=reset[0])[0], want[0][0])
    ragged = layer(x, lengths=LENGTHS, reset=reset)
    for pack in (jagged, packed):
        output, state = layer(pack(x, LENGTHS), reset=pack(reset, LENGTHS))
        assert_close((to_padded(output, T), state), ragged)


@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")
def test_zoneout_stays_random_in_onnx_when_exported_in_training_mode():
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    cell, x, state = nn.LSTMCell(3, 50, zoneout=(0.2, 0.6)), torch.ones(100, 3), torch.ones(100, 50)
    model = torch.onnx.export(cell, (x, (7 * state, 9 * state)), verbose=False).model_proto
    session = runtime.InferenceSession(model.SerializeToString())
    values = zip(session.get_inputs(), (x, 7 * state, 9 * state), strict=True)
    h, c = session.run(None, {each.name: value.numpy() for each, value in values})
    assert [(h == 7).mean(), (c == 9).mean()] == pytest.approx([0.2, 0.6], abs=0.05)
