"""The kernels of GRU, LSTM and SVDF against the reference."""

import pytest
import torch
from cases import FORMS, OPS, Draw, assert_all_close, check_against_reference, make_case

import torch_ext
from torch_ext._activations import NAMES
from torch_ext._ops import BY_NAME
from torch_ext._ops.prepared import PreparedCall
from torch_ext.cells import CELLS
from torch_ext.cells.operator import LAYOUT

pytestmark = pytest.mark.kernels
every_op = pytest.mark.parametrize("name", OPS)


@every_op
@pytest.mark.parametrize("seed", range(60))
def test_random_options(name, seed, device):
    check_against_reference(make_case(name, seed), device, torch.float64)


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("seed", range(100, 110))
def test_dtypes(name, dtype, seed, device):
    check_against_reference(make_case(name, seed, plain=True), device, dtype)


@every_op
@pytest.mark.parametrize(
    ("steps", "batch", "size"), [(1, 9, 45), (5, 7, 33), (8, 70, 17), (3, 12, 135)]
)
def test_bfloat16_operands_of_float32_tensors(name, steps, batch, size, device):
    sizes = (size // 3,) if name == "svdf" else (size, size + 2)
    for seed in range(2):
        case = make_case(name, seed, steps=steps, batch=batch, sizes=sizes, plain=True)
        check_against_reference(case.replace(operands=2), device, torch.float32, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [1, 37])
def test_every_value_of_a_half_matrix_is_read_exactly(dtype, rows, device):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[values.isfinite() & (values.float().abs() >= torch.finfo(torch.float32).tiny)]
    layer = torch_ext.nn.RNN(37, 41, bias=False, activations=["identity"], dtype=dtype).to(device)
    x = torch.eye(37, dtype=dtype, device=device)[None, :rows].requires_grad_()
    for some in values.split(41 * 37):
        matrix = some.repeat(41 * 37)[: 41 * 37].view(41, 37).to(device)
        layer.weight_ih_l0.data = matrix
        output = layer(x)[0]
        assert torch.equal(output[0], matrix.T[:rows])
        (d_input,) = torch.autograd.grad(output, x, torch.eye(41)[None, :rows].to(output))
        assert torch.equal(d_input[0], matrix[:rows])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_half_matrix_keeps_what_is_not_finite(dtype, device):
    layer = torch_ext.nn.RNN(1, 3, bias=False, activations=["identity"], dtype=dtype).to(device)
    layer.weight_ih_l0.data[:, 0] = special = torch.tensor([torch.inf, -torch.inf, torch.nan])
    output = layer(torch.ones(1, 1, 1, dtype=dtype, device=device))[0]
    torch.testing.assert_close(output[0, 0].float().cpu(), special, equal_nan=True)


def test_long_bfloat16_sums_of_weight_gradients(device, set_threads):
    set_threads(1)
    case = make_case("lstm", 2, steps=9, batch=61, sizes=(27,), form="dense", plain=True)
    check_against_reference(case.replace(operands=2), device, torch.float32, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("activation", NAMES)
def test_activation_over_its_range(activation, dtype, device):
    x = torch.logspace(-6, 3, 200, dtype=torch.float64)
    x = torch.cat([x, -x, torch.zeros(1)]).view(1, -1, 1)
    one = torch.ones(1, 1, dtype=torch.float64)
    case = make_case("svdf", 0)
    triple = Draw(0, ()).activation([activation])
    case.args = (x, [one, one, None], [None], None, None, None, None, False, 1, triple)
    case = case.to(device, dtype)
    exact = case.to("cpu", torch.float64)
    got, want = case.native(), exact.reference()
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(got[0].cpu().double(), want[0], rtol=8 * eps, atol=2 * eps)
    slope, true_slope = case.gradients(got)[0], exact.gradients(want)[0]
    torch.testing.assert_close(slope.cpu().double(), true_slope, rtol=8 * eps, atol=4 * eps)

    with torch.no_grad():
        case.args[0].fill_(torch.nan)
        assert case.native()[0].isnan().all()


@every_op
@pytest.mark.parametrize("form", FORMS[:4])
@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0), (0, 0)])
def test_empty(name, form, steps, batch, device):
    for seed in range(3):
        case = make_case(name, seed, steps=steps, batch=batch, form=form)
        check_against_reference(case, device, torch.float64)


@every_op
@pytest.mark.parametrize(
    ("steps", "batch", "sizes"), [(70, 1, (20,)), (3, 140, (5,)), (2, 2, (270,)), (24, 13, (9, 40))]
)
def test_past_the_block_sizes(name, steps, batch, sizes, device):
    for seed in range(3):
        case = make_case(name, seed, steps=steps, batch=batch, sizes=sizes, plain=True)
        check_against_reference(case, device, torch.float64)


@every_op
@pytest.mark.parametrize("seed", range(200, 212))
def test_gradcheck(name, seed, device):
    case = make_case(name, seed, sizes=(3, 4), steps=3, batch=2).to(device, torch.float64)

    def run(*variables):
        return tuple(case.with_variables(variables).native())

    assert torch.autograd.gradcheck(run, case.variables, fast_mode=True)


@every_op
@pytest.mark.parametrize("seed", range(6))
def test_padding_is_never_read(name, seed, device):
    case = make_case(name, seed, form="lengths", steps=5, batch=4).to(device, torch.float64)
    clean = case.native()
    clean += case.gradients(clean)
    input, lengths, batch_first = case.args[0], case.args[3], case.args[7]
    padding = torch.arange(5, device=device)[:, None] >= lengths
    padding = padding.T if batch_first else padding
    input.data[padding] = torch.nan
    dirty = case.native()
    dirty += case.gradients(dirty)
    torch.testing.assert_close(dirty, clean, rtol=0, atol=0)
    assert not dirty[0][padding].any()


@every_op
@pytest.mark.parametrize("seed", range(4))
def test_any_subset_of_gradients(name, seed, device):
    case = make_case(name, seed).to(device, torch.float64)
    every = case.gradients(case.native())
    for index, variable in enumerate(case.variables):
        part = case.with_variables(v if v is variable else v.detach() for v in case.variables)
        assert_all_close(part.gradients(part.native()), [every[index]], torch.float64)


@every_op
def test_inputs_are_unchanged_and_bits_repeat(name, device):
    case = make_case(name, 7, steps=9, batch=20, sizes=(48,), plain=True).to(device, torch.float32)
    before = [variable.clone() for variable in case.variables]
    runs = [case.native() for _ in range(2)]
    first, second = (outputs + case.gradients(outputs) for outputs in runs)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(case.variables, before, rtol=0, atol=0)


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("seed", range(12))
def test_the_ops_for_one_step(name, seed, device):
    case = make_case(name, seed, steps=1, form="dense").to(device, torch.float64)
    call, count = case.call, len(CELLS[name].states)
    weights = CELLS[name].slots(CELLS[name].directions(call)[:1])
    states = [None if state is None else state[0] for state in call.states[:count]]
    input = call.input.squeeze(1 if call.batch_first else 0)
    others = {"input", "weights", "states", *LAYOUT, "direction", "longest", "return_cells"}
    others |= {"activations", "dropout_mask", "recurrent_dropout"}
    named = {key: value for key, value in call._asdict().items() if key not in others}
    if call.zoneout_mask is not None:
        width = call.zoneout_mask.shape[-1] // CELLS[name].direction_count(call)
        named["zoneout_mask"] = call.zoneout_mask.flatten(0, 1)[:, :width]
    step = PreparedCall(BY_NAME[name], named).run
    # Under a transform, a step goes through the public op.
    want, _ = torch.func.vjp(lambda input: list(step(input, [weights], states)), input)
    got = step(input, [weights], states)
    assert_all_close([*got, *case.gradients(got)], [*want, *case.gradients(want)], torch.float64)
