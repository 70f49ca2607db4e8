"""The modules for one step, against torch.nn's and against our modules for sequences."""

import pickle
from functools import partial

import pytest
import torch
from layers import FEATURES, floats, loss_of, make_layer, random, with_gradients
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import FlopCounterMode

import torch_ext
from torch_ext.cells import CELLS

every_cell = pytest.mark.parametrize("name", [f"{cell.module}Cell" for cell in CELLS.values()])


def make_pair(name, device="cpu", **options):
    pair = []
    for library in (torch_ext.nn, torch.nn):
        torch.manual_seed(1)
        pair.append(getattr(library, name)(3, 5, **options, device=device, dtype=torch.float64))
    return pair


def decode(cell, frames, state=None):
    return [state := cell(frame, state) for frame in frames]


@every_cell
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("batch", [(2,), (), (0,)], ids=str)
def test_a_decoder_loop_equals_torch_nn(name, bias, batch, device):
    pair, x = make_pair(name, device, bias=bias), random(3, *batch, 3, device=device)
    assert repr(pair[0]) == repr(pair[1])
    assert_close(*(dict(cell.named_parameters()) for cell in pair), rtol=0, atol=0)
    assert (pair[0].bias_hh is None) == (not bias)
    assert_close(*(with_gradients(decode(cell, x), x, cell) for cell in pair))
    with torch.inference_mode():
        assert_close(*(decode(cell, x) for cell in pair))


@pytest.mark.parametrize("kind", ["gru-options", "lstm-options"])
def test_options_mean_what_they_do_for_a_sequence(kind, device):
    model = make_layer(kind)
    make = getattr(torch_ext.nn, f"{type(model).__name__}Cell")
    settings = {name: getattr(model, name) for name in make._SETTINGS}
    cell, layer = (each(**settings).to(device, torch.float64) for each in (make, type(model)))
    layer.load_state_dict({f"{name}_l0": value for name, value in cell.state_dict().items()})
    x = random(4, 2, FEATURES, device=device)
    final = tree_map(lambda state: state[0], layer(x)[1])
    assert_close(with_gradients(decode(cell, x)[-1], x, cell), with_gradients(final, x, layer))


@every_cell
def test_second_derivatives_and_changes_in_place(name, device):
    x = random(3, 2, 3, device=device)

    def second(cell):
        state = tree_map(
            lambda part: part.clone().mul_(2) if cell is theirs else part.mul_(2), cell(x[0])
        )
        first = torch.autograd.grad(loss_of(decode(cell, x, state)), x, create_graph=True)
        return with_gradients(first, x, cell)

    ours, theirs = make_pair(name, device)
    assert_close(second(ours), second(theirs))


@every_cell
def test_compile_vmap_autocast_and_pickle(name, device, fresh_compiler):
    cell, x = make_pair(name, device)[0], random(2, 4, 3, device=device)
    want = with_gradients(decode(cell, x), x, cell)
    compiled = torch.compile(cell, fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(decode(compiled, x), x, cell, retain_graph=False), want)
    assert_close(torch.func.vmap(cell)(x[0]), cell(x[0]))
    assert_close(pickle.loads(pickle.dumps(cell))(x[0]), cell(x[0]))
    with torch.autocast(device.type, torch.bfloat16):
        mixed = floats(cell.float()(x[0].bfloat16()))
    assert_close(mixed, floats(cell(x[0].float())), rtol=0, atol=0.02)


@every_cell
def test_convert_swaps_it(name):
    theirs, x = make_pair(name, bias=False)[1], random(2, 2, 3)
    ours = torch_ext.convert(theirs)
    assert type(ours) is getattr(torch_ext.nn, name) and ours.weight_hh is theirs.weight_hh
    assert_close(decode(ours, x), decode(theirs, x))


@every_cell
@pytest.mark.parametrize("device_type", ["cpu", "meta"])
def test_flops_and_meta_tensors(name, device_type):
    x, counts = random(2, 4, 3).to(device_type), []
    for cell in make_pair(name, device_type):
        with FlopCounterMode(display=False) as counter:
            shapes = [t.shape for t in with_gradients(decode(cell, x, cell(x[0])), x, cell)]
        counts.append((shapes, counter.get_total_flops()))
    (ours, our_flops), (theirs, their_flops) = counts
    assert ours == theirs
    # torch.nn has no gradient to form for the first, zero state.
    assert our_flops == their_flops + 2 * 4 * cell.weight_hh.numel()


@every_cell
def test_mapped_gradients_of_an_eager_step(name):
    x, jacobians = random(2, 3), []
    for cell in make_pair(name):
        h = floats(cell(x))[0]
        pull = partial(torch.autograd.grad, h, x, retain_graph=True)
        jacobians.append(torch.func.vmap(pull)(torch.eye(10, dtype=h.dtype).view(10, 2, 5)))
    assert_close(*jacobians)


@pytest.mark.parametrize("name", ["RNN", "RNNCell"])
def test_a_call_follows_changed_settings(name):
    layer, x = getattr(torch_ext.nn, name)(3, 5), torch.randn(*[4] * (name == "RNN"), 2, 3)

    def is_as_if_new():
        new = type(layer)(3, 5, clip=layer.clip, activations=layer.activations)
        new.load_state_dict(layer.state_dict())
        assert_close([layer(x), pickle.loads(pickle.dumps(layer))(x)], [new(x)] * 2)

    is_as_if_new()
    layer.clip = 0.1
    is_as_if_new()
    layer.activations = ["elu"]
    is_as_if_new()
    layer.activations[0] = "sigmoid"
    is_as_if_new()
