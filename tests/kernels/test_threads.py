"""Results do not depend on how the work is shared out, or on who else is calling."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import FORMS, OPS, check_against_reference, make_case


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize(("steps", "batch", "size"), [(12, 1, 250), (6, 3, 200), (8, 37, 70)])
def test_thread_counts(name, threads, steps, batch, size, set_threads):
    set_threads(threads)
    sizes = (size // 4,) if name == "svdf" else (size, size + 30)
    for seed in range(8):
        case = make_case(name, seed, steps=steps, batch=batch, sizes=sizes, plain=True)
        check_against_reference(case, "cpu", torch.float64)


@pytest.mark.parametrize("name", ["gru", "lstm"])
@pytest.mark.parametrize(("threads", "steps"), [(1, 17), (1, 26), (3, 45), (8, 70)])
def test_backward_over_several_spans(name, threads, steps, set_threads):
    set_threads(threads)
    for seed in range(10):
        case = make_case(name, seed, steps=steps, batch=70, sizes=(33, 40), plain=True)
        check_against_reference(case, "cpu", torch.float64)


@pytest.mark.parametrize("name", ["gru", "lstm"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("steps", "batch"), [(1, 2), (12, 1), (5, 37)])
def test_thread_counts_with_half_matrices(name, dtype, steps, batch, set_threads):
    set_threads(3)
    for seed in range(3):
        case = make_case(name, seed, steps=steps, batch=batch, sizes=(131, 200), plain=True)
        check_against_reference(case, "cpu", dtype)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0), (0, 0)])
def test_no_rows_with_weights_that_are_worth_several_threads(name, steps, batch, set_threads):
    set_threads(4)
    for seed, form in enumerate(FORMS[:4]):
        case = make_case(name, seed, steps=steps, batch=batch, form=form, sizes=(420,), plain=True)
        check_against_reference(case, "cpu", torch.float64)


@pytest.mark.parametrize("threads", [2, 6])
def test_slices_share_large_weights(threads, set_threads):
    set_threads(threads)
    for seed in range(3):
        case = make_case("lstm", seed, steps=4, batch=90, sizes=(190,), plain=True)
        check_against_reference(case, "cpu", torch.float64)


def test_thread_count_may_change_before_backward(set_threads):
    case = make_case("lstm", 1, steps=8, batch=30, sizes=(64,)).to("cpu", torch.float64)
    want = case.gradients(case.native())
    set_threads(5)
    outputs = case.native()
    set_threads(1)
    torch.testing.assert_close(case.gradients(outputs), want)


@pytest.mark.parametrize("name", OPS)
def test_calls_from_several_python_threads(name, device):
    cases = [
        make_case(name, seed, steps=20, batch=1 + seed, sizes=(130,), plain=True)
        for seed in range(6)
    ]
    cases = [case.to(device, torch.float64) for case in cases]

    def run(case):
        outputs = case.native()
        return outputs + case.gradients(outputs)

    want = [run(case) for case in cases]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, cases * 3)), want * 3)
