"""Frozen Linears and one-step cells."""

import copy
import pickle

import pytest
import torch
from torch.nn import Linear, Sequential
from torch.nn.utils import parametrizations, prune

from torch_ext import freeze, nn
from torch_ext.frozen import FrozenLayer

ERRORS = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.int8: 3e-2}
every_dtype = pytest.mark.parametrize("dtype", ERRORS, ids=str)
CELLS = {
    "gru": (lambda: torch.nn.GRUCell(5, 19), 1),
    "lstm": (lambda: torch.nn.LSTMCell(5, 19, bias=False), 2),
    "rnn": (lambda: torch.nn.RNNCell(5, 19, nonlinearity="relu"), 1),
    "options": (lambda: nn.LSTMCell(5, 19, layer_norm="ba", zoneout=0.2), 2),
}


def assert_near(got, want, dtype=torch.float32):
    got, want = (torch.cat(each) if isinstance(each, tuple) else each for each in (got, want))
    assert got.shape == want.shape
    assert (got - want).norm() <= ERRORS[dtype] * want.norm()


def size_of(model):
    return sum(each.nbytes for each in model.state_dict().values())


@every_dtype
@pytest.mark.parametrize("kind", CELLS)
def test_a_cell_is_the_model_s(kind, dtype):
    cell, x = CELLS[kind][0](), torch.randn(3, 5)
    frozen = freeze(cell, dtype)
    state = tuple(torch.rand(CELLS[kind][1], 3, 19))
    state, row = (state, (state[0][0], state[1][0])) if len(state) > 1 else (state[0], state[0][0])
    assert isinstance(frozen, FrozenLayer)
    for arguments in [(x,), (x, state), (x[0],), (x[0], row), (x[:0],)]:
        assert_near(frozen(*arguments), cell.eval()(*arguments), dtype)
    again = pickle.loads(pickle.dumps(frozen))
    torch.testing.assert_close(again(x, state), frozen(x, state), rtol=0, atol=0)


def test_a_cell_shrinks_and_refuses_what_a_layer_does():
    cell = torch.nn.LSTMCell(256, 256)
    frozen = freeze(cell, torch.int8)
    assert size_of(frozen) < 0.27 * size_of(cell)
    with pytest.raises(RuntimeError, match="cannot be written"):
        frozen.weight_hh.zero_()
    with pytest.raises(RuntimeError, match="no gradient"):
        frozen(torch.randn(1, 256, requires_grad=True))
    with pytest.raises(RuntimeError, match="must have 256 features"):
        frozen(torch.randn(1, 255))


@every_dtype
@pytest.mark.parametrize("shape", [(), (0,), (1,), (3, 2), (300,)], ids=str)
@pytest.mark.parametrize("sizes", [(7, 1, True), (33, 50, False), (700, 600, True)], ids=str)
def test_a_linear_is_the_model_s(dtype, shape, sizes):
    linear, x = Linear(*sizes), torch.rand(*shape, 2 * sizes[0])[..., ::2]
    torch.nn.init.uniform_(linear.weight, -0.5, 1)
    frozen = freeze(linear, linear=dtype)
    assert frozen.frozen_dtype == dtype
    assert_near(frozen(x), linear(x), dtype)


def test_linears_stay_float32_with_their_state_dict():
    model = Sequential(Linear(5, 6), nn.GRUCell(6, 6), parametrizations.weight_norm(Linear(6, 2)))
    frozen = freeze(model, torch.int8)
    theirs = {key: value for key, value in model.state_dict().items() if key[0] != "1"}
    ours = {key: value.clone() for key, value in frozen.state_dict().items() if key[0] != "1"}
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert type(freeze(model, linear=None)[0]) is Linear
    with pytest.raises(ValueError, match="linear must be one of"):
        freeze(model, linear=torch.float16)


def test_narrow_linears_shrink_and_load():
    def make():
        pruned = prune.l1_unstructured(Linear(256, 256), "weight", 0.5)
        return Sequential(pruned, parametrizations.weight_norm(Linear(256, 256)))

    model, x = make(), torch.randn(4, 256)
    frozen, other = (freeze(each, linear=torch.int8) for each in (model, make()))
    assert size_of(frozen) < 0.27 * 2 * 4 * 256**2
    assert_near(frozen(x), model(x), torch.int8)
    other.load_state_dict(frozen.state_dict())
    assert torch.equal(other(x), frozen(x)) and torch.equal(copy.deepcopy(frozen)(x), frozen(x))


class Reads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(11, 16), Linear(16, 11)
        self.head.weight = self.embedding.weight
        self.block = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.square = Linear(16, 16)

    def forward(self, tokens):
        x = self.square(self.block(self.embedding(tokens)))
        return self.head(x @ self.square.weight + self.square.bias)


@every_dtype
def test_other_code_may_read_a_linear_s_weight(dtype):
    model, tokens = Reads(), torch.randint(11, (2, 5))
    frozen = freeze(model, linear=dtype)
    assert frozen.head.weight is frozen.embedding.weight
    assert isinstance(frozen.square, FrozenLayer)
    assert_near(frozen(tokens), model.eval()(tokens), dtype)


def test_a_linear_takes_whatever_torch_s_does():
    linear, x = Linear(5, 6), torch.randn(4, 5)
    frozen = freeze(linear)
    jagged = torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged)
    assert_near(frozen(jagged).values(), linear(x))
    assert_near(torch.vmap(frozen)(x), linear(x))
    assert_near(torch.func.jacrev(frozen)(x[0]), linear.weight)
    with torch.autocast("cpu"):
        assert torch.equal(frozen(x), linear(x))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        frozen(x[:, :4])
    with pytest.raises(RuntimeError, match="cannot be written"):
        frozen.weight.data.zero_()


def test_they_compile_and_export(fresh_compiler):
    model = Sequential(Linear(5, 6), torch.nn.GRUCell(6, 7))
    frozen, x = freeze(model, torch.int8, linear=torch.bfloat16), torch.randn(3, 5)
    assert torch.equal(torch.compile(frozen, fullgraph=True, backend="aot_eager")(x), frozen(x))
    program = torch.export.export(frozen, (x,))
    assert "_linear_frozen" in str(program.graph)
    assert torch.equal(program.module()(x), frozen(x))
    with pytest.raises(RuntimeError, match="no gradient"):
        program.module()(x.requires_grad_()).sum().backward()


def test_the_linear_op_checks_its_weight():
    frozen, op = freeze(Linear(5, 6)), torch.ops.torch_ext._linear_frozen
    for rows, features, bias in [(17, 5, None), (6, 6, None), (6, 5, torch.zeros(5))]:
        with pytest.raises(RuntimeError, match="must have shape"):
            op(0, rows, torch.zeros(2, features), frozen.packed_weight, bias)
