"""Higher derivatives and torch.func's transforms."""

import pytest
import torch
from cases import FORMS, OPS, make_case
from layers import (
    FEATURES,
    every_layer,
    every_op,
    floats,
    jagged,
    loss_of,
    make_layer,
    packed,
    random,
    to_padded,
)
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import FlopCounterMode

import torch_ext

LENGTHS = [4, 0, 2]


def stack(results):
    return tree_map(lambda *parts: torch.stack(parts), *results)


def flat(results):
    return torch.cat([t.flatten() for t in floats(results)])


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("seed", range(len(FORMS)), ids=FORMS)
def test_gradgradcheck_of_the_ops(name, seed, device):
    case = make_case(name, seed, sizes=(3,), steps=3, batch=2).to(device, torch.float64)

    def run(*variables):
        return tuple(case.with_variables(variables).native())

    assert torch.autograd.gradgradcheck(run, case.variables, fast_mode=True)


@every_op
def test_second_derivative_of_packed_input(kind, device):
    layer, x = make_layer(kind, device), random(3, 4, FEATURES, device=device)

    def second(state):
        (first,) = torch.autograd.grad(loss_of(state), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [*layer.parameters()], allow_unused=True)

    assert_close(second(layer(packed(x, [2, 4, 1]))[1]), second(layer(x, lengths=[2, 4, 1])[1]))


@every_op
def test_second_derivative_through_a_jagged_result(kind, device):
    layers = [make_layer(kind, device), torch_ext.nn.GRU(4, 2, batch_first=True)]
    layers = torch.nn.ModuleList(layers).to(device, torch.float64)
    x, lengths = random(3, 4, FEATURES, device=device).detach(), [2, 4, 1]

    def second(output):
        parameters = [*layers.parameters()]
        first = torch.autograd.grad(output.square().sum(), parameters, create_graph=True)
        return torch.autograd.grad(loss_of(first), parameters)

    nested = layers[1](layers[0](jagged(x, lengths))[0])[0]
    padded = layers[1](layers[0](x, lengths=lengths)[0], lengths=lengths)[0]
    assert_close(second(nested.values()), second(padded))


@every_op
@pytest.mark.parametrize("form", ["lengths", "jagged", "packed"])
def test_second_derivatives_cost_what_the_live_steps_do(kind, form):
    layer = make_layer(kind)

    def flops(lengths):
        x = random(len(lengths), 16, FEATURES).detach()
        forms = {"jagged": jagged, "packed": packed}
        results = layer(forms[form](x, lengths)) if form in forms else layer(x, lengths=lengths)
        first = torch.autograd.grad(loss_of(results[1]), [*layer.parameters()], create_graph=True)
        with FlopCounterMode(display=False) as counter:
            loss_of(first).backward()
        return counter.get_total_flops()

    assert 0 < flops([16] + [1] * 48) <= 2 * flops([16] * 4)


@every_op
def test_second_derivative_with_mapped_lengths(kind, device):
    layer, xs = make_layer(kind, device), random(3, 1, 4, FEATURES, device=device)
    lengths = torch.tensor(LENGTHS, device=device)[:, None]

    def penalty(x, lengths):
        return func.grad(lambda x: loss_of(layer(x, lengths=lengths)))(x).square().sum()

    second = func.grad(penalty)
    assert_close(func.vmap(second)(xs, lengths), stack(map(second, xs, lengths)))


@every_op
def test_third_derivative(kind, device):
    layer = make_layer(kind, device)

    def gradient(x):
        return torch.autograd.grad(loss_of(layer(x)), x, create_graph=True)

    x = random(1, 2, FEATURES, device=device)
    assert torch.autograd.gradgradcheck(gradient, [x], fast_mode=True)


@every_op
@pytest.mark.parametrize(("batch", "steps"), [(2, 0), (0, 3)])
def test_second_derivative_of_an_empty_batch(kind, batch, steps, device):
    layer, x = make_layer(kind, device), random(batch, steps, FEATURES, device=device)
    parameters = list(layer.parameters())
    first = torch.autograd.grad(loss_of(layer(x)), parameters, create_graph=True)
    second = torch.autograd.grad(loss_of(first), parameters, materialize_grads=True)
    assert not flat(second).any()


@every_layer
def test_func_grad(kind, device):
    layer, x = make_layer(kind, device), random(3, 4, FEATURES, device=device)
    parameters = dict(layer.named_parameters())

    def loss(parameters, x):
        return loss_of(func.functional_call(layer, parameters, x, {"lengths": LENGTHS}))

    want = torch.autograd.grad(loss(parameters, x), [*parameters.values(), x])
    assert_close(floats(func.grad(loss, (0, 1))(parameters, x)), want)


@every_op
def test_func_grad_of_packed_input(kind, device):
    layer, x = make_layer(kind, device), random(3, 4, FEATURES, device=device)
    sequences, parameters = packed(x, [2, 4, 1]), dict(layer.named_parameters())

    def loss(parameters):
        return loss_of(func.functional_call(layer, parameters, (sequences,)))

    want = torch.autograd.grad(loss(parameters), list(parameters.values()))
    assert_close(floats(func.grad(loss)(parameters)), want)


@every_layer
@pytest.mark.parametrize("grad_mode", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_vmap_over_inputs_lengths_and_states(kind, grad_mode, batch_first, device):
    layer, xs = make_layer(kind, device), random(3, 3, 5, FEATURES, device=device)
    layer.batch_first = batch_first
    lengths = torch.randint(4, (5, 3), device=device)
    states = [layer(x)[1] for x in xs.unbind(2)]

    def run(x, lengths, state):
        return layer(x, state, lengths=lengths)

    with torch.set_grad_enabled(grad_mode):
        want = stack(map(run, xs.unbind(2), lengths, states))
        got = func.vmap(run, (2, 0, 0))(xs, lengths, stack(states))
        assert_close(got, want)
        shared = func.vmap(run, (None, 0, None))(xs[:, :, 0], lengths, states[0])
        assert_close(shared, stack(run(xs[:, :, 0], own, states[0]) for own in lengths))
    if grad_mode:
        variables = [xs, *layer.parameters()]
        assert_close(
            *(torch.autograd.grad(loss_of(r), variables, retain_graph=True) for r in (got, want))
        )


@every_op
def test_vmap_over_an_ensemble(kind, device):
    layers = [make_layer(kind, device) for _ in range(3)]
    x = random(2, 4, FEATURES, device=device)
    parameters, _ = func.stack_module_state(layers)
    got = func.vmap(lambda own: func.functional_call(layers[0], own, x))(parameters)
    assert_close(got, stack(layer(x) for layer in layers))


@every_layer
def test_per_sample_gradients(kind, device):
    layer, xs = make_layer(kind, device), random(3, 4, FEATURES, device=device)
    parameters, lengths = dict(layer.named_parameters()), torch.tensor(LENGTHS, device=device)

    def loss(parameters, x, length):
        return loss_of(func.functional_call(layer, parameters, x, {"lengths": length[None]}))

    want = stack(
        torch.autograd.grad(loss(parameters, *sample), list(parameters.values()))
        for sample in zip(xs, lengths, strict=True)
    )
    assert_close(floats(func.vmap(func.grad(loss), (None, 0, 0))(parameters, xs, lengths)), want)


@every_op
def test_jacobians(kind, device):
    layer, x = make_layer(kind, device), random(2, 3, FEATURES, device=device)

    def run(x):
        return flat(layer(x, lengths=[3, 2]))

    want = torch.autograd.functional.jacobian(run, x)
    assert_close(func.jacrev(run)(x), want)
    with torch.no_grad():
        assert_close(func.jacrev(run)(x), want)


@every_op
def test_hessian_by_reverse_mode(kind, device):
    layer, x = make_layer(kind, device), random(1, 2, FEATURES, device=device)

    def loss(x):
        return loss_of(layer(x))

    assert_close(func.jacrev(func.jacrev(loss))(x), torch.autograd.functional.hessian(loss, x))


@pytest.mark.parametrize("name", OPS)
def test_transforms_of_the_op_itself(name, device):
    """An exported program calls the op, with none of our Python in front of it."""
    case = make_case(name, 1, sizes=(3,), steps=3, batch=2).to(device, torch.float64)
    x, *rest = case.args

    def loss(x):
        return loss_of(case.op(x, *rest))

    xs = torch.stack([x, -x])
    assert_close(func.vmap(loss)(xs), stack(map(loss, xs)))
    assert_close(func.grad(loss)(x), torch.autograd.grad(loss(x), x)[0])


@every_op
@pytest.mark.parametrize("grad_mode", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_forward_mode_is_refused(kind, grad_mode, autocast, device):
    layer = make_layer(kind, device).requires_grad_(False)
    x = random(2, 3, FEATURES, device=device).detach()
    refused = pytest.raises(NotImplementedError, match="no forward-mode derivative")
    with torch.set_grad_enabled(grad_mode), torch.autocast(device.type, enabled=autocast):
        with refused:
            func.jvp(layer, (x,), (x,))
        with refused:
            func.jacfwd(layer)(x)
        with refused:
            func.hessian(lambda x: loss_of(layer(x)))(x)
        with refused, forward_ad.dual_level():
            layer(forward_ad.make_dual(x, x))


@every_op
def test_forward_mode_through_the_backward_pass_is_refused(kind, device):
    x = random(2, 3, FEATURES, device=device)
    output = make_layer(kind, device)(x)[0]
    with pytest.raises(NotImplementedError, match="no forward-mode"), forward_ad.dual_level():
        torch.autograd.grad(output, x, forward_ad.make_dual(output.detach(), output.detach()))


@every_op
def test_forward_mode_elsewhere_in_the_model_is_allowed(kind, device):
    layer, x = make_layer(kind, device), random(2, 3, FEATURES, device=device)
    one = torch.ones((), dtype=x.dtype, device=device)
    _, tangent = func.jvp(lambda scale: scale * to_padded(layer(x)[0], 3), (one,), (one,))
    assert_close(tangent, layer(x)[0])
