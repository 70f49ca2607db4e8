"""Settings at the ends of a number type's range, and the rarer dtypes."""

import pytest
import torch
from layers import FEATURES
from torch.testing import assert_close

import torch_ext
from torch_ext import Activation, nn, reference

X = torch.randn(3, 2, FEATURES)
every_tiny = pytest.mark.parametrize(
    ("tiny", "dtype"), [(1e-40, torch.float32), (1e-50, torch.float32), (5e-324, torch.float64)]
)


def every_route(layer, x):
    """The output from the kernels, with and without a gradient, the reference and a frozen copy."""
    name, options = layer._cell.name, layer._options()
    weights, states = layer._weights(layer._layer_names[0]), [None] * len(layer._cell.states)
    with torch.no_grad():
        results = [layer(x), getattr(reference, name)(x, weights, states, **options)]
    if x.is_cpu and x.dtype == torch.float32:
        results.append(torch_ext.freeze(layer)(x))
    return [result[0] for result in (layer(x), *results)]


@every_tiny
@pytest.mark.parametrize("option", ["clip", "cell_clip", "proj_clip"])
def test_a_tiny_clip_still_clips(option, tiny, dtype, device):
    layer = nn.LSTM(FEATURES, 4, proj_size=2, **{option: tiny}).to(device, dtype)
    assert all(output.abs().max() < 1e-30 for output in every_route(layer, X.to(device, dtype)))


@every_tiny
@pytest.mark.parametrize("name", ["GRU", "RNN"])
def test_in_the_other_cells_too(name, tiny, dtype, device):
    layer = getattr(nn, name)(FEATURES, 4, clip=tiny).to(device, dtype)
    assert all(output.abs().max() < 1e-30 for output in every_route(layer, X.to(device, dtype)))


@every_tiny
@pytest.mark.parametrize("form", [True, "ba"])
def test_a_tiny_epsilon_is_not_zero(form, tiny, dtype, device):
    layer = nn.LSTM(FEATURES, 4, bias=False, layer_norm=form, layer_norm_eps=tiny).to(device, dtype)
    assert not any(output.any() for output in every_route(layer, 0 * X.to(device, dtype)))


@every_tiny
def test_a_tiny_alpha_is_not_divided_by(tiny, dtype, device):
    layer = nn.RNN(FEATURES, 4, activations=[Activation("celu", tiny)]).to(device, dtype)
    relu = nn.RNN(FEATURES, 4, nonlinearity="relu").to(device, dtype)
    relu.load_state_dict(layer.state_dict())
    x = X.to(device, dtype)
    for output in every_route(layer, x):
        assert_close(output, relu(x)[0])


@pytest.mark.parametrize("huge", [1e300, torch.inf])
def test_a_huge_clip_is_none(huge, device):
    plain = nn.LSTM(FEATURES, 4, proj_size=2).to(device)
    layer = nn.LSTM(FEATURES, 4, proj_size=2, clip=huge, cell_clip=huge, proj_clip=huge).to(device)
    layer.load_state_dict(plain.state_dict())
    for output in every_route(layer, X.to(device)):
        assert_close(output, plain(X.to(device))[0])


DTYPES = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}


@pytest.mark.parametrize(
    "dtype", sorted((d for d in DTYPES if ".q" not in str(d)), key=str), ids=str
)
def test_every_dtype_moves_bit_for_bit(dtype, device):
    limit = 2 if dtype == torch.bool else 256
    bits = torch.randint(limit, (2, 3, 16), dtype=torch.uint8, device=device)
    mask = torch.tensor([[1, 0, 1], [0, 1, 0]], device=device).bool()
    wider = torch_ext.broadcast_to(bits[:1].view(dtype), [4, -1, -1])
    assert wider.dtype == dtype and wider.view(torch.uint8).equal(bits[:1].expand(4, 3, 16))
    nested = torch_ext.nested_tensor_from_tensor_mask(bits.view(dtype), mask)
    assert nested.dtype == dtype and nested.values().view(torch.uint8).equal(bits[mask])
    assert torch_ext.unmask(nested, mask).view(torch.uint8)[mask].equal(bits[mask])
    padded, live = torch_ext.to_tensor_mask(nested)
    assert padded.view(torch.uint8)[live].equal(bits[mask])
