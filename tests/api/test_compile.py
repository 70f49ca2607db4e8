"""torch.compile, torch.export and torch.library's own checks."""

from functools import partial

import layers
import pytest
import torch
from cases import FORMS, OPS, make_case
from layers import (
    FEATURES,
    every_layer,
    every_op,
    gru_weights,
    jagged,
    lstm_weights,
    make_layer,
    packed,
    random,
)
from torch.testing import assert_close

import torch_ext
from torch_ext import Activation

pytestmark = pytest.mark.usefixtures("fresh_compiler")
# A compiled backward reuses the buffers that forward saved.
with_gradients = partial(layers.with_gradients, retain_graph=False)
every_form = pytest.mark.parametrize("form", ["dense", "lengths", "jagged"])
# The first sizes differ from each other and from every weight's, or the compiler would tie them.
BATCHES = [(11, [11, 0, 3, 1, 2, 9, 5]), (11, [1, 2, 3, 4, 5, 6, 7]), (2, [2, 1]), (4, [4, 0, 4])]


def make_batch(form, steps, lengths, device, dtype=torch.float64):
    """The leaf tensor, the input and its lengths."""
    x = random(len(lengths), steps, FEATURES, device=device, dtype=dtype)
    if form == "jagged":
        nested = jagged(x.detach(), lengths)
        values = nested.values().detach().requires_grad_()
        return values, torch.nested.nested_tensor_from_jagged(values, nested.offsets()), None
    return x, x, torch.tensor(lengths, device=device) if form == "lengths" else None


def check_compiles_once(function, variables, form, device, backend="aot_eager"):
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for index, (steps, lengths) in enumerate(BATCHES):
        leaf, *batch = make_batch(form, steps, lengths, device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got = with_gradients(compiled(*batch), leaf, variables)
        assert_close(got, with_gradients(function(*batch), leaf, variables))


@every_layer
@every_form
def test_module_compiles_once(kind, form, device):
    layer = make_layer(kind, device)
    check_compiles_once(lambda x, lengths: layer(x, lengths=lengths), layer, form, device)


@every_form
def test_gru_compiles_once(form, device):
    weights = gru_weights(2, device=device)

    def run(x, lengths):
        activations = ["sigmoid", Activation("elu", 0.5), Activation("hard_sigmoid"), "tanh"]
        options = {"direction": "bidirectional", "clip": 1.5, "batch_first": True}
        return torch_ext.gru(x, *weights, None, lengths, activations=activations, **options)

    check_compiles_once(run, weights, form, device)


@every_form
@pytest.mark.parametrize("backward_cells", [4, 5])
def test_lstm_compiles_once(form, backward_cells, device):
    weights = [lstm_weights(cells, 2, aux=FEATURES, device=device) for cells in (4, backward_cells)]

    def run(x, lengths):
        return torch_ext.lstm(
            x,
            *weights,
            aux_input=x.cos(),
            sequence_lengths=lengths,
            activations=["sigmoid", Activation("leaky_relu", 0.2), "softsign"],
            cell_clip=0.8,
            batch_first=True,
            merge_outputs=False,
        )

    check_compiles_once(run, weights, form, device)


@every_form
def test_svdf_compiles_once(form, device):
    weights = [random(*shape, device=device) for shape in ((4, FEATURES), (4, 5), (2,))]

    def run(x, lengths):
        options = {"rank": 2, "sequence_lengths": lengths, "batch_first": True}
        _, state = torch_ext.svdf(x, *weights, **options)
        return torch_ext.svdf(x, *weights, state, activation=Activation("celu", 0.4), **options)

    check_compiles_once(run, weights, form, device)


@pytest.mark.parametrize("form", ["lengths", "jagged"])
def test_inductor(form, device):
    stack = torch.nn.ModuleList(
        make_layer(kind, device) for kind in ("gru-options", "lstm-options", "svdf")
    )

    def run(x, lengths):
        return [layer(x, lengths=lengths) for layer in stack]

    check_compiles_once(run, stack, form, device, "inductor")


@every_op
def test_compiled_inference_carries_its_state(kind, device):
    layer = make_layer(kind, device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    x = random(5, 6, FEATURES, device=device)
    with torch.no_grad():
        state = layer(x)[1]
        assert_close(compiled(x, state), layer(x, state))


def test_compiled_with_a_list_of_lengths_and_resets(device):
    layer, x = make_layer("gru", device), random(2, 5, FEATURES, device=device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ([5, 2], [3, 4]):
        extra = {"lengths": lengths, "reset": torch.rand(2, 5, device=device) < 0.4}
        assert_close(*(with_gradients(run(x, **extra), x, layer) for run in (compiled, layer)))


def test_compiled_jagged_residual_with_resets(device):
    layer = torch_ext.nn.GRU(FEATURES, FEATURES).to(device, torch.float64)

    def run(x, _):
        cuts = torch.nested.nested_tensor_from_jagged(x.values()[:, 0] > 0, x.offsets())
        return x + layer(x, reset=cuts)[0]

    check_compiles_once(run, layer, "jagged", device)


@every_op
def test_compiled_packed_input(kind, device):
    layer = make_layer(kind, device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ([2, 6, 1, 4, 4], [6, 6, 3]):
        x = random(len(lengths), 6, FEATURES, device=device)
        runs = (run(packed(x, lengths)) for run in (compiled, layer))
        assert_close(*(with_gradients(results, x, layer) for results in runs))


@every_op
def test_compiled_per_sample_gradients(kind, device):
    layer, xs = make_layer(kind, device), random(2, 5, FEATURES, device=device).detach()
    parameters = {name: value.detach() for name, value in layer.named_parameters()}

    def loss(parameters, x):
        return torch.func.functional_call(layer, parameters, x)[0].square().sum()

    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))
    compiled = torch.compile(per_sample, fullgraph=True, backend="aot_eager")
    assert_close(compiled(parameters, xs), per_sample(parameters, xs))


def test_compiled_call_checks_lengths():
    compiled = torch.compile(make_layer("gru"), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"lengths\[0\] must lie in \[0, 3\], got 4"):
        compiled(random(2, 3, FEATURES), lengths=torch.tensor([4, 2]))


def export(layer, steps, device, strict=False):
    batch, time = torch.export.Dim("batch"), torch.export.Dim("time")
    return torch.export.export(
        layer,
        (random(2, steps, FEATURES, device=device).detach(),),
        {"lengths": torch.tensor([4, 1], device=device)},
        dynamic_shapes={"input": {0: batch, 1: time}, "lengths": {0: batch}},
        strict=strict,
    )


@every_layer
@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_runs_and_trains_at_other_sizes(kind, strict, device, tmp_path):
    layer = make_layer(kind, device)
    torch.export.save(export(layer, 5, device, strict), tmp_path / "layer.pt2")
    loaded = torch.export.load(tmp_path / "layer.pt2").module()
    x, lengths = random(3, 9, FEATURES, device=device), torch.tensor([0, 9, 6], device=device)
    parameters = [loaded.get_parameter(name) for name, _ in layer.named_parameters()]
    assert_close(
        with_gradients(loaded(x, lengths=lengths), x, parameters),
        with_gradients(layer(x, lengths=lengths), x, layer),
    )


@every_op
def test_export_does_not_unroll_time(kind):
    layer = make_layer(kind)
    short, long = (export(layer, steps, "cpu").run_decompositions() for steps in (5, 50))
    assert len(short.graph.nodes) == len(long.graph.nodes)
    x, lengths = random(3, 9, FEATURES), torch.tensor([0, 9, 6])
    assert_close(short.module()(x, lengths=lengths), layer(x, lengths=lengths))


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("seed", range(len(FORMS)), ids=FORMS)
def test_opcheck(name, seed, device):
    case = make_case(name, seed, sizes=(3, 4), steps=3, batch=2).to(device, torch.float64)
    assert set(torch.library.opcheck(case.op, case.args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("seed", range(10))
def test_fakes_of_the_training_ops(name, seed, device):
    case = make_case(name, seed).to(device, (torch.float32, torch.bfloat16)[seed % 2])
    args = case.with_variables(variable.detach() for variable in case.variables).args
    op = torch_ext._ops.BY_NAME[name]
    *results, saved = op.forward(*args)
    backward_args = (results, saved, seed % 3 > 0, seed % 3 < 2, *args)
    for entry, own in ((op.forward, args), (op.backward, backward_args)):
        report = torch.library.opcheck(entry, own, test_utils="test_faketensor")
        assert report == {"test_faketensor": "SUCCESS"}
