"""Other libraries' cells, unchanged behind a step that adapts their signature."""

from types import SimpleNamespace

import pytest
import snntorch as snn
import torch
from ncps.torch import CfCCell, LTCCell, WiredCfCCell
from ncps.wirings import AutoNCP, FullyConnected
from neuralhydrology.modelzoo import customlstm, ealstm, mclstm
from snntorch import surrogate
from steps import TOLERANCES, Cell, assert_near, loop, with_gradients
from torch import nn

from torch_ext.nn import Recurrent, StepError

STEPS, BATCH, FEATURES, SIZE = 12, 4, 5, 8
CONFIG = SimpleNamespace(hidden_size=SIZE, initial_forget_bias=1.0)


def frames(*shape, dtype=torch.float64):
    return torch.randn(STEPS, BATCH, *shape, dtype=dtype, requires_grad=True)


def states(count, dtype=torch.float64):
    return tuple(torch.rand(BATCH, SIZE, dtype=dtype) for _ in range(count))


def assert_equals_loop(cell, inputs, state, oracle=loop, dtype=torch.float64):
    layer = Recurrent(cell.to(dtype))
    sources = inputs, list(cell.parameters())
    results = [with_gradients(layer(inputs, state), sources) for _ in "12"]
    with torch.no_grad():
        inferred = layer(inputs, state)
    want = oracle(cell, inputs, state)
    assert_near(inferred, want, TOLERANCES[dtype])
    assert_near(results, [with_gradients(want, sources)] * 2, TOLERANCES[dtype])
    return want


LIQUID = {
    "cfc": lambda: CfCCell(FEATURES, SIZE),
    "cfc, pure": lambda: CfCCell(FEATURES, SIZE, "pure", "gelu", 16, 2),
    "cfc, no gate": lambda: CfCCell(FEATURES, SIZE, "no_gate", backbone_layers=0),
    "cfc, wired": lambda: WiredCfCCell(FEATURES, AutoNCP(SIZE, 2)),
    "ltc": lambda: LTCCell(FullyConnected(SIZE), FEATURES),
    "ltc, wired": lambda: LTCCell(AutoNCP(SIZE, 2), FEATURES, implicit_param_constraints=True),
}


@pytest.mark.parametrize("name", LIQUID)
def test_ncps(name):
    cell = Cell(lambda c, x, h: c.inner(x[0], h, x[1].exp()), inner=LIQUID[name]())
    assert_equals_loop(cell, (frames(FEATURES), frames(1)), *states(1))


def rates():
    return 0.5 + 0.4 * torch.rand(SIZE)


LEARNED = {"learn_beta": True, "learn_threshold": True}
# Each neuron, and how many states it takes. The recurrent ones take their spikes too.
NEURONS = {
    "leaky": (lambda: snn.Leaky(rates(), **LEARNED), 1),
    "leaky, to zero": (lambda: snn.Leaky(0.9, reset_mechanism="zero", reset_delay=False), 1),
    "leaky, inhibited": (lambda: snn.Leaky(0.9, inhibition=True), 1),
    "lapicque": (lambda: snn.Lapicque(beta=0.6, threshold=0.3), 1),
    "synaptic": (lambda: snn.Synaptic(rates(), rates(), learn_alpha=True, **LEARNED), 2),
    "alpha": (lambda: snn.Alpha(0.9, 0.7), 3),
    "rleaky": (lambda: snn.RLeaky(0.9, linear_features=SIZE), 2),
    "rleaky, one to one": (lambda: snn.RLeaky(0.9, V=rates(), all_to_all=False), 2),
    "rsynaptic": (lambda: snn.RSynaptic(0.8, 0.7, linear_features=SIZE), 3),
    "slstm": (lambda: snn.SLSTM(SIZE, SIZE, threshold=0.1, reset_mechanism="subtract"), 2),
    **{
        name: (lambda name=name: snn.Leaky(0.9, spike_grad=getattr(surrogate, name)()), 1)
        for name in ("fast_sigmoid", "sigmoid", "straight_through_estimator")
    },
}


def spiking(cell, x, state):
    result = cell.neuron(cell.linear(x), *state)
    return result[0], tuple(result[-len(state) :])


@pytest.mark.filterwarnings("ignore:Inhibition")
@pytest.mark.parametrize("name", NEURONS)
def test_snntorch(name):
    make, count = NEURONS[name]
    cell = Cell(spiking, linear=nn.Linear(FEATURES, SIZE), neuron=make())
    dtype = torch.float32  # its spikes always are
    given = frames(FEATURES, dtype=dtype), states(count, dtype)
    spikes, _ = assert_equals_loop(cell, *given, dtype=dtype)
    assert 0 < spikes.mean() < 1


def test_snntorchs_triangular_surrogate_is_refused_at_its_line():
    neuron = snn.Leaky(0.9, spike_grad=surrogate.triangular())
    cell = Cell(spiking, linear=nn.Linear(FEATURES, SIZE), neuron=neuron)
    with pytest.raises(StepError, match=r"grad\[input_ >= 0\]"):
        Recurrent(cell)(frames(FEATURES, dtype=torch.float32), states(1, torch.float32))


def test_neuralhydrologys_lstm():
    def step(cell, x, state):
        result = cell.inner(x, *state)
        return result, (result["h_n"], result["c_n"])

    cell = Cell(step, inner=customlstm._LSTMCell(FEATURES, SIZE, 1.0))
    assert_equals_loop(cell, frames(FEATURES), states(2))


def test_ea_lstm():
    def step(cell, x, state):
        return *ealstm.EALSTM._cell(cell, x, state[2], state[:2]), state[2]

    cell = Cell(step, dynamic_gates=ealstm._DynamicGates(CONFIG, FEATURES))
    assert_equals_loop(cell, frames(FEATURES), states(3))


def test_mc_lstm_is_refused_until_its_norm_is_each_basins_own():
    inner = mclstm._MCLSTMCell(1, FEATURES, SIZE, CONFIG).double()
    inputs, (c,) = (frames(1), frames(FEATURES)), states(1)
    original = Cell(lambda cell, x, c: cell.inner._step(*x, c), inner=inner)
    with pytest.raises(StepError, match=r"(?s)mixes the sequences.*c\.norm\(1\)"):
        Recurrent(original)(inputs, c)

    def step(cell, x, c):
        seen = torch.cat([*x, c / (c.norm(1, -1, keepdim=True) + 1e-5)], -1)
        mass = x[0][:, None] @ cell.inner.input_gate(seen)
        mass = (mass + c[:, None] @ cell.inner.redistribution(seen))[:, 0]
        leaves = cell.inner.output_gate(seen)
        return leaves * mass, (1 - leaves) * mass

    def each_alone(_, inputs, c):
        runs = [loop(original, [x[:, [b]] for x in inputs], c[[b]]) for b in range(BATCH)]
        return torch.cat([run[0] for run in runs], 1), torch.cat([run[1] for run in runs])

    assert_equals_loop(Cell(step, inner=inner), inputs, c, each_alone)
