"""Tensors whose memory does not hold their values, as each argument of each public entry."""

import pytest
import torch
from layers import FEATURES, floats, gru_weights, loss_of, make_layer, packed, random
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_unflatten

import torch_ext
from torch_ext import LSTMWeights, nn, nnapi
from torch_ext.cells import CELLS

X, LENGTHS = torch.randn(2, 4, FEATURES), torch.tensor([4, 2])
MASK = torch.arange(4) < LENGTHS[:, None]
OFFSETS, PACKED = torch.tensor([0, 4, 6]), packed(X, [2, 4])


def tensors(*shapes):
    return [torch.randn(shape) / 2 for shape in shapes]


def module_entry(layer, x, form=lambda x: x, **named):
    def call(parameters, x, state, named):
        return torch.func.functional_call(layer, parameters, (form(x), state), named)

    result = layer(form(x))
    state = result if "Cell" in type(layer).__name__ else result[1]
    return call, (dict(layer.named_parameters()), x, state, named)


def lstm(x, aux, weights, state):
    both = [LSTMWeights(*weights)] * 2
    return torch_ext.lstm(x, *both, forward_state=state, backward_state=state, aux_input=aux)


def nnapi_lstm(x, input, recurrent, bias, state):
    cell = [*[input] * 4, *[recurrent] * 4, *[None] * 3, *[bias] * 4, None, None]
    operands = [x, *cell, *cell, *[state] * 4, *[None] * 9, 4, 0.0, 0.0, True, False, *[None] * 8]
    return nnapi.bidirectional_sequence_lstm(operands, 5)


def nested(values):
    return torch.nested.nested_tensor_from_jagged(values, OFFSETS)


SVDF = tensors((4, FEATURES), (4, 2), (4,), (2, 8))
LSTM = tensors((16, FEATURES), (16, 2), (16,), (12,), (2, 4), (2,), (16,), (16, FEATURES))
ENTRIES = {
    "gru": (torch_ext.gru, (X, *gru_weights(1, dtype=torch.float32), *tensors((1, 4, 4)))),
    "lstm": (lstm, (X, X, LSTM, tensors((4, 2), (4, 4)))),
    "svdf": (torch_ext.svdf, (X[:, 0], *SVDF)),
    "nnapi.lstm": (nnapi_lstm, (X, *tensors((4, FEATURES), (4, 4), (4,), (2, 4)))),
    "nnapi.svdf": (lambda *operands: nnapi.svdf([*operands, 1, 0]), (X[:, 0], *SVDF)),
    "mask": (torch_ext.nested_tensor_from_tensor_mask, (X, MASK)),
    "float mask": (torch_ext.nested_tensor_from_tensor_mask, (X, MASK.float())),
    "row mask": (lambda *both: torch_ext.nested_tensor_from_tensor_mask(*both, 0), (X, MASK[:, 0])),
    "unmask": (lambda values, mask: torch_ext.unmask(nested(values), mask), (X[MASK], MASK)),
    "to_tensor_mask": (lambda values: torch_ext.to_tensor_mask(nested(values)), (X[MASK],)),
    "broadcast_to": (torch_ext.broadcast_to, (X[:1], torch.tensor([2, 4, 1]))),
    "nn.SVDF": module_entry(make_layer("svdf").float(), X, lengths=LENGTHS),
    "nn.LSTM, packed": module_entry(
        nn.LSTM(FEATURES, 4), PACKED.data, lambda rows: PACKED._replace(data=rows)
    ),
    "nn.GRU, jagged": module_entry(nn.GRU(FEATURES, 4), X[MASK], nested),
}
for name in (cell.module for cell in CELLS.values()):
    stack = getattr(nn, name)(FEATURES, 4, 2, batch_first=True)
    ENTRIES[f"nn.{name}"] = module_entry(stack, X, lengths=LENGTHS.float(), reset=~MASK)
    ENTRIES[f"nn.{name}Cell"] = module_entry(getattr(nn, f"{name}Cell")(FEATURES, 4), X[0])
every_entry = pytest.mark.parametrize("name", ENTRIES)


def calls(name, spoil):
    """For each tensor argument, that tensor and the call with `spoil` of it in its place."""
    function, args = ENTRIES[name]
    leaves, structure = tree_flatten(args)
    for index, leaf in enumerate(leaves):

        def call(value, index=index):
            own = [*leaves[:index], value, *leaves[index + 1 :]]
            return function(*tree_unflatten(own, structure))

        if (spoiled := spoil(leaf.detach())) is not None:
            yield spoiled, call


def negative_view(tensor):
    return None if tensor.dtype == torch.bool else torch._neg_view(-tensor)


def zero_tensor(tensor):
    return torch._efficientzerotensor(tensor.shape) if tensor.is_floating_point() else None


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


@every_entry
@pytest.mark.parametrize("spoil", [negative_view, zero_tensor])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_it_is_read_as_its_values(name, spoil, mode):
    for spoiled, call in calls(name, spoil):
        plain = torch.empty_like(spoiled).copy_(spoiled)
        with mode():
            assert_close(floats(call(spoiled)), floats(call(plain)))


@every_entry
@pytest.mark.parametrize("autocast", [False, True])
def test_freed_storage_is_refused(name, autocast):
    def spoil(tensor):
        return freed(tensor.bfloat16() if autocast and tensor.is_floating_point() else tensor)

    for spoiled, call in calls(name, spoil):
        refused = pytest.raises(
            (RuntimeError, ValueError), match="storage|not allocated|must be .*float"
        )
        with torch.autocast("cpu", enabled=autocast), refused:
            call(spoiled)


@pytest.mark.parametrize("kind", ["gru", "lstm", "svdf"])
def test_as_a_gradient(kind):
    layer, x = make_layer(kind), random(2, 4, FEATURES)
    for result in floats(layer(x)):

        def pull(grad, result=result):
            return torch.autograd.grad(result, [x, *layer.parameters()], grad, retain_graph=True)

        grad = torch.randn_like(result)
        assert_close(pull(negative_view(grad)), pull(grad))
        assert_close(pull(torch._efficientzerotensor(grad.shape, dtype=x.dtype)), pull(0 * grad))
        with pytest.raises(RuntimeError, match="storage"):
            pull(freed(grad))


def test_a_conjugate_view_moves_as_its_values():
    x = torch.randn(2, 4, dtype=torch.complex64).conj()
    assert_close(torch_ext.broadcast_to(x, [3, 2, 4]), x.expand(3, 2, 4))
    assert_close(torch_ext.nested_tensor_from_tensor_mask(x, MASK).values(), x[MASK])


@pytest.mark.parametrize("name", [cell.module for cell in CELLS.values()])
def test_the_zero_tensor_of_a_second_derivative(name):
    """The derivative of abs has one for its own."""
    ours = getattr(nn, name)(FEATURES, 4, 2).double()
    theirs = getattr(torch.nn, name)(FEATURES, 4, 2).double()
    theirs.load_state_dict(ours.state_dict())

    def second(layer):
        loss, parameters = floats(layer(X.double())[1])[0].abs().sum(), list(layer.parameters())
        first = torch.autograd.grad(loss, parameters, create_graph=True)
        return torch.autograd.grad(loss_of(first), parameters)

    assert_close(second(ours), second(theirs))
