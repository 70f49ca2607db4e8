"""Products with packed weights, in each operand type."""

import pytest
import torch
from cases import OPS, assert_all_close, make_case
from rounding import rounded, rounded_operands

from torch_ext._ops.prepared import PreparedCall
from torch_ext.frozen import _native
from torch_ext.frozen._packing import DTYPES, MAX_INT8_DEPTH, PackedMatrix, narrow

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(not _native.AVAILABLE, reason="frozen layers run on the CPU kernels alone"),
]
every_op = pytest.mark.parametrize("name", OPS)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def run_op(name, input, weights, states, named):
    return PreparedCall(_native.OPS[name], named).run(input, [weights], states)


def run_frozen(case, dtype):
    call = case.call
    rank = call.rank if case.name == "svdf" else 1
    weights = [
        PackedMatrix.of(w, dtype, rank)
        if w is not None and w.dim() == 2 and (case.name != "svdf" or slot == 0)
        else w
        for slot, w in enumerate(call.weights)
    ]
    named = dict(list(call._asdict().items())[3:])
    return run_op(case.name, call.input, weights, call.states, named)


@torch.no_grad()
def check_frozen(case, dtype):
    case = case.to("cpu", torch.float32)
    exact = case.to("cpu", torch.float64)
    with rounded_operands(dtype):
        with_rounding = exact.reference()
    assert_all_close(run_frozen(case, dtype), exact.reference(), torch.float32, with_rounding)


@torch.no_grad()
def product(rows, weight, dtype, columns=1):
    """An SVDF that remembers nothing is one matrix product. `columns` are int8's column scales."""
    matrix = PackedMatrix.of(weight, dtype)
    matrix.store(*narrow(weight, dtype, columns * torch.ones(weight.shape[1])))
    weights = [matrix, torch.ones(len(weight), 1), None]
    return run_op("svdf", rows[None], weights, [None], {})[0][0]


def far_from_ties(rows, depth):
    """Values that float32 and float64 round to the same int8."""
    values = torch.randint(-126, 127, (rows, depth)) + 0.8 * (torch.rand(rows, depth) - 0.5)
    values[:, depth // 2] = -127
    return values * torch.logspace(-3, 3, rows)[:, None]


def check_product(rows, weight, dtype):
    a, b = (rounded(each.double(), dtype, -1) for each in (rows, weight))
    error = (product(rows, weight, dtype) - a @ b.T).abs()
    assert (error <= 2e-6 * (a.abs() @ b.abs().T)).all()


@every_dtype
@pytest.mark.parametrize("depth", [1, 2, 3, 5, 31, 33, 64, 515, 2051])
def test_every_tile_gives_the_product_of_the_rounded_operands(dtype, depth):
    widths = [*range(1, 132, 13), 16, 64, 128] if depth < 100 else [35]
    heights = [*range(1, 8), 11] if depth < 100 else [1, 4, 131]
    for width in widths:
        weight = far_from_ties(width, depth)
        for height in heights:
            check_product(far_from_ties(height, depth), weight, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("depth", [15, 29, 64, 67, 160, 1100])
def test_bands_of_many_rows(dtype, depth):
    """Matrix tiles take 16 rows, 16 columns and 16 words of depth, and two of the first two."""
    few = [(2, 130), (4, 16), (5, 70), (9, 33)]
    for height, width in [*few, (16, 7), (17, 32), (32, 48), (33, 17), (71, 50), (128, 130)]:
        check_product(far_from_ties(height, depth), far_from_ties(width, depth), dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
def test_a_column_spoils_no_other(dtype):
    rows, weight = torch.randn(20, 38), torch.randn(48, 38)
    clean = product(rows, weight, dtype)
    weight[16:32] = torch.nan if dtype == torch.bfloat16 else 1e30
    got = product(rows, weight, dtype)
    assert torch.equal(got[:, :16], clean[:, :16]) and torch.equal(got[:, 32:], clean[:, 32:])


@pytest.mark.parametrize("depth", [1, 3, 16, 33, 515, 4099])
@pytest.mark.parametrize("height", [1, 7, 131])
def test_column_scales_undo_an_imbalance_exactly(depth, height):
    rows, weight = torch.randn(height, depth), torch.randn(35, depth)
    columns = 2.0 ** torch.randint(-20, 20, (depth,))
    got = product(rows / columns, weight * columns, torch.int8, columns)
    assert torch.equal(got, product(rows, weight, torch.int8))


@pytest.mark.parametrize("depth", [4, 512, 513, MAX_INT8_DEPTH])
@pytest.mark.parametrize("pairs", [1, 4])
def test_no_int8_sum_saturates(depth, pairs):
    column = torch.tensor([[1.0], [-1.0]]).repeat(pairs, 1)
    signs, want = column.expand(-1, depth), depth * column * column.T
    torch.testing.assert_close(product(signs, signs, torch.int8), want, rtol=1e-5, atol=0)


@every_dtype
@pytest.mark.parametrize("odd", [1e30, 1e-30, 0.0, torch.inf, torch.nan])
def test_a_row_spoils_no_other(dtype, odd):
    rows, weight = torch.randn(7, 37), torch.randn(21, 37)
    clean = product(rows, weight, dtype)
    rows[3] *= odd
    got = product(rows, weight, dtype)
    assert torch.equal(got[:3], clean[:3]) and torch.equal(got[4:], clean[4:])
    if odd < torch.inf:
        torch.testing.assert_close(got[3], clean[3] * odd, rtol=0, atol=0.3 * odd)
    else:
        assert not got[3].isfinite().any()


@every_dtype
@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF, 0x7F800001, -1])
def test_any_nan_stays_one(dtype, bits):
    rows = torch.ones(1, 19)
    rows.view(torch.int32)[0, 17] = bits
    assert product(rows, torch.ones(5, 19), dtype).isnan().all()


@every_op
@every_dtype
@pytest.mark.parametrize("seed", range(15))
def test_random_options(name, dtype, seed):
    check_frozen(make_case(name, seed, plain=dtype != torch.float32), dtype)


@every_op
@every_dtype
@pytest.mark.parametrize(("steps", "batch", "size"), [(9, 1, 250), (4, 5, 203), (3, 140, 40)])
def test_teams_and_slices(name, dtype, steps, batch, size, set_threads):
    set_threads(3)
    sizes = (size // 4,) if name == "svdf" else (size, size + 30)
    for seed in range(2):
        check_frozen(
            make_case(name, seed, steps=steps, batch=batch, sizes=sizes, plain=True), dtype
        )


@every_dtype
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "rows", 40), "weights_feature must have shape"),
        (lambda m: setattr(m, "depth", 9), "weights_feature must have shape"),
        (lambda m: setattr(m, "words", m.words[:, 1:]), "weights_feature must have shape"),
        (lambda m: setattr(m, "words", m.words.short()), "weights_feature must be int32"),
        (lambda m: m.words.untyped_storage().resize_(0), "bytes of storage"),
    ],
)
def test_the_op_checks_a_packed_matrix(dtype, change, message):
    matrix = PackedMatrix.of(torch.randn(20, 8), dtype)
    change(matrix)
    with pytest.raises(RuntimeError, match=message):
        run_op("svdf", torch.ones(1, 1, 8), [matrix, torch.ones(20, 1), None], [None], {})


def test_the_op_refuses_a_matrix_that_is_not_packed():
    weights = [PackedMatrix.of(torch.randn(12, 8), torch.int8), torch.randn(12, 4), None, None]
    with pytest.raises(RuntimeError, match="must be packed"):
        run_op("gru", torch.ones(1, 1, 8), weights, [None], {})
