"""What only the CUDA kernels do. Most of it also runs when they are compiled for the host."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch
from cases import FORMS, OPS, check_against_reference, make_case

from torch_ext._ops import library

ON_HOST = library.INSTRUCTION_SET == "cuda_host"
host_only = pytest.mark.skipif(not ON_HOST, reason="test_backends.py runs this")
every_op = pytest.mark.parametrize("name", OPS)
ops = torch.ops.torch_ext


def host_library():
    return ctypes.CDLL(os.environ["_TORCH_EXT_CPU_LIBRARY"])


def failed_assert(call, *args):
    """Runs the call to its end whatever it asserts, and returns the condition that failed."""
    watch = host_library().cuda_host_watch_asserts
    watch.restype = ctypes.c_char_p
    watch(True)
    try:
        call(*args)
    finally:
        condition = watch(False)
    return condition.decode()


@pytest.fixture
def cuda_device(device):
    if device.type == "cpu" and not ON_HOST:
        pytest.skip("test_backends.py runs this")
    return device


def forward_and_backward(case):
    """Case.gradients copies from the host, which a graph cannot capture."""
    outputs = case.native()
    gradients = torch.autograd.grad(sum(out.square().sum() for out in outputs), case.variables)
    return [*(output.detach() for output in outputs), *gradients]


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["gru", "lstm"])
@pytest.mark.parametrize("driver", ["persistent", "stepwise"])
@pytest.mark.parametrize("form", FORMS)
def test_forced_driver(name, driver, form, cuda_device, monkeypatch):
    monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", driver)
    for seed, batch in enumerate([1, 6, 301 if cuda_device.type == "cuda" else 13]):
        case = make_case(name, seed, form=form, batch=batch, sizes=(5, 18, 35))
        check_against_reference(case, cuda_device, torch.float64)


@pytest.mark.kernels
def test_a_driver_that_cannot_run_says_why(cuda_device, monkeypatch):
    case = make_case("gru", 0, sizes=(300,)).to(cuda_device, torch.float32)
    monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", "persistent")
    with pytest.raises(RuntimeError, match="bytes of shared memory"):
        case.native()
    monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", "fast")
    with pytest.raises(RuntimeError, match="must be auto, persistent or stepwise, got 'fast'"):
        case.native()


@pytest.mark.kernels
@pytest.mark.parametrize("size", range(126, 142, 3))
def test_around_the_shared_memory_limit(size, cuda_device):
    case = make_case("gru", size, sizes=(size,), steps=2, batch=9, form="lengths", plain=True)
    check_against_reference(case, cuda_device, torch.float32)


@host_only
@pytest.mark.kernels
@every_op
@pytest.mark.parametrize("form", ["dense", "lengths"])
def test_no_synchronisation_on_the_host(name, form):
    count = host_library().cuda_host_synchronisations
    before = count()
    forward_and_backward(make_case(name, 1, form=form).to("cpu", torch.float32))
    assert count() == before
    ops.mask_offsets(torch.ones(2, 2, dtype=torch.bool))
    assert count() == before + 1


@host_only
@pytest.mark.kernels
@every_op
@pytest.mark.parametrize(("form", "argument"), [("lengths", 3), ("holes", 3), ("holes", 4)])
@pytest.mark.parametrize("value", [-1, 1000, 2**62, -(2**63)])
def test_bad_lengths_stay_in_bounds(name, form, argument, value):
    case = make_case(name, 2, form=form, batch=3).to("cpu", torch.float32)
    outputs = case.native()
    case.args[argument].data[1] = value
    for call in (case.native, lambda: case.gradients(outputs)):
        assert "must lie within" in failed_assert(call)


@host_only
@pytest.mark.kernels
@pytest.mark.parametrize("offsets", [[0, 1, 4], [0, 9, 4], [-5, 2, 4], [0, 2, 2**62], [7, 9, 11]])
def test_bad_mask_offsets_stay_in_bounds(offsets):
    mask, offsets = torch.ones(2, 2, dtype=torch.bool), torch.tensor(offsets)
    layout = mask, offsets, None
    assert "must select" in failed_assert(ops.mask_pack, torch.ones(2, 2, 3), *layout, 4)
    assert "must select" in failed_assert(ops.mask_unpack, torch.ones(4, 3), *layout, None)


@pytest.mark.cuda
def test_bad_lengths_trip_a_device_assert():
    program = (
        "import torch, torch_ext\n"
        "x, lengths = torch.zeros(3, 2, 4).cuda(), torch.tensor([4, 2]).cuda()\n"
        "torch_ext.nn.GRU(4, 4).cuda()(x, lengths=lengths)\n"
        "torch.cuda.synchronize()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert "lengths and offsets must lie within" in result.stdout + result.stderr


@pytest.mark.cuda
@every_op
@pytest.mark.parametrize("size", [20, 300])
def test_side_stream(name, size):
    case = make_case(name, 3, sizes=(size,), form="lengths").to("cuda", torch.float32)
    want = forward_and_backward(case)
    input = case.args[0].detach()
    values = input.clone()
    input.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a launch on any other stream now runs early, on NaN
        input.copy_(values)
        got = forward_and_backward(case.to("cuda", torch.float32))
    torch.cuda.synchronize()
    torch.testing.assert_close(got, want)


@pytest.mark.cuda
@every_op
@pytest.mark.parametrize("size", [20, 300])
@pytest.mark.parametrize("form", ["dense", "lengths"])
def test_graph_capture(name, size, form):
    case = make_case(name, 4, sizes=(size,), form=form, batch=5).to("cuda", torch.float32)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        forward_and_backward(case)  # cuBLAS sets itself up outside the capture
    with torch.cuda.graph(graph, stream=stream):
        captured = forward_and_backward(case)
    case.args[0].data.normal_()
    if form == "lengths":
        case.args[3].copy_(case.args[3].flip(0))
    graph.replay()
    torch.testing.assert_close(captured, forward_and_backward(case.to("cuda", torch.float32)))
