"""What only the CUDA kernels do. Most of it also runs when they are compiled for the host."""

import subprocess
import sys

import pytest
import torch
from cases import FORMS, OPS, check_against_reference, make_case
from cuda_host.host import DEVICES, ON_HOST, device_with, host_only

from torch_ext import _self_check, _speed_check
from torch_ext._ops.precision import TF32
from torch_ext.cells import CELLS

every_op = pytest.mark.parametrize("name", OPS)
every_cell = pytest.mark.parametrize("name", CELLS)
ops = torch.ops.torch_ext


def failed_assert(call, *args):
    """Runs the call to its end whatever it asserts, and returns the condition that failed."""
    with device_with(watches_asserts=True) as counts:
        call(*args)
    return counts.failed_assert.decode()


def forward_and_backward(case):
    """Case.gradients copies from the host, which a graph cannot capture."""
    outputs = case.native()
    gradients = torch.autograd.grad(sum(out.square().sum() for out in outputs), case.variables)
    return [*(output.detach() for output in outputs), *gradients]


@pytest.mark.kernels
@every_cell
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
    monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", "resident")
    with pytest.raises(RuntimeError, match="a dtype other than float64"):
        case.to(cuda_device, torch.float64).native()
    monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", "fast")
    with pytest.raises(
        RuntimeError, match="must be auto, resident, persistent or stepwise, got 'fast'"
    ):
        case.native()


@pytest.mark.kernels
@pytest.mark.parametrize("size", range(89, 101, 2))
def test_around_the_shared_memory_limit(size, cuda_device):
    case = make_case("gru", size, sizes=(size,), steps=2, batch=9, form="lengths", plain=True)
    check_against_reference(case, cuda_device, torch.float64)


@pytest.mark.kernels
@every_cell
@pytest.mark.parametrize("driver", ["persistent", "stepwise"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_forced_driver_in_narrower_types(name, driver, dtype, cuda_device, monkeypatch):
    monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", driver)
    for seed in range(2):
        check_against_reference(make_case(name, seed, plain=True), cuda_device, dtype)


@pytest.mark.kernels
@every_cell
@pytest.mark.parametrize("driver", _self_check.DRIVERS)
def test_float16_as_tf32(name, driver, cuda_device, monkeypatch):
    """Which is how it runs while torch may accumulate in float16."""
    monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", driver)
    case = make_case(name, 6, sizes=(7, 18), plain=True).replace(operands=TF32)
    check_against_reference(case, cuda_device, torch.float16)


@host_only
@pytest.mark.kernels
@every_cell
@pytest.mark.parametrize("driver", ["auto", "stepwise"])
def test_half_types_without_tensor_cores(name, driver, monkeypatch):
    monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", driver)
    with device_with(**DEVICES["T4"]):
        case = make_case(name, 7, sizes=(7, 18), plain=True)
        check_against_reference(case, "cpu", torch.bfloat16)


@host_only
@pytest.mark.kernels
@every_op
@pytest.mark.parametrize("form", FORMS)
def test_no_synchronisation_on_the_host(name, form):
    case = make_case(name, 1, form=form, sizes=(7,)).to("cpu", torch.float32)
    if case.call.offsets is not None:
        case = case.replace(longest=6)
    with device_with() as counts:
        forward_and_backward(case)
        assert counts.synchronisations == 0
        ops.mask_offsets(torch.ones(2, 2, dtype=torch.bool))
        assert counts.synchronisations == 1


@host_only
@pytest.mark.kernels
@every_cell
@pytest.mark.parametrize("form", ["lengths", "holes", "packed"])
def test_stepwise_with_lengths_on_the_host(name, form, monkeypatch):
    monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", "stepwise")
    with device_with(host_sees_lengths=True):
        for seed in range(2):
            check_against_reference(make_case(name, seed, form=form, batch=7), "cpu", torch.float64)


@host_only
@pytest.mark.kernels
def test_stepwise_multiplies_only_live_rows(monkeypatch):
    monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", "stepwise")
    weights, lengths = [torch.ones(5, 3), torch.ones(5, 5), None, None], torch.tensor([1, 4, 0, 2])
    with device_with(host_sees_lengths=True) as counts:
        ops.rnn(torch.ones(9, 4, 3), weights, [None], lengths)
    assert counts.gemm_rows == 9 * 4 + lengths.sum()  # the input's, and then the steps'


@host_only
@pytest.mark.kernels
@every_cell
@pytest.mark.parametrize("driver", _self_check.DRIVERS)
@pytest.mark.parametrize("form", FORMS)
def test_inference_in_windows(name, driver, form, monkeypatch):
    monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", driver)
    case = make_case(name, FORMS.index(form), form=form, steps=7, batch=3, sizes=(5, 9), plain=True)
    case = case.to("cpu", torch.float32)
    launches = []
    for cache in (1 << 20, 150):
        with device_with(cache_bytes=cache) as counts, torch.no_grad():
            launches.append((case.native(), counts.launches))
    (whole, few), (windowed, many) = launches
    assert many > few
    torch.testing.assert_close(windowed, whole)


@pytest.mark.cuda
def test_inference_does_not_hold_every_steps_sums():
    x = torch.randn(4000, 64, 16, device="cuda")
    weights = [torch.randn(1024, size, device="cuda") / 16 for size in (16, 256)] + [None, None]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = ops.lstm(x, weights, [None, None])[0]
    assert torch.cuda.max_memory_allocated() - before < 3 * output.nbytes  # the sums are 4 of those


@pytest.mark.kernels
def test_self_check(cuda_device, capsys, monkeypatch):
    if ON_HOST:  # which is slow
        monkeypatch.setattr(_self_check, "_LONG_STEPS", 2)
        monkeypatch.setattr(_self_check, "_LONG_SIZES", {20: 2})
        monkeypatch.setattr(_self_check, "_LONG_CELLS", {"GRU": _self_check.nn.GRU})
        monkeypatch.setattr(_self_check, "_REPEATS", 2)
        monkeypatch.setattr(_self_check, "_RECURRENT_DRIVERS", ["persistent"])
        monkeypatch.setattr(_self_check, "_SIZES", dict.fromkeys(_self_check.DRIVERS, (20,)))
        monkeypatch.setattr(_self_check, "_CELLS", dict([*_self_check._CELLS.items()][-1:]))
    assert _self_check.report(cuda_device)
    text = capsys.readouterr().out
    assert "not available" in text and "FAILED" not in text  # float64 is never resident
    monkeypatch.setattr(_self_check, "_CELLS", {})
    monkeypatch.setattr(_self_check, "_LONG_CELLS", {})
    monkeypatch.setattr(_self_check, "_RECURRENT_DRIVERS", ())
    monkeypatch.setitem(_self_check.PRECISIONS, "float32", _self_check.Precision(torch.float32, 0))
    assert not _self_check.report(cuda_device)
    assert "checks FAILED" in capsys.readouterr().out


def test_speed_check(device, capsys, monkeypatch):
    monkeypatch.setattr(_speed_check, "_SHAPES", [(3, 2, 8)])
    _speed_check.report(device)
    assert capsys.readouterr().out.count(" ms)") == 3 * 4  # cells and precisions


def test_self_check_without_a_gpu_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "torch_ext", "--check"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "--check compares the CUDA kernels" in result.stderr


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
