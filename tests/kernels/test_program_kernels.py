"""`Recurrent` on CUDA: what tests/recurrent's small cells would not reach there."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from cuda_host.host import DEVICES, ON_HOST, device_with, host_only
from steps import TOLERANCES, Cell, assert_near, cast, check, gallery, tree_map, with_gradients

from torch_ext.nn import Recurrent

pytestmark = pytest.mark.kernels


@pytest.fixture(params=["persistent", "stepwise"])
def form(request, monkeypatch):
    monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", request.param)
    return request.param


def problem(name, steps, batch, size):
    cell = gallery.CELLS[name](5, size).eval()
    return cell, torch.randn(steps, batch, 5), tree_map(torch.rand_like, cell.first_state(batch))


def results(cell, x, state, **options):
    return with_gradients(Recurrent(cell)(x, state, **options), (x, state, list(cell.parameters())))


@pytest.mark.parametrize(
    ("batch", "dtype"),
    [(1, torch.float32), (43, torch.float32), (1, torch.bfloat16), (43, torch.float16)],
    ids=str,
)
def test_matrices_larger_than_shared_memory(batch, dtype, form, cuda_device):
    check(*problem("PlainLSTM", 2, batch, 181), dtype, cuda_device)


@pytest.mark.parametrize(("name", "size"), [("MCLSTM", 9), ("CfC", 40)])
def test_many_sequences_to_a_block(name, size, form, cuda_device):
    options = {"lengths": torch.randint(4, (29,)), "reset": torch.rand(3, 29) < 0.3}
    check(*problem(name, 3, 29, size), torch.float32, cuda_device, **options)


def test_values_larger_than_shared_memory(form, cuda_device):
    def step(cell, x, h):
        wide = (h[:, :, None] * h[:, None] + cell.w).sin()
        return (wide.mean(1) + x).tanh() + wide.amax(2)

    check(Cell(step, w=(190, 190)), torch.randn(2, 1, 190), torch.randn(1, 190), device=cuda_device)


def test_more_operations_than_shared_memory_holds(cuda_device):
    def step(cell, x, h):
        for _ in range(20 if ON_HOST else 400):
            x, h = x.cos() * cell.w.tanh(), h.sin() + x
        return h

    with device_with(shared_per_block=8 << 10) if ON_HOST else nullcontext():
        check(Cell(step, w=(3,)), torch.randn(9, 2, 3), torch.randn(2, 3), device=cuda_device)


def test_a_table_with_more_lines_than_threads_for_them(cuda_device):
    cell = Cell(lambda c, x, h: (F.embedding(x, c.table).sum(1) + h).tanh(), table=(300, 3))
    tokens, h = torch.randint(300, (6, 5, 4)), torch.randn(5, 3)
    check(cell, tokens, h, device=cuda_device, lengths=[6, 0, 2, 5, 6])


def test_a_step_with_jumps_keeps_its_sums(cuda_device):
    """Backward's GEMM would round them otherwise, and could move a spike."""

    def saved(fire):
        cell = Cell(lambda c, x, h: fire(x + h @ c.w) @ c.v, w=(2, 700), v=(700, 2))
        x, h = cast((torch.randn(8000, 2, 1), torch.randn(2, 2)), torch.float32, cuda_device)
        sizes, unpack = [], lambda _: None
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), unpack):
            Recurrent(cell.to(cuda_device))(x, h, lengths=[0, 0])
        return max(sizes)

    assert saved(torch.tanh) < 8000 * 2 * 700 <= saved(lambda v: (v > 0) * v.tanh())


@host_only
@pytest.mark.parametrize("name", ["H100", "T4"])
def test_launches_and_waits(name, form):
    def counted(steps):
        cell, x, state = problem("EALSTM", steps, 3, 8)
        x, state = cast((x, state), torch.bfloat16)
        with device_with(**DEVICES[name]) as counts:
            results(cell.bfloat16(), x, state, lengths=torch.tensor([steps, 1, 2]))
            assert counts.synchronisations == 0
            return counts.launches, counts.tensor_core_products

    (few, products), (many, _) = counted(3), counted(6)
    assert (few == many) == (form == "persistent")
    assert (products > 0) == (form == "persistent" and name == "H100")


@host_only
def test_windows_give_the_results_of_one(form):
    cell, x, state = problem("EALSTM", 11, 3, 8)
    options = {"lengths": [11, 4, 7], "reset": torch.rand(11, 3) < 0.3, "reset_state": state}
    launches = []
    for cache in (1 << 20, 3000, 100):  # in the last, only products leave the time loop
        with device_with(cache_bytes=cache) as counts:
            check(cell, x, state, reverse=True, **options)
            launches.append(counts.launches)
    assert launches[0] < launches[1] < launches[2]


@host_only
def test_a_failed_requirement_is_an_assertion(form):
    cell = Cell(lambda c, x, h: h + h.gather(1, x))
    with device_with(watches_asserts=1) as counts:
        Recurrent(cell)(torch.tensor([[[0]], [[9]]]), torch.randn(1, 3), lengths=[1])
        assert counts.failed_assert is None
        Recurrent(cell)(torch.tensor([[[0]], [[9]]]), torch.randn(1, 3))
        assert b"out of range" in counts.failed_assert


@pytest.mark.cuda
@pytest.mark.parametrize("name", gallery.CELLS)
def test_a_cuda_graph_replays_the_same_bits(name, form):
    cell, x, state = problem(name, 40, 70, 48)
    cell, (x, state) = cell.cuda(), cast((x, state), torch.float32, "cuda")
    layer, lengths = Recurrent(cell), torch.randint(41, (70,), device="cuda")

    def run():
        outputs = layer(x, state, lengths=lengths)[0]
        return [
            outputs.detach(),
            *torch.autograd.grad(outputs.sin().sum(), [x, *cell.parameters()]),
        ]

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = run()
    for _ in range(2):
        x.detach().normal_(), lengths.random_(41)
        graph.replay()
        assert all(map(torch.equal, got, run()))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "batch", "size"),
    [
        ("SLSTM", 1100, 64),
        ("RSSM", 300, 200),
        ("EALSTM", 9, 700),
        ("MCLSTM", 20, 260),
        ("LTC", 8, 150),
    ],
)
def test_sizes_that_fill_a_gpu(name, batch, size, form):
    cell, x, state = problem(name, 12, batch, size)
    cell, (x, state) = cell.to("cuda", torch.float64), cast((x, state), torch.float64, "cuda")
    theirs = copy.deepcopy(cell)
    want = with_gradients(gallery.python_loop(theirs, x, state), (x, state, [*theirs.parameters()]))
    assert_near(results(cell, x, state), want, TOLERANCES[torch.float64])


@pytest.mark.cuda
def test_inference_memory_is_bounded():
    cell = Cell(
        lambda c, x, h: (x @ c.u + h @ c.w).tanh() @ c.v, u=(1, 4096), w=(2, 4096), v=(4096, 2)
    )
    x, h = torch.randn(2000, 256, 1, device="cuda"), torch.randn(256, 2, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        Recurrent(cell.cuda())(x, h)
    assert torch.cuda.max_memory_allocated() - before < 2000 * 256 * 4096 * 4 / 8
