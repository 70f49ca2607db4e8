"""What training loops do to modules: autocast, checkpoints, parametrizations, copies, DDP."""

import copy
import pickle
import sys
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from layers import (
    FEATURES,
    LAYERS,
    every_layer,
    every_op,
    floats,
    gru_weights,
    jagged,
    loss_of,
    lstm_weights,
    make_layer,
    packed,
    random,
    with_gradients,
)
from torch import distributed
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_ext
from torch_ext._batch import Batch
from torch_ext.cells import GRU

LENGTHS = [2, 4, 1]
FORMS = {
    "lengths": lambda layer, x: layer(x, lengths=LENGTHS),
    "jagged": lambda layer, x: layer(jagged(x, LENGTHS)),
    "packed": lambda layer, x: layer(packed(x, LENGTHS)),
}
every_form = pytest.mark.parametrize("form", FORMS)


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.args = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torch_ext":
            self.names.append(op.__name__)
            self.args.append(args)
        return op(*args, **kwargs or {})


@every_op
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "frozen", "training"])
def test_only_training_saves_for_backward(kind, mode, autocast, device):
    layer = make_layer(kind, device).requires_grad_(mode != "frozen")
    x = random(2, 3, FEATURES, device=device).detach()
    context = getattr(torch, mode, torch.enable_grad)
    with context(), torch.autocast(device.type, enabled=autocast), OpRecorder() as recorder:
        output = layer(x)[0]
    assert {"_forward" in name for name in recorder.names} == {mode == "training"}
    assert output.requires_grad == (mode == "training")


@every_op
@every_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_returns_float32(kind, form, dtype, device):
    layer = make_layer(kind, device, torch.float32)
    x = random(3, 4, FEATURES, device=device, dtype=dtype)
    with torch.autocast(device.type, dtype):
        results = FORMS[form](layer, x)
        got = with_gradients(results, x, layer)
        widened = FORMS[form](layer, x.float())
    assert {t.dtype for t in floats(results)} == {torch.float32}
    assert_close(got, with_gradients(widened, x, layer), rtol=0, atol=0)


@pytest.mark.parametrize("route", ["eager", "no_grad", "compiled", "exported"])
@pytest.mark.parametrize(("dtype", "operands"), [(torch.bfloat16, 2), (torch.float16, 3)])
def test_autocast_names_the_operands_type(route, dtype, operands, fresh_compiler):
    layer, x, seen = make_layer("gru", dtype=torch.float32), torch.ones(2, 3, FEATURES), []

    def backend(graph, inputs):
        seen.extend(node.args for node in graph.graph.nodes if "torch_ext" in str(node.target))
        return graph

    if route == "compiled":
        layer = torch.compile(layer, backend=backend, fullgraph=True)
    elif route == "exported":
        layer = torch.export.export(layer, (x,)).module()
    recorder = nullcontext() if route == "compiled" else OpRecorder()
    with torch.set_grad_enabled(route != "no_grad"), torch.autocast("cpu", dtype), recorder:
        layer(x)
    assert [GRU.Call(*args).operands for args in seen or recorder.args] == [operands]


def test_a_gpu_call_gets_tf32_if_allowed_and_the_longest_length(monkeypatch, request):
    op, x = torch_ext._ops.gru, SimpleNamespace(is_cuda=True, dtype=torch.float32)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    for setting, want in (("ieee", 0), ("tf32", 1)):
        matmul.fp32_precision = setting
        assert GRU.Call(*op.with_precision(x, [], [])).operands == want
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    assert GRU.Call(*op.with_precision(x, [], [])).operands == 0

    values, offsets = torch.empty(7, 3, device="meta"), torch.tensor([0, 5, 7], device="meta")
    nested = torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=5)
    assert Batch(nested, None, None, False).layout["longest"] == 5


@every_op
@pytest.mark.parametrize("wrapper", ["compile", "func.grad"])
def test_autocast_under_a_transform(kind, wrapper, device, fresh_compiler):
    layer = make_layer(kind, device, torch.float32)
    x = random(3, 4, FEATURES, device=device, dtype=torch.bfloat16)

    def loss(x):
        with torch.autocast(device.type, torch.bfloat16):
            return loss_of(layer(x))

    if wrapper == "compile":
        (got,) = torch.autograd.grad(torch.compile(loss, fullgraph=True, backend="aot_eager")(x), x)
    else:
        got = torch.func.grad(loss)(x)
    assert_close(got, torch.autograd.grad(loss(x), x)[0])


def test_autocast_takes_mixed_types_in_the_functions(device):
    where = {"device": device, "dtype": torch.float32}
    x, aux = random(4, 2, FEATURES, **where), random(4, 2, 2, **where).bfloat16()
    gru, lstm = gru_weights(1, **where), lstm_weights(aux=2, **where)

    def run(aux):
        return torch_ext.gru(x, *gru), torch_ext.lstm(x, lstm, aux_input=aux)

    with torch.autocast(device.type, torch.float16):
        assert_close(run(aux), run(aux.float()), rtol=0, atol=0)


@every_op
@every_form
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(kind, form, reentrant, device):
    layer, x = make_layer(kind, device), random(3, 4, FEATURES, device=device)

    # A recomputed jagged tensor must have the very offsets of the first.
    offsets, mask = jagged(x, LENGTHS).offsets(), torch.arange(4) < torch.tensor(LENGTHS)[:, None]

    def run(x):
        if form == "jagged":
            return tuple(floats(layer(torch.nested.nested_tensor_from_jagged(x[mask], offsets))))
        return tuple(floats(FORMS[form](layer, x)))

    results = checkpoint(run, x, use_reentrant=reentrant)
    loss_of(results).backward()
    got = [*results, x.grad, *(parameter.grad for parameter in layer.parameters())]
    assert_close(got, with_gradients(run(x), x, layer), rtol=0, atol=0)


@every_op
def test_results_may_be_changed_in_place(kind, device):
    layer, x = make_layer(kind, device), random(3, 4, FEATURES, device=device)
    got = with_gradients([t.mul_(2) for t in floats(layer(x))], x, layer)
    assert_close(got, with_gradients([2 * t for t in floats(layer(x))], x, layer))


@every_op
def test_changing_a_weight_before_backward_is_an_error(kind, device):
    layer = make_layer(kind, device)
    loss = loss_of(layer(random(3, 4, FEATURES, device=device)))
    with torch.no_grad():
        next(layer.parameters()).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_op
@pytest.mark.parametrize(
    "apply",
    [
        parametrizations.weight_norm,
        parametrizations.orthogonal,
        lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    ],
    ids=["weight_norm", "orthogonal", "prune"],
)
def test_computed_weights(kind, apply, device):
    plain, x = make_layer(kind, device), random(3, 4, FEATURES, device=device)
    name = "weights_time" if kind == "svdf" else "weight_hh_l0"
    layer = apply(copy.deepcopy(plain), name)
    with parametrize.cached():
        got = with_gradients(layer(x), layer)
        want = torch.func.functional_call(plain, {name: getattr(layer, name)}, x)
    with_own_weights = torch.func.functional_call(layer, {}, x)
    assert_close(floats(want), got[: len(floats(want))])
    assert_close(with_gradients(with_own_weights, layer), got)
    assert all(gradient.any() for gradient in got[-1:])


@every_layer
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))],
    ids=["deepcopy", "pickle"],
)
def test_copies_are_equal_and_independent(kind, duplicate, device):
    layer, x = make_layer(kind, device), random(3, 4, FEATURES, device=device)
    want, twin = with_gradients(layer(x), layer), duplicate(layer)
    for parameter in layer.parameters():
        parameter.data.zero_()
    assert repr(twin) == repr(layer)
    assert_close(with_gradients(twin(x), twin), want, rtol=0, atol=0)


@every_layer
@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_meta_device(kind, lengths, device):
    real, x = make_layer(kind, device), random(3, 4, FEATURES, device=device)
    with torch.device("meta"):
        layer = LAYERS[kind]().double()
    got = with_gradients(layer(x.to("meta"), lengths=lengths), layer)
    want = with_gradients(real(x, lengths=lengths), real)
    assert [(t.shape, t.is_meta) for t in got] == [(t.shape, True) for t in want]
    with torch.no_grad():
        assert layer(x.to("meta"), lengths=lengths)[0].shape == want[0].shape
    layer.to_empty(device=device).load_state_dict(real.state_dict())
    assert_close(layer(x), real(x), rtol=0, atol=0)


@every_op
def test_packed_input_on_the_meta_device(kind):
    layer, x = make_layer(kind), packed(random(3, 4, FEATURES), LENGTHS)
    want = [t.shape for t in floats(layer(x))]
    assert [t.shape for t in floats(layer.to("meta")(x.to("meta")))] == want


class Trio(torch.nn.ModuleList):
    def forward(self, x, lengths):
        return sum(loss_of(layer(x, lengths=lengths)) for layer in self) / len(x)


def run_rank(rank, folder, model, x, lengths):
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    parallel = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    for _ in range(2):  # the second pass fails if the first left a parameter unreduced
        parallel.zero_grad()
        parallel(x.chunk(2)[rank], lengths.chunk(2)[rank]).backward()
    torch.save([parameter.grad for parameter in parallel.parameters()], folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.skipif(not distributed.is_available(), reason="torch has no distributed support")
def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    model = Trio(make_layer(kind) for kind in ("gru-options", "lstm-options", "svdf"))
    x, lengths = random(4, 5, FEATURES).detach(), torch.tensor([5, 2, 0, 0])
    torch.multiprocessing.spawn(run_rank, (tmp_path, model, x, lengths), nprocs=2)
    want = torch.autograd.grad(model(x, lengths), list(model.parameters()))
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), want)
