"""The resident CUDA driver, on a GPU or on the host's stand-in for one."""

import pytest
import torch
from cases import FORMS, check_against_reference, make_case
from cuda_host.host import DEVICES, device_with, host_only

import torch_ext
from torch_ext._ops.precision import BFLOAT16, FLOAT16, TF32
from torch_ext.cells import CELLS

pytestmark = pytest.mark.kernels
every_cell = pytest.mark.parametrize("name", CELLS)


@pytest.fixture(autouse=True)
def _resident(monkeypatch):
    monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", "resident")


def outputs_and_gradients(layer, x, **arguments):
    x = x.detach().requires_grad_()
    output = layer(x, **arguments)[0]
    weights = torch.linspace(-1, 1, output.numel()).view(output.shape).bfloat16().to(output)
    return [output, *torch.autograd.grad(output, [x, *layer.parameters()], weights)]


def largest_error(layer, x, monkeypatch):
    """Relative, against the same layer in float64."""
    got = outputs_and_gradients(layer, x)
    with monkeypatch.context() as patch:
        patch.setenv("TORCH_EXT_CUDA_DRIVER", "stepwise")
        want = outputs_and_gradients(layer.double(), x.double())
    errors = [(a.double() - b).norm() / b.norm() for a, b in zip(got, want, strict=True)]
    return torch.stack(errors).max().item()


@every_cell
@pytest.mark.parametrize("seed", range(300, 320))
def test_random_options(name, seed, cuda_device):
    """A kink that float32 lands on the other side of would show; these seeds meet none."""
    check_against_reference(make_case(name, seed), cuda_device, torch.float32)


@every_cell
@pytest.mark.parametrize("form", FORMS)
def test_cells_over_several_blocks(name, form, cuda_device):
    seed, dtype = FORMS.index(form), torch.float32 if form in FORMS[::2] else torch.bfloat16
    case = make_case(name, seed, form=form, steps=3, batch=5, sizes=(131, 150), plain=True)
    check_against_reference(case, cuda_device, dtype)


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("size", [1, 17, 40, 100, 140])
def test_torchs_cells(name, size, cuda_device, monkeypatch):
    """They have kernels of their own. Three TF32 products are as good as float32."""
    # Drawn on the host, for the same numbers on a GPU: with others, one unit's gradient may cancel.
    layer = getattr(torch_ext.nn, name)(5, size, bidirectional=True).to(cuda_device)
    assert largest_error(layer, torch.randn(4, 3, 5).to(cuda_device), monkeypatch) < 1e-6


@every_cell
@pytest.mark.parametrize(
    ("code", "like"), [(TF32, torch.float16), (BFLOAT16, torch.bfloat16), (FLOAT16, torch.float16)]
)
def test_narrow_operands_of_float32_tensors(name, code, like, cuda_device):
    """TF32 has float16's digits."""
    case = make_case(name, code, steps=4, batch=3, sizes=(20, 35), plain=True)
    check_against_reference(case.replace(operands=code), cuda_device, torch.float32, like)
    case = case.to(cuda_device, torch.float32)
    assert not torch.equal(case.replace(operands=code).native()[1], case.native()[1])


@every_cell
@pytest.mark.parametrize("form", ["lengths", "jagged"])
def test_a_batch_in_rounds(name, form, cuda_device):
    batch = 3000 if cuda_device.type == "cuda" else 70
    case = make_case(name, 5, form=form, steps=3, batch=batch, sizes=(9, 20), plain=True)
    check_against_reference(case, cuda_device, torch.float32)


@pytest.mark.parametrize("options", [{}, {"layer_norm": True, "proj_size": 7}], ids=str)
def test_nan_stays_in_its_own_episode(options, cuda_device):
    """Neither an exchange buffer's padding nor a later round may keep it."""
    batch = 2000 if cuda_device.type == "cuda" else 60
    x = torch.randn(4, batch, 3, device=cuda_device)
    x[1, 2] = torch.nan
    reset, want = torch.zeros(2, 4, batch, dtype=torch.bool, device=cuda_device)
    reset[3, 2] = want[1:3, 2] = True
    output = torch_ext.nn.LSTM(3, 20, device=cuda_device, **options)(x, reset=reset)[0]
    assert torch.equal(output.isnan().any(-1), want)


def test_layer_norm_over_blocks_does_not_cancel(cuda_device, monkeypatch):
    layer = torch_ext.nn.LSTM(1, 150, layer_norm=True).to(cuda_device)
    with torch.no_grad():
        layer.weight_ih_l0.copy_(50000 + 8 * torch.arange(600)[:, None])
        x = torch.ones(1, 1, 1, device=cuda_device)
        got = layer(x)[0]
        monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", "stepwise")
        torch.testing.assert_close(got, layer.double()(x.double())[0].float())


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize(
    ("size", "dtype", "bound"), [(1024, torch.bfloat16, 2e-2), (512, torch.float32, 3e-6)]
)
def test_the_largest_cells(name, size, dtype, bound, monkeypatch):
    if torch.cuda.get_device_properties().multi_processor_count < 64:
        pytest.skip("needs 64 processors")
    layer = getattr(torch_ext.nn, name)(size, size, bidirectional=True).to("cuda", dtype)
    assert largest_error(layer, torch.randn(20, 40, size).to("cuda", dtype), monkeypatch) < bound


@host_only
@pytest.mark.crowded
@pytest.mark.parametrize(
    ("gpu", "size", "dtype", "bound", "options"),
    [
        ("H100", 1024, torch.bfloat16, 2e-2, {}),
        ("A100", 512, torch.float32, 1e-6, {"proj_size": 100, "layer_norm": "ba"}),
        ("RTX 3060", 500, torch.float16, 3e-3, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_large_cells_on_real_limits(gpu, size, dtype, bound, options, monkeypatch):
    eps = {"layer_norm_eps": 0.1} if options else {}
    layer = torch_ext.nn.LSTM(3, size, dtype=dtype, **options, **eps)
    with device_with(**DEVICES[gpu]) as counts:
        assert largest_error(layer, torch.randn(2, 2, 3, dtype=dtype), monkeypatch) < bound
    assert counts.cooperative_launches == 2  # forward and backward


@host_only
@pytest.mark.parametrize(("gpu", "size"), [("T4", 20), ("T4", 200), ("RTX 3060", 1100)])
def test_what_cannot_be_resident_still_runs(gpu, size, monkeypatch):
    layer, x = torch_ext.nn.GRU(3, size), torch.randn(2, 1, 3)
    with device_with(**DEVICES[gpu]) as counts, torch.no_grad():
        with pytest.raises(RuntimeError, match="DRIVER=resident needs"):
            layer(x)
        monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", "auto")
        got = layer(x)[0]
    assert counts.tensor_core_products == 0
    theirs = torch.nn.GRU(3, size)
    theirs.load_state_dict(layer.state_dict())
    torch.testing.assert_close(got, theirs(x)[0])


@host_only
@pytest.mark.crowded
@pytest.mark.parametrize(("batch", "resident"), [(2, True), (400, False)])
def test_auto_leaves_many_rounds_to_the_stepwise_driver(batch, resident, monkeypatch):
    monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", "auto")
    with device_with(**DEVICES["RTX 3060"]) as counts, torch.no_grad():
        torch_ext.nn.LSTM(1, 500).bfloat16()(torch.randn(1, batch, 1).bfloat16())
    assert (counts.tensor_core_products > 0) == resident


@host_only
def test_launches_do_not_grow_with_the_steps_and_tiles_stop_early():
    layer, counted = torch_ext.nn.GRU(3, 16, bidirectional=True), []
    for steps, lengths in [(2, [2] * 16), (6, [6] * 16), (6, [6] * 8 + [2] * 8)]:
        with device_with() as counts:
            outputs_and_gradients(layer, torch.randn(steps, 16, 3), lengths=lengths)
            counted.append((counts.launches, counts.tensor_core_products))
    (launches, short), (same_launches, long), (_, mixed) = counted
    assert launches == same_launches
    assert 2 * mixed == short + long


def across_blocks(**settings):
    torch.manual_seed(0)
    layer = torch_ext.nn.LSTM(3, 135, layer_norm=True)
    with device_with(**settings) as counts:
        results = outputs_and_gradients(layer, torch.randn(3, 2, 3))
    assert counts.cooperative_launches == 2
    return results, counts.failed_assert


@host_only
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("major", [8, 9])
def test_torchs_cells_in_a_cluster_and_without(name, major, monkeypatch):
    layer = getattr(torch_ext.nn, name)(3, 300 if name == "RNN" else 190)
    with device_with(major=major, seed=1) as counts:
        assert largest_error(layer, torch.randn(3, 3, 3), monkeypatch) < 1e-6
    assert (counts.cluster_launches, counts.cooperative_launches) == {8: (0, 2), 9: (2, 0)}[major]


def test_options_over_more_steps_than_the_table_of_rows_holds(cuda_device):
    case = make_case("lstm", 8, form="packed", steps=61, batch=2, sizes=(3, 5), plain=True)
    check_against_reference(case, cuda_device, torch.float32)


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
@pytest.mark.parametrize("driver", ["resident", "stepwise"])
@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float32, 1e-6), (torch.float16, 3e-3)], ids=str
)
def test_torchs_cells_with_lengths_and_resets(name, driver, dtype, bound, cuda_device, monkeypatch):
    """An odd size puts half types' rows at odd addresses, and 57 steps refill the table of rows."""
    layer = getattr(torch_ext.nn, name)(3, 5, bidirectional=True).to(cuda_device, dtype)
    x, states = torch.randn(57, 3, 3).to(dtype), torch.randn(2, 2, 2, 3, 5).to(dtype)
    reset = (torch.rand(57, 3) < 0.1).to(cuda_device)

    def results(driver, dtype):
        monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", driver)
        given = [each.to(cuda_device, dtype).requires_grad_() for each in (x, states)]
        hx, restart = (tuple(own) if name == "LSTM" else own[0] for own in given[1])
        output, final = layer.to(dtype)(
            given[0], hx, lengths=[29, 0, 57], reset=reset, reset_state=restart
        )
        loss = sum(each.double().sin().sum() for each in (output, *final))
        return [output, *final, *torch.autograd.grad(loss, [*given, *layer.parameters()])]

    for got, want in zip(results(driver, dtype), results("persistent", torch.float64), strict=True):
        assert (got - want).norm() < bound * want.norm()


@host_only
def test_a_refused_launch_goes_to_the_next_driver(monkeypatch):
    layer, x = torch_ext.nn.LSTM(3, 135, layer_norm=True), torch.randn(3, 2, 3)
    with device_with(shares_device=True) as counts:
        with pytest.raises(RuntimeError, match="DRIVER=resident needs"):
            layer(x)
        monkeypatch.setenv("TORCH_EXT_CUDA_DRIVER", "auto")
        assert largest_error(layer, x, monkeypatch) < 1e-5
    assert counts.tensor_core_products == 0


@host_only
def test_the_order_of_blocks_does_not_change_a_bit():
    first, *others = (across_blocks(seed=seed)[0] for seed in range(4))
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


@host_only
@pytest.mark.races
def test_a_missing_wait_would_be_caught():
    for seed in range(3):
        right, wrong = (across_blocks(seed=seed, skips_waits=skips)[0][0] for skips in (0, 1))
        assert not torch.allclose(wrong, right, atol=1e-3)


@host_only
@pytest.mark.races
def test_a_wait_that_never_ends_is_an_error():
    _, condition = across_blocks(loses_arrivals=True, watches_asserts=True)
    assert b"must all keep running" in condition
