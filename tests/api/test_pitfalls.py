"""Faults reported against other recurrent libraries, each with the right value."""

import pytest
import torch
from cases import OPS, make_case
from layers import FEATURES, every_op, floats, gru_weights, lstm_weights, make_layer, random
from torch.testing import assert_close

from torch_ext import Activation, LSTMWeights, gru, lstm, nn, svdf


def unit_gru(device, recurrence, bias, **options):
    """One step from h = 1, with every size 1."""
    zeros = torch.zeros(1, 3, 1, device=device)
    recurrence, bias = zeros.new_tensor(recurrence).view(1, 3, 1), zeros.new_tensor([bias])
    return gru(zeros[:, :1], zeros, recurrence, bias, zeros[:, :1] + 1, **options).single.item()


@pytest.mark.parametrize(("linear_before_reset", "want"), [(True, 0.880797), (False, 0.952574)])
def test_the_two_gru_variants(linear_before_reset, want, device):
    got = unit_gru(device, [0, 0, 1], [0, 0, 0, 0, 0, 1], linear_before_reset=linear_before_reset)
    assert got == pytest.approx(want, abs=1e-6)


@pytest.mark.parametrize(("clip", "want"), [(1, 0.731059), (None, 0.999955)])
def test_clip_is_honoured(clip, want, device):
    got = unit_gru(device, [0, 0, 0], [10, 0, 0, 0, 0, 0], clip=clip)
    assert got == pytest.approx(want, abs=1e-6)


@pytest.mark.parametrize("cell", [nn.GRU, nn.LSTM])
def test_the_reverse_pass_starts_at_the_last_real_step(cell, device):
    layer = cell(FEATURES, 4, reverse=True).to(device, torch.float64)
    x = random(5, 2, FEATURES, device=device)
    x.data[2:, 1] = torch.nan
    output = layer(x, lengths=[5, 2])[0]
    last, state = layer(x[1:2, 1])
    assert_close(output[:2, 1], torch.cat([layer(x[:1, 1], state)[0], last]))
    gradients = torch.autograd.grad(output.sum(), [x, *layer.parameters()])
    assert all(tensor.isfinite().all() for tensor in (output, *gradients))


@every_op
@pytest.mark.parametrize("grad_mode", [False, True])
def test_the_tail_is_zeroed(kind, grad_mode, device):
    layer, x = make_layer(kind, device), random(2, 6, FEATURES, device=device)
    poison = [torch.full((2, 6, 4), torch.nan, dtype=x.dtype, device=device) for _ in range(8)]
    del poison
    with torch.set_grad_enabled(grad_mode):
        output = layer(x, lengths=[2, 3])[0]
    assert output.shape == (2, 6, 4)
    assert not output[0, 2:].any() and not output[1, 3:].any()


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.parametrize("other", [3, 0])
def test_empty_rows_keep_their_state(kind, other, device):
    layer, x = make_layer(kind, device), random(2, 3, FEATURES, device=device)

    def halves(*shape):
        return x.new_full(shape, 0.5) if kind == "gru" else (x.new_full(shape, 0.5),) * 2

    output, *states = floats(layer(x, halves(1, 2, 4), lengths=[0, other]))
    assert not output[0].any() and all(state[:, 0].eq(0.5).all() for state in states)
    alone = floats(layer(x[1, :other], halves(1, 4)))
    assert_close([output[1, :other], *(state[:, 1] for state in states)], alone)


def test_a_refused_call_leaves_the_next_one_working(device):
    x, weights = random(3, 2, FEATURES, device=device), gru_weights(1, device=device)
    want = gru(x, *weights)
    for lengths in ([4, 2], [-1, 2]):
        with pytest.raises(RuntimeError, match=r"lengths\[0\] must lie in \[0, 3\]"):
            gru(x, *weights, sequence_lengths=lengths)
    with pytest.raises(ValueError, match="hidden_init must have shape"):
        gru(x, *weights, hidden_init=x.new_zeros(2, 2, 4))
    assert_close(gru(x, *weights), want, rtol=0, atol=0)


@pytest.mark.parametrize("steps", [3, 2])
@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("aux_weights", [None, FEATURES], ids=["parallel", "cross"])
def test_lstm_layouts_agree(steps, merge, aux_weights, device):
    x, aux = (random(steps, 3, FEATURES, device=device) for _ in range(2))
    weights = [lstm_weights(aux=aux_weights, device=device) for _ in range(2)]
    want = lstm(x, *weights, aux_input=aux, merge_outputs=merge)
    x, aux = (t.transpose(0, 1).contiguous() for t in (x, aux))
    got = lstm(x, *weights, aux_input=aux, merge_outputs=merge, batch_first=True)
    assert_close([t.transpose(0, 1) for t in floats(got.output)], floats(want.output))
    assert_close(got[1:], want[1:])


def test_svdf_rank_is_not_memory(device):
    x = torch.tensor([1.0, 0, 0, 0], device=device).view(4, 1, 1)
    weights = x.new_tensor([[1], [2]]), x.new_tensor([[1, 2, 3], [4, 5, 6]])
    assert svdf(x, *weights, rank=2).output.tolist() == [[[15]], [[12]], [[9]], [[0]]]
    state = None
    for frame, want in zip(x, (15, 12, 9, 0), strict=True):
        output, state = svdf(frame, *weights, state=state, rank=2)
        assert output.item() == want
    with pytest.raises(ValueError, match="rank must be at least 1, got 0"):
        svdf(x, *weights, rank=0)
    with pytest.raises(RuntimeError, match="divide the 2 filters, got 3"):
        svdf(x, *weights, rank=3)


def test_layer_norm_does_not_cancel(device):
    sums = (50000 + torch.arange(4.0, device=device)).repeat(4)[:, None]
    weights = LSTMWeights(sums, sums.new_zeros(16, 4), layer_norm=sums.new_ones(16))
    always_open = Activation("linear", 0, 1)
    output = lstm(sums.new_ones(1, 1, 1), weights, activations=[always_open, *["identity"] * 2])[0]
    assert output.flatten().tolist() == pytest.approx([-1.3416, -0.4472, 0.4472, 1.3416], abs=5e-5)


def native_and_reference(name, device):
    case = make_case(name, 1, steps=5, batch=3, sizes=(4, 7), plain=True).to(device, torch.float64)
    return case.variables, (case.native(), case.reference())


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(
    "loss",
    [
        lambda results: results[0].sum(),
        lambda results: results[0].transpose(0, 2)[::2, 1:].square().sum(),
        lambda results: results[-1].sum(),
    ],
    ids=["sum", "transposed slice", "final state"],
)
def test_strided_and_absent_gradients(name, loss, device):
    variables, pair = native_and_reference(name, device)
    assert_close(*(torch.autograd.grad(loss(r), variables, materialize_grads=True) for r in pair))


@every_op
def test_a_second_backward_is_identical(kind, device):
    layer, x = make_layer(kind, device), random(2, 6, FEATURES, device=device)
    loss, variables = layer(x)[0].square().sum(), [x, *layer.parameters()]
    first, second = (torch.autograd.grad(loss, variables, retain_graph=True) for _ in range(2))
    assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_gradient_penalty_in_eval_mode(name, device):
    theirs = getattr(torch.nn, name)(FEATURES, 4, 2, dropout=0.5).double().eval()
    ours = getattr(nn, name)(FEATURES, 4, 2, dropout=0.5).to(device, torch.float64).eval()
    ours.load_state_dict(theirs.state_dict())
    x = random(5, 2, FEATURES)

    def penalty_gradients(module, x):
        (slope,) = torch.autograd.grad(module(x)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *module.parameters()])

    got = penalty_gradients(ours, x.to(device))
    assert_close(got, penalty_gradients(theirs, x), check_device=False)
    assert all(gradient.any() for gradient in got)


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
@pytest.mark.parametrize("flushing", [False, True])
def test_vanishing_gradients_leave_the_floating_point_mode_alone(name, flushing, request):
    def flushed_share():
        """Of enough products that every thread of the pool takes some."""
        return (torch.full((1 << 18,), 1e-30) * 1e-10).view(torch.int32).eq(0).float().mean()

    theirs = getattr(torch.nn, name)(FEATURES, 16).double()
    ours = getattr(nn, name)(FEATURES, 16)
    ours.load_state_dict(theirs.state_dict())
    x = random(2000, 4, FEATURES)
    want = torch.autograd.grad(theirs(x)[0][-1].sum(), [x, *theirs.parameters()])

    flushed_share()  # a pool started later would inherit the mode for good
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    torch.set_flush_denormal(flushing)
    before = flushed_share()
    got = torch.autograd.grad(ours(x.float())[0][-1].sum(), [x, *ours.parameters()])
    assert flushed_share() == before
    assert_close([g.float() for g in got], [g.float() for g in want])


@pytest.mark.parametrize("cell", [nn.GRU, nn.LSTM])
def test_vanishing_gradients_skip_the_slow_subnormal_range(cell):
    x = torch.randn(2000, 4, FEATURES, requires_grad=True)
    (slope,) = torch.autograd.grad(cell(FEATURES, 32)(x)[0][-1].sum(), x)
    assert not slope[0].any()
    assert torch.finfo().tiny <= slope[slope != 0].abs().min() < 1e-35


@every_op
def test_bfloat16_input_with_float32_parameters_under_autocast(kind, device):
    layer = make_layer(kind, device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        output = layer(random(2, 6, FEATURES, device=device, dtype=torch.bfloat16))[0]
    output.sum().backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in layer.parameters())
