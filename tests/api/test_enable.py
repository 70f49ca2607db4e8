"""torch.nn's own layers under torch_ext.enable(), against the same layers without it."""

import contextlib
import copy
import io
import itertools
import os
import random as python_random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from layers import floats, loss_of, random, with_gradients
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune
from torch.nn.utils.parametrize import register_parametrization
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointError, checkpoint

import torch_ext
from torch_ext import _ops, disable, enable

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(oneDNN|torch.jit|Converting a tensor)", "ignore::DeprecationWarning"
)

KINDS = {
    "LSTM": {},
    "GRU": {},
    "RNN": {},
    "RNN-relu": {"nonlinearity": "relu"},
    "LSTM-projected": {"proj_size": 2},
}
CELLS = {"LSTMCell": {}, "GRUCell": {}}
every_kind = pytest.mark.parametrize("kind", [*KINDS, *CELLS])
each_op_form = pytest.mark.parametrize("kind", ["LSTM", "GRU", "LSTMCell"])


def make(kind, dtype=torch.float64, device="cpu", **options):
    """A layer of torch.nn and an input for it."""
    where = {"dtype": dtype, "device": device}
    layer = getattr(torch.nn, kind.split("-")[0])(3, 4, **(KINDS | CELLS)[kind], **options, **where)
    return layer, random(*[5] * (kind in KINDS), 2, 3, **where)


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Gains an entry whenever one of our kernels has run."""
    monkeypatch.setattr(torch_ext._switch.speed, "_HAS_AMX", False)
    seen = []

    def spy(run):
        @torch_ext._compat.never_compiled
        def counted(*args):
            results = run(*args)
            seen.append(run)
            return results

        return counted

    for op, name in itertools.product(_ops.BY_NAME.values(), ("infer", "run_forward")):
        monkeypatch.setattr(op, name, spy(getattr(op, name)))
    yield seen
    disable()


def agrees(run, calls, ours=True, devices=None, **tolerances):
    """Runs it without and with enable(), from the same seed. Strides must agree too."""
    torch.manual_seed(1)
    want = run()
    assert not calls
    torch.manual_seed(1)
    with enable(devices):
        got = run()
    assert bool(calls) == ours
    calls.clear()
    assert_close(got, want, **tolerances)
    return got, want


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(8))
def test_layers_agree(kind, seed, calls, device):
    draw = python_random.Random(f"{kind}{seed}")
    options = {name: draw.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    layers = draw.randint(1, 3)
    dropout = 0.4 * (layers > 1 and device.type == "cpu")  # cuDNN has its own random numbers
    layer, x = make(kind, device=device, num_layers=layers, dropout=dropout, **options)
    layer.train(draw.random() < 0.7 or device.type == "cuda")  # cuDNN has no backward in eval mode
    lengths = [2, 1, 2, 1, 1] if layer.batch_first else [3, 5]
    with torch.no_grad():
        states = [state.requires_grad_() for state in floats(layer(x)[1])]

    def run():
        given = pack_padded_sequence(x, lengths, layer.batch_first, False) if seed % 2 else x
        results = layer(given, tuple(states) if len(states) == 2 else states[0])
        return with_gradients(results, x, states, layer)

    got, want = agrees(run, calls, devices=device.type)
    assert got[0].stride() == want[0].stride()


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("bias", [True, False])
def test_cells_agree(kind, bias, calls, device):
    cell, x = make(kind, device=device, bias=bias)
    agrees(lambda: with_gradients(cell(x, cell(x)), x, cell), calls, devices=[device.type])


@every_kind
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(kind, mode, calls):
    layer, x = make(kind, torch.float32)
    with mode():
        agrees(lambda: [layer(x.clone()), layer(x[..., 0, :])], calls)


def behind_a_property(layer, name):
    """As sharding does: the parameter stays in its table, and the class gives another tensor."""
    doubled = property(lambda self: 2 * self._parameters[name])
    layer.__class__ = type("Sharded", (type(layer),), {name: doubled})


def behind_a_table(layer, name):
    class Fetching(dict):
        def __getitem__(self, key):
            return 2 * super().__getitem__(key)

    layer._parameters = Fetching(layer._parameters)


def drop_weight(layer, name):
    layer.raw = layer._parameters.pop(name)
    dropout = torch.nn.Dropout()
    layer.register_forward_pre_hook(lambda own, _: setattr(own, name, dropout(own.raw)))


def call_functionally(layer, name):
    weights, x = {name: 2 * getattr(layer, name)}, random(5, 2, 4)
    return torch.func.functional_call(layer, weights, x)


WEIGHT_CHANGES = {
    "table": lambda layer, name: layer._parameters.update({name: random(12, 4)}),
    "hidden": lambda layer, name: vars(layer).update({name: random(12, 4)}),
    "replaced": lambda layer, name: setattr(layer, name, torch.nn.Parameter(random(12, 4))),
    "tied": lambda layer, name: setattr(layer, name, layer.weight_ih_l0),
    "cast": lambda layer, name: layer.half().double(),
    "assigned": lambda layer, name: layer.load_state_dict({name: random(12, 4)}, False, True),
    "parametrized": lambda layer, name: register_parametrization(layer, name, torch.nn.Tanh()),
    "pruned": lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    "dropped": drop_weight,
    "functional": call_functionally,
    "property": behind_a_property,
    "fetched": behind_a_table,
}


@pytest.mark.parametrize("change", WEIGHT_CHANGES)
@pytest.mark.parametrize("copied", [False, True])
def test_a_weight_that_changes_between_calls(change, copied, calls):
    def run():
        layer, x = torch.nn.GRU(4, 4).double(), random(5, 2, 4)
        layer(x)
        layer = copy.deepcopy(layer) if copied else layer
        result = WEIGHT_CHANGES[change](layer, "weight_hh_l0")
        return floats(result) if change == "functional" else [], layer(x), layer(x)

    agrees(run, calls)


def test_disable_leaves_torch_as_it_was():
    before = dict(vars(torch.nn.RNNBase)), dict(vars(torch._VF))
    enable()
    disable()
    assert (vars(torch.nn.RNNBase), vars(torch._VF)) == before


@pytest.mark.parametrize("patched_first", [False, True])
def test_other_codes_patches_of_torch_stay(patched_first, monkeypatch):
    disable() if patched_first else enable()
    with monkeypatch.context() as patch:
        patch.setitem(vars(torch._VF), "gru", print)
        patch.setattr(torch.nn.RNNBase, "_weights_have_changed", print)
        for switch in (enable, disable):
            switch()
            assert torch._VF.gru is torch.nn.RNNBase._weights_have_changed is print
    enable()  # so that the next disable() takes out what monkeypatch has put back


class Caller(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


@each_op_form
def test_subclasses_and_scripted_modules(kind, calls):
    layer, x = make(kind)
    layer.__class__ = type("Subclass", (type(layer),), {})
    for module in (layer, torch.jit.script(Caller(make(kind)[0]))):
        agrees(lambda module=module: with_gradients(module(x), x, module), calls)


@each_op_form
def test_results_may_be_changed_in_place_and_differentiated_twice(kind, calls):
    layer, x = make(kind, **({"batch_first": True} if kind in KINDS else {}))

    def run():
        (slope,) = torch.autograd.grad(loss_of(layer(x)), x, create_graph=True)
        return with_gradients([slope, floats(layer(x))[0].mul_(2)], x, layer)

    agrees(run, calls)


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("batch_first", [True, False])
def test_strided_input_may_be_changed_before_backward(name, batch_first, calls):
    layer, x = getattr(torch.nn, name)(4, 4, batch_first=batch_first), torch.randn(3, 5, 4)

    def run():
        residual = x.clone() if batch_first else x.clone().transpose(0, 1)
        residual += layer(residual)[0]
        return with_gradients(residual, layer)

    agrees(run, calls)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant, calls):
    layer, x = make("GRU", num_layers=2, dropout=0.5)

    def run():
        x.grad = None
        loss_of(checkpoint(layer, x, use_reentrant=reentrant)).backward()
        return x.grad

    agrees(run, calls)


@every_kind
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_gives_torchs_dtypes(kind, half, calls):
    layer, x = make(kind, torch.float32, **({"num_layers": 2} if kind in KINDS else {}))
    inputs = [x, x.to(half)]
    if kind in KINDS:
        lengths = [5, 3], [5, 5], [1, 1]
        inputs += [x[:1], *(pack_padded_sequence(x, own) for own in lengths)]
    for given, grad in itertools.product(inputs, [True, False]):

        def run(given=given, grad=grad):
            with torch.autocast("cpu", half), torch.set_grad_enabled(grad):
                results = layer(given)
            # Rounding can move a sum across relu's kink.
            return with_gradients(results, layer) if grad and "relu" not in kind else results

        try:
            run()
        except RuntimeError:  # oneDNN lacks this type on this processor
            with enable(), torch.autocast("cpu", half), torch.set_grad_enabled(grad):
                got = floats(layer(given))
            calls.clear()
            want = floats(layer(given.float()))
            assert_close(got, [each.to(half) for each in want], rtol=2**-4, atol=2**-4)
        else:
            # torch rounds after every op; sums of ten gradients then keep about five bits.
            agrees(run, calls, rtol=2**-4, atol=2**-4)


def test_an_autocast_lstm_runs_where_torchs_own_cannot():
    script = """
import torch, torch_ext
layer, x = torch.nn.LSTM(3, 4), torch.randn(5, 2, 3)
with torch_ext.enable(), torch.autocast("cpu", torch.bfloat16):
    output = layer(x)[0]
output.sum().backward()
torch.testing.assert_close(output, layer(x)[0].bfloat16(), rtol=0, atol=0.02)
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True
    )


@each_op_form
@pytest.mark.parametrize("error", [RuntimeError, ValueError, torch.OutOfMemoryError])
def test_a_fault_of_ours_is_raised(kind, error, monkeypatch):
    def fail(*args):
        raise error("ours")

    layer, x = make(kind)
    for op in _ops.BY_NAME.values():
        monkeypatch.setattr(op, "run_forward", fail)
    with enable(), pytest.raises(error, match="ours"):
        layer(x)


def test_what_torch_broadcasts_or_promotes_goes_to_torch(calls):
    cell, x = make("LSTMCell")
    (h, c), (w_ih, w_hh, b_ih, b_hh) = cell(x), cell.parameters()
    for run in (
        lambda: cell(x, (h, c.float())),
        lambda: torch.lstm_cell(x, (h, c), w_ih, w_hh, b_ih[:1], b_hh),
        lambda: torch.lstm_cell(x.to_sparse(), (h, c), w_ih, w_hh),
    ):
        agrees(run, calls, ours=False, rtol=0, atol=0)


@each_op_form
@pytest.mark.parametrize("settings", [(enable, disable), (disable, enable)])
def test_a_checkpoint_recomputed_under_another_setting_raises(kind, settings):
    layer, x = make(kind)
    with settings[0]():
        loss = loss_of(checkpoint(layer, x, use_reentrant=False))
    with settings[1](), pytest.raises(CheckpointError):
        loss.backward()


def same_error(run):
    with pytest.raises(Exception) as want:  # noqa: B017, whatever torch raises
        run()
    with enable(), pytest.raises(want.type) as got:
        run()
    assert (got.type, str(got.value)) == (want.type, str(want.value))
    assert got.value.__context__ is want.value.__context__


@pytest.mark.parametrize("name", ["lstm", "gru", "rnn_tanh"])
@pytest.mark.parametrize(
    "change",
    [
        {"input": lambda x: x[:0]},
        {"input": lambda x: x[..., :2]},
        {"input": lambda x: x.float()},
        {"input": lambda x: x.long()},
        {"input": lambda x: x[0, 0], "batch_first": lambda _: True},
        {"state": lambda h: h[:1]},
        {"state": lambda h: h.repeat(2, 1, 1)},
        {"state": lambda h: h.repeat(1, 2, 1)},
        {"state": lambda h: h.float()},
        {"params": lambda p: p[:-1]},
        {"params": lambda p: p[:4]},
        {"params": lambda p: p[::-1]},
        {"num_layers": lambda _: 1},
        {"dropout": lambda _: 1.5},
        {"has_biases": lambda _: False},
    ],
)
def test_bad_input_raises_torchs_own_error(name, change):
    layer, x = make(name.split("_")[0].upper(), num_layers=2)
    arguments = {"input": x, "state": random(2, 2, 4), "params": list(layer.parameters())}
    arguments |= {"has_biases": True, "num_layers": 2, "dropout": 0.0, "train": True}
    arguments |= {"bidirectional": False, "batch_first": False}
    arguments |= {key: edit(arguments[key]) for key, edit in change.items()}
    if name == "lstm":
        arguments["state"] = [arguments["state"]] * 2
    same_error(lambda: getattr(torch, name)(*arguments.values()))


@pytest.mark.parametrize("kind", CELLS)
def test_a_cells_bad_input_raises_torchs_own_error(kind):
    cell, x = make(kind)
    same_error(lambda: cell(x[:, :2]))
    same_error(lambda: cell(x[:1], cell(x)))
    same_error(lambda: cell(x.float()))


class Tagged(torch.Tensor):
    pass


@each_op_form
def test_what_is_not_covered_goes_to_torch(kind, calls):
    layer, x = make(kind)
    complex_layer, z = make(kind, torch.complex128)

    def tangents():
        with forward_ad.dual_level():
            results = layer(forward_ad.make_dual(x, torch.ones_like(x)))
            return [forward_ad.unpack_dual(result).tangent for result in floats(results)]

    for run in (
        tangents,
        lambda: complex_layer(z),
        lambda: layer(x.as_subclass(Tagged)),
        lambda: layer(x[..., :0, :]),
        lambda: torch.func.jvp(layer, (x,), (x,)),
        lambda: torch.func.hessian(lambda x: loss_of(layer(x)))(x) if kind != "LSTM" else 0,
    ):
        agrees(run, calls, ours=False, rtol=0, atol=0)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    ("name", "size", "leading", "trains", "declined"),
    [
        ("LSTMCell", 256, [2], True, True),
        ("LSTMCell", 256, [2], False, False),
        ("LSTMCell", 128, [2], True, False),
        ("LSTMCell", 512, [64], False, True),
        ("GRU", 300, [1, 2], True, True),
        ("GRU", 300, [2, 1], True, False),
        ("GRU", 600, [2, 1], True, True),
        ("GRU", 600, [4, 1], True, False),
        ("LSTM", 300, [1, 2], True, False),
    ],
)
def test_few_steps_in_bfloat16(name, size, leading, trains, declined, native, calls, monkeypatch):
    monkeypatch.setattr(torch_ext._switch.speed, "_HAS_BFLOAT16", native)
    for family in torch_ext._switch.calls._FAMILIES:  # which remember their choices
        monkeypatch.setattr(family, "_takes", family._fits)
    layer, x = getattr(torch.nn, name)(3, size).bfloat16(), torch.randn(*leading, 3).bfloat16()
    with torch.set_grad_enabled(trains):
        agrees(lambda: layer(x), calls, ours=not (declined and native), rtol=0, atol=2**-7)


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
def test_rnn_cell_stays_with_torch(nonlinearity, calls):
    cell, x = torch.nn.RNNCell(3, 4, nonlinearity=nonlinearity), torch.randn(2, 3)
    agrees(lambda: cell(x), calls, ours=False, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "autocast", "ours"),
    [
        (torch.bfloat16, None, False),
        (torch.float32, torch.bfloat16, False),
        (torch.float32, None, True),
        (torch.float64, torch.bfloat16, True),
    ],
)
def test_bfloat16_stays_with_torch_on_amx(dtype, autocast, ours, calls, monkeypatch):
    monkeypatch.setattr(torch_ext._switch.speed, "_HAS_AMX", True)
    for family in torch_ext._switch.calls._FAMILIES:
        monkeypatch.setattr(family, "_takes", family._fits)
    layer, x = torch.nn.GRU(3, 4).to(dtype), torch.randn(5, 2, 3).to(dtype)
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        agrees(lambda: layer(x), calls, ours=ours)


@each_op_form
def test_torch_func(kind, calls):
    layer, x = make(kind)
    parameters = dict(layer.named_parameters())

    def loss(parameters, x):
        return loss_of(torch.func.functional_call(layer, parameters, x))

    agrees(lambda: torch.func.grad(loss, (0, 1))(parameters, x), calls, ours=kind in KINDS)
    agrees(lambda: torch.func.jacrev(layer)(x), calls, ours=kind in KINDS)
    if kind in KINDS:  # which torch itself cannot map
        want = [torch.func.grad(loss)(parameters, each)["bias_hh_l0"] for each in (x, -x)]
        with enable():
            got = torch.func.vmap(torch.func.grad(loss), (None, 0))(
                parameters, torch.stack([x, -x])
            )
        assert_close(got["bias_hh_l0"], torch.stack(want))


@each_op_form
def test_vectorized_jacobians(kind, calls):
    layer, x = make(kind)
    jacobian, hessian = torch.autograd.functional.jacobian, torch.autograd.functional.hessian

    def run():
        slopes = jacobian(lambda x: floats(layer(x))[0], x, create_graph=True, vectorize=True)
        return with_gradients(slopes, x), hessian(lambda x: loss_of(layer(x)), x, vectorize=True)

    agrees(run, calls)


@each_op_form
def test_graphs_record_torchs_ops(kind, calls):
    layer, x = make(kind, torch.float32)
    x = x[:2].detach()

    def graphs():
        program, file = torch.export.export(layer, (x,)), io.BytesIO()
        torch.jit.save(torch.jit.trace(layer, x), file)
        file.seek(0)
        traced = [node.kind() for node in torch.jit.load(file).inlined_graph.nodes()]
        fx = program.graph, program.run_decompositions().graph, make_fx(layer)(x).graph
        with torch.inference_mode():
            fx += (make_fx(layer)(x.clone()).graph,)
        return traced, [[str(node.target) for node in graph.nodes] for graph in fx]

    with enable():  # first, so that what it leaves in torch's caches would show
        got = graphs()
    assert got == graphs() and "torch_ext" not in str(got)


@each_op_form
def test_torch_compile(kind, calls, fresh_compiler):
    layer, x = make(kind)
    graphs = []

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return graph

    compiled = torch.compile(lambda x: loss_of(layer(x.sin())), backend=backend)
    agrees(lambda: with_gradients(compiled(x), x, layer), calls)
    assert graphs and "torch_ext" not in "".join(graphs)


@pytest.fixture
def is_on(calls):
    layer, x = make("GRU")

    def probe():
        calls.clear()
        layer(x)
        return bool(calls)

    return probe


def test_as_a_decorator(is_on):
    enabled = enable()(is_on)
    assert [is_on(), enabled(), is_on()] == [False, True, False]
    with enable():
        disabled = disable()(is_on)
        assert [is_on(), disabled(), is_on()] == [True, False, True]


def test_blocks_nest_and_restore(is_on):
    table = torch._C._dispatch_dump_table("aten::gru.input")
    assert not is_on()
    with enable():
        with enable(), disable():
            assert not is_on()
        assert is_on()
        with enable("cuda") if not torch.cuda.is_available() else enable([]):
            assert not is_on()
        with contextlib.suppress(KeyError), disable():
            enable()
            raise KeyError
        disable()
        assert not is_on()
    assert not is_on() and torch._C._dispatch_dump_table("aten::gru.input") == table


def test_plain_calls_last_and_do_not_pile_up(is_on):
    for _ in range(10):
        disable(), enable(), enable()
    with disable():
        enable(), disable()
    assert is_on() and len(torch_ext._switch._settings) <= 3
    disable()
    assert not is_on()


def test_the_calls_of_other_threads_last_and_do_not_pile_up(is_on):
    with ThreadPoolExecutor(1) as running:
        for _ in range(10):
            disable()
            running.submit(disable).result()
            (ended := threading.Thread(target=enable)).start()
            ended.join()
        with disable():
            assert not is_on()
        assert is_on() and len(torch_ext._switch._settings) <= 5
    disable()
    assert len(torch_ext._switch._settings) <= 3


def test_blocks_of_two_threads_may_overlap(is_on):
    entered, finish, seen = threading.Event(), threading.Event(), []

    def other():
        seen.append(is_on())
        with enable():
            entered.set()
            finish.wait()

    thread = threading.Thread(target=other)
    with enable():
        thread.start()
        entered.wait()
    seen.append(is_on())
    finish.set()
    thread.join()
    assert [*seen, is_on()] == [True, True, False]


@pytest.mark.parametrize(
    "devices, error",
    [("gpu", ValueError), (["cuda:0"], ValueError), (["mps"], ValueError), (True, TypeError)],
)
def test_bad_devices(devices, error, is_on):
    with pytest.raises(error, match="devices must"):
        enable(devices)
    assert not is_on()


def test_cuda_is_not_covered_by_default():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with enable():
        assert not has_kernel("aten::gru.input", "AutogradCUDA")
    with enable(torch.device("cpu")):
        assert has_kernel("aten::gru.input", "AutogradCPU")


def test_other_devices_are_passed_on_in_inference_mode(calls):
    with torch.inference_mode():
        layer, x = make("LSTM", device="meta")
        agrees(lambda: layer(x)[0].shape, calls, ours=False)
