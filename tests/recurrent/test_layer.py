"""`Recurrent` as a layer like the others: batch forms, dtypes, derivatives and torch's tools."""

import copy
import io
from collections import namedtuple

import pytest
import torch
from steps import (
    TOLERANCES,
    Cell,
    assert_near,
    cast,
    check,
    gallery,
    loop,
    loop_alone,
    tree_leaves,
    tree_map,
    with_gradients,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from torch_ext.nn import Recurrent

LENGTHS = [3, 6, 1, 4]


def problem(name="EALSTM", steps=6, batch=4, size=8, device="cpu", dtype=torch.float64):
    cell = gallery.CELLS[name](5, size).eval().to(device, dtype)
    state = tree_map(torch.rand_like, cell.first_state(batch))
    return cell, *cast((torch.randn(steps, batch, 5), state), dtype, device)


@pytest.mark.kernels
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("form", ["batch_first", "packed", "jagged"])
def test_each_form_equals_the_dense_one(form, reverse, device):
    cell, x, state = problem(device=device)
    reset, restart = (
        torch.rand(6, 4, device=device) < 0.3,
        cast(tree_map(torch.randn_like, state), x.dtype, device),
    )
    sources = x, state, restart, list(cell.parameters())
    want = Recurrent(cell, reverse=reverse)(
        x, state, lengths=LENGTHS, reset=reset, reset_state=restart
    )
    layer = Recurrent(cell, reverse=reverse, batch_first=form == "batch_first")
    if form == "batch_first":
        y, final = layer(
            x.transpose(0, 1), state, lengths=LENGTHS, reset=reset.T, reset_state=restart
        )
        y = y.transpose(0, 1)
    elif form == "packed":
        x_, reset_ = (
            pack_padded_sequence(each, LENGTHS, enforce_sorted=False) for each in (x, reset)
        )
        y, final = layer(x_, state, reset=reset_, reset_state=restart)
        y = pad_packed_sequence(y)[0]
    else:
        offsets = torch.tensor([0, *LENGTHS], device=device).cumsum(0)
        x_, reset_ = (
            torch.nested.nested_tensor_from_jagged(
                torch.cat([each[:n, b] for b, n in enumerate(LENGTHS)]), offsets
            )
            for each in (x, reset)
        )
        y, final = layer(x_, state, reset=reset_, reset_state=restart)
        y = nn.utils.rnn.pad_sequence(y.values().split(LENGTHS))
    assert_near(with_gradients((y, final), sources), with_gradients(want, sources), 1e-13)


def test_jagged_tokens_and_outputs_of_several_dims():
    cell = Cell(lambda c, x, h: ((h := h + c.w[x]).view(-1, 2, 3), h), w=(9, 6))
    rows = [torch.tensor([1, 8, 2]), torch.tensor([5])]
    y, _ = Recurrent(cell)(
        torch.nested.as_nested_tensor(rows, layout=torch.jagged), torch.zeros(2, 6)
    )
    assert_close(list(y.unbind()), [cell.w[row].cumsum(0).view(-1, 2, 3) for row in rows])


@pytest.mark.kernels
def test_padding_is_never_read(device):
    cell, x, state = problem("CfC")
    with torch.no_grad():
        for b, length in enumerate(LENGTHS):
            x[length:, b] = torch.nan
    check(cell, x, state, device=device, lengths=LENGTHS)


@pytest.mark.kernels
@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0)])
def test_nothing_to_do(steps, batch, device):
    cell, x, state = problem(steps=steps, batch=batch, device=device)
    y, final = Recurrent(cell)(x, state)
    assert y.shape == (steps, batch, 8)
    assert_close(final, state)
    (y.sum() + final[0].sum()).backward()
    assert_close(state[0].grad, torch.ones_like(state[0]))
    assert not cell.mix.weight.grad.any()


def test_a_step_without_input_features():
    cell = Cell(lambda c, x, h: torch.cat([x, h], 1) @ c.w, w=(4, 4))
    check(cell, torch.empty(5, 2, 0), torch.randn(2, 4))


def test_containers_keep_their_types():
    State = namedtuple("State", "h extra")
    cell = Cell(lambda c, x, s: ((s.h + x["a"], None), State(s.h * x["b"][0], None)))
    (y, nothing), final = Recurrent(cell)(
        {"a": torch.ones(3, 1, 1), "b": [torch.full((3, 1, 1), 2.0)]}, State(torch.ones(1, 1), None)
    )
    assert (y.flatten().tolist(), nothing, final) == ([2, 3, 5], None, State(8, None))


def test_a_constant_is_returned_as_it_came():
    cell, x, state = problem()
    assert Recurrent(cell)(x, state)[1][2] is state[2]


def test_a_step_that_works_in_place_leaves_the_arguments_alone():
    cell, x, h = (
        Cell(lambda c, x, h: h.mul_(0.5).add_(x.neg_())),
        torch.ones(2, 1, 3),
        torch.ones(1, 3),
    )
    assert Recurrent(cell)(x, h)[0][:, 0, 0].tolist() == [-0.5, -1.25]
    assert x.eq(1).all() and h.eq(1).all()


@pytest.mark.kernels
def test_strided_arguments_and_gradients(device):
    cell, x, (h, c, attributes) = problem(device=device)
    given = (
        x.repeat_interleave(2, 2)[:, :, ::2],
        (h.T.contiguous().T, c[:1].expand(4, -1), attributes),
    )
    losses = [
        run(*given)[0].transpose(0, 2)[1::2].sum()
        for run in (Recurrent(cell), lambda *a: loop(cell, *a))
    ]
    assert_near(
        *(with_gradients(loss, (x, h, c, list(cell.parameters()))) for loss in losses), 1e-12
    )


@pytest.mark.kernels
@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(
    ("name", "steps", "batch", "size"),
    [("PlainLSTM", 150, 1, 400), ("CfC", 300, 3, 20), ("EALSTM", 12, 70, 48), ("LTC", 5, 2, 48)],
)
def test_threads_and_spans(name, steps, batch, size, threads, set_threads):
    cell, x, state = problem(name, steps, batch, size, dtype=torch.float32)
    lengths = torch.randint(steps // 2, steps + 1, (batch,))
    mask = (torch.arange(steps)[:, None] < lengths)[..., None]
    sources = x, state, list(cell.parameters())
    want = with_gradients(loop(cell, x, state)[0] * mask, sources)
    set_threads(threads)
    runs = [with_gradients(Recurrent(cell)(x, state, lengths=lengths)[0], sources) for _ in "12"]
    assert all(map(torch.equal, *runs))
    assert_near(runs[0], want, TOLERANCES[torch.float32])
    y, _ = Recurrent(cell)(x, state, lengths=lengths)
    set_threads(3)
    assert_near(with_gradients(y, sources), want, TOLERANCES[torch.float32])


@pytest.mark.kernels
def test_a_long_call_saves_its_states_alone(device):
    cell = Cell(
        lambda c, x, h: ((x @ c.u + h @ c.w).tanh() @ c.v).tanh(),
        u=(3, 700),
        w=(4, 700),
        v=(700, 4),
    ).to(device)
    x, h = cast((torch.randn(100, 130, 3), torch.randn(130, 4)), torch.float32, device)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        got = Recurrent(cell)(x, h)
    assert max(sizes) < 100 * 130 * 5
    sources = x, h, list(cell.parameters())
    assert_near(
        with_gradients(got, sources),
        with_gradients(loop(cell, x, h), sources),
        TOLERANCES[torch.float32],
    )


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types(dtype, device):
    cell, x, state = problem("SLSTM", dtype=dtype, device=device)
    assert {each.dtype for each in tree_leaves(Recurrent(cell)(x, state))} == {dtype}
    check(cell, x, tree_map(lambda s: s + 1, state), dtype, device)


@pytest.mark.kernels
def test_autocast_gives_float32(device):
    cell, x, state = problem(dtype=torch.float32, device=device)
    sources = x, state, list(cell.parameters())
    with torch.autocast(device.type, torch.bfloat16):
        got = Recurrent(cell)(x.bfloat16(), state)
    assert {each.dtype for each in tree_leaves(got)} == {torch.float32}
    assert_near(
        with_gradients(got, sources),
        with_gradients(loop(cell, x, state), sources),
        TOLERANCES[torch.bfloat16],
    )


@pytest.mark.parametrize("name", ["SLSTM", "MCLSTM"])
def test_gradcheck(name, device):
    cell, x, state = problem(name, 3, 2, 4, device)
    leaves = tree_leaves(state)

    def run(x, *leaves):
        state = leaves if len(leaves) > 1 else leaves[0]
        return tuple(tree_leaves(Recurrent(cell)(x, state, lengths=[3, 2])))

    assert torch.autograd.gradcheck(run, (x, *leaves), fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, (x, *leaves), fast_mode=True)


@pytest.mark.parametrize("name", gallery.CELLS)
def test_second_derivatives(name, device):
    cell, x, state = problem(name, 3, device=device)
    options = {"lengths": [3, 0, 2, 3], "reset": torch.rand(3, 4, device=device) < 0.3}

    def penalty(outputs):
        (slope,) = torch.autograd.grad(outputs.sin().sum(), x, create_graph=True)
        return with_gradients(slope.square().sum(), (x, state, list(cell.parameters())))

    got = penalty(Recurrent(cell, reverse=True)(x, state, **options)[0])
    assert_near(got, penalty(loop_alone(cell, x, state, reverse=True, **options)[0]), 1e-10)


def test_backward_twice():
    cell, x, state = problem()
    loss = Recurrent(cell)(x, state)[0].square().sum()
    assert torch.equal(*(torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in "12"))


def test_only_what_requires_a_gradient_gets_one():
    cell = Cell(lambda c, x, h: (x @ c.u + h @ c.w).tanh(), u=(4, 4), w=(4, 4), unused=(2,))
    cell.u.requires_grad = False
    Recurrent(cell)(torch.randn(3, 2, 4), torch.randn(2, 4))[0].sum().backward()
    assert (cell.u.grad, cell.unused.grad) == (None, None) and cell.w.grad.any()
    assert not Recurrent(cell.requires_grad_(False))(torch.randn(3, 2, 4), torch.randn(2, 4))[
        0
    ].requires_grad


def test_transforms():
    cell, x, state = problem()
    layer, reset = Recurrent(cell), torch.rand(6, 4) < 0.3
    run = lambda x: layer(x, state, lengths=LENGTHS, reset=reset)[0]  # noqa: E731
    assert_close(torch.func.vmap(run)(torch.stack([x, -x])), torch.stack([run(x), run(-x)]))
    (slope,) = torch.autograd.grad(run(x).sum(), x)
    assert_close(torch.func.grad(lambda x: run(x).sum())(x), slope)
    assert_close(torch.func.jvp(lambda x: run(x).sum(), (x,), (slope,))[1], slope.square().sum())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_noise_and_computed_weights(reentrant):
    cell = Cell(lambda c, x, h: nn.functional.dropout(x + h @ c.w.tanh(), 0.3).tanh(), w=(5, 5))
    x, h = cast((torch.randn(4, 3, 5), torch.randn(3, 5)), torch.float32)
    gradients = []
    for wrap in (
        lambda f, *args: checkpoint(f, *args, use_reentrant=reentrant),
        lambda f, *args: f(*args),
    ):
        torch.manual_seed(1)
        wrap(lambda x, h: Recurrent(cell)(x, h)[0], x, h).sum().backward()
        gradients.append(cell.w.grad)
        cell.zero_grad()
    assert torch.equal(*gradients)


def test_checkpointing_with_a_function_of_the_weights():
    class Binarised(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w):
            ctx.save_for_backward(w)
            return w.sign()

        @staticmethod
        def backward(ctx, grad):
            return grad * (ctx.saved_tensors[0].abs() < 0.5)

    cell = Cell(lambda c, x, h: (x + h @ Binarised.apply(c.w) / 4).tanh(), w=(5, 5))
    x, h = torch.randn(4, 3, 5), torch.randn(3, 5)
    got = checkpoint(Recurrent(cell), x, h, use_reentrant=False)
    assert_near(with_gradients(got, cell.w), with_gradients(loop(cell, x, h), cell.w), 1e-5)


def test_inference_mode_and_then_training():
    cell, x, state = problem("LTC")
    with torch.inference_mode():
        assert_near(Recurrent(cell)(x + 0, state), loop(cell, x, state), 1e-12)
    assert Recurrent(cell)(x, state)[0].requires_grad


def test_copies_and_pickles_hold_the_cell_alone():
    cell, x, state = problem()
    layer, file = Recurrent(cell, reverse=True), io.BytesIO()
    want = layer(x, state)
    assert list(layer.state_dict()) == [f"cell.{name}" for name in cell.state_dict()]
    torch.save(layer, file)
    file.seek(0)
    others = copy.deepcopy(layer), torch.load(file, weights_only=False)
    nn.init.zeros_(cell.mix.weight)
    for other in others:
        assert_close(other(x, state), want)


def test_distributed_data_parallel(tmp_path):
    cell, x, state = problem("LTC")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model = nn.parallel.DistributedDataParallel(Recurrent(cell))
        for _ in "12":
            model.zero_grad()
            model(x, state)[0].sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    want = torch.autograd.grad(loop(cell, x, state)[0].sum(), list(cell.parameters()))
    assert_near([each.grad for each in cell.parameters()], want, 1e-12)


def test_meta_tensors_and_flops():
    cell, x, state = problem("PlainLSTM", device="meta")
    with FlopCounterMode(display=False) as counter:
        y, _ = Recurrent(cell)(x, state)
    assert (y.shape, y.device.type) == ((6, 4, 8), "meta")
    assert counter.get_total_flops() == 2 * 6 * 4 * (5 + 8) * 32


def test_explain_places_each_line():
    def step(c, x, h):
        weight = c.w.tanh()
        drive = x @ c.u
        h = (drive + h @ weight).relu()
        return h @ c.v, h

    text = Recurrent(Cell(step, u=(3, 8), w=(8, 8), v=(8, 6))).explain(
        torch.ones(2, 1, 3), torch.ones(1, 8)
    )
    forward, backward = text.split("Backward")
    order = [
        "In PyTorch",
        "weight = c.w.tanh()",
        "Before the time",
        "drive = x @ c.u",
        "product 3 x 8",
    ]
    order += [
        "In the time loop",
        "product 8 x 8",
        "After the time",
        "return h @ c.v, h",
        "product 8 x 6",
    ]
    places = [forward.index(part) for part in order]
    assert places == sorted(places)
    assert f"test_layer.py:{step.__code__.co_firstlineno + 2}" in forward
    assert "weight gradient 8 x 8" in backward.split("After the time")[1]


@pytest.mark.parametrize(
    ("inputs", "state", "options", "message"),
    [
        (
            torch.ones(3),
            torch.ones(2, 4),
            {},
            r"inputs must have shape \[time, batch, ...\], got \[3\]",
        ),
        ([], torch.ones(2, 4), {}, "inputs must hold at least one tensor"),
        (torch.ones(3, 2, 4), None, {}, "state must hold at least one tensor, got None"),
        (torch.ones(3, 2, 4), (torch.ones(2, 4), 0), {}, r"state\[1\] must be a tensor, got int"),
        (
            torch.ones(3, 2, 4),
            {"h": torch.ones(1, 2, 4)},
            {},
            r"state\['h'\] must have shape \[2, ...\].*got \[1, 2, 4\]",
        ),
        (
            (torch.ones(3, 2, 4), torch.ones(2, 3)),
            torch.ones(2, 4),
            {},
            r"inputs\[1\] must start with the dims \[3, 2\]",
        ),
        (torch.ones(3, 2, 4), torch.ones(2, 4), {"lengths": [4, 1]}, r"lengths\[0\] must lie in"),
        (torch.ones(3, 2, 4), torch.ones(2, 4), {"reset": torch.ones(2, 3) > 0}, "reset must have"),
        (
            torch.ones(3, 2, 4),
            torch.ones(2, 4),
            {"reset_state": torch.ones(4)},
            r"reset_state must be torch.float32 \[2, 4\]",
        ),
        (torch.ones(3, 2, 5), torch.ones(2, 4), {}, "size of tensor a"),
    ],
)
def test_bad_arguments(inputs, state, options, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        Recurrent(Cell(lambda c, x, h: x + h))(inputs, state, **options)
