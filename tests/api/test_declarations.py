"""What the op rules derive from torch_ext.cells."""

import inspect
import re

import pytest
import torch
from cases import OPS
from layers import jagged, packed
from torch.utils.flop_counter import FlopCounterMode, flop_registry

import torch_ext
from torch_ext.cells import CELLS, OPERATORS
from torch_ext.cells.operator import LAYOUT


@pytest.mark.parametrize("name", OPS)
def test_every_op_describes_a_batch_alike(name):
    assert [*OPERATORS[name].Call()._asdict().items()][3:8] == [*LAYOUT.items()]


def flops(function, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        function(*args, **kwargs)
    return counter.get_total_flops()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_flops_of_a_gru(mode):
    layer, x = torch_ext.nn.GRU(3, 4), torch.ones(5, 2, 3)
    with mode():
        assert flops(layer, x) == 1680


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
@pytest.mark.parametrize("wants_input", [False, True])
def test_flops_of_training_are_those_of_torch_nn(cell, wants_input):
    options = {"num_layers": 2, "bidirectional": True, "dtype": torch.float64}
    options |= {"proj_size": 2} if "weight_hr" in cell.stems else {}
    ours, theirs = (getattr(nn, cell.module)(3, 4, **options) for nn in (torch_ext.nn, torch.nn))
    x = torch.ones(5, 2, 3, dtype=torch.float64, requires_grad=wants_input)

    def train(layer):
        state = torch.utils._pytree.tree_map(lambda t: t.detach().requires_grad_(), layer(x)[1])
        layer(x, state)[0].sum().backward()

    assert flops(train, ours) == flops(train, theirs)


def test_flops_count_live_steps_only():
    layer, x = torch_ext.nn.SVDF(3, 4, 5, rank=2, batch_first=True), torch.ones(2, 6, 3)
    want = 7 * 2 * 8 * (3 + 5)
    assert flops(layer, x, lengths=[6, 1]) == flops(layer, packed(x, [6, 1])) == want
    assert flops(layer, jagged(x, [6, 1])) == want


def test_every_op_has_a_flop_formula():
    ours = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("torch_ext:")]
    names = {name.partition("::")[2] for name in ours}
    without = {name for name in names if getattr(torch.ops.torch_ext, name) not in flop_registry}
    assert {"gru", "_lstm_backward", "_svdf_frozen", "mask_pack"} <= names - without
    # A stack and a stream decline a counted call, and the others set it up or work on shapes.
    assert not [n for n in without if not re.search("^_stack_|^_program_|_prepare$|_shape$", n)]
    assert flops(torch_ext.broadcast_to, torch.ones(1), [3]) == 0


@pytest.mark.parametrize("name", ["GRU", "LSTM", "RNN", "SVDF", "GRUCell", "LSTMCell", "RNNCell"])
def test_the_settings_are_the_constructors_arguments(name):
    kind = getattr(torch_ext.nn, name)
    arguments = inspect.signature(kind.__init__).parameters.values()
    want = [(a.name, ... if a.default is a.empty else a.default) for a in arguments]
    assert [*kind._SETTINGS.items()] == [p for p in want[1:] if p[0] not in ("device", "dtype")]
