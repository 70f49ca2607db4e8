"""The ops' schemas, and what wrong calls say. EXPECTTEST_ACCEPT=1 rewrites the snapshots."""

# ruff: noqa: E501

import re

import pytest
import torch
from cases import OPS, make_case
from expecttest import assert_expected_inline
from layers import jagged, packed
from torch import zeros
from torch.utils._pytree import tree_flatten, tree_unflatten

import torch_ext
from torch_ext import Activation, LSTMWeights, nn

X = zeros(5, 2, 3)
NESTED, PACKED = jagged(zeros(2, 5, 3), [5, 2]), packed(zeros(2, 5, 3), [5, 2])
CELL = LSTMWeights(zeros(16, 3), zeros(16, 4))


def refusals(function, defaults, *changes):
    """One line for each change to the default arguments, every one of which must be refused."""
    function(**defaults)
    lines = []
    for change in changes:
        with pytest.raises((TypeError, ValueError, RuntimeError)) as caught:
            function(**defaults | change)
        lines.append(f"{caught.type.__name__}: {str(caught.value).splitlines()[0]}\n")
    return re.sub(r"\bj\d+", "j", "".join(lines))  # ragged dims are numbered as they are made


def test_schemas():
    names = (*OPS, "_svdf_backward", "mask_offsets", "mask_pack", "mask_unpack")
    ops = (getattr(torch.ops.torch_ext, name) for name in (*names, "broadcast_to", "sum_to"))
    assert_expected_inline(
        "".join(f"{op.default._schema}\n" for op in ops),
        """\
torch_ext::gru(Tensor input, Tensor?[] weights, Tensor?[] states, Tensor? lengths=None, Tensor? offsets=None, Tensor? batch_sizes=None, Tensor? reset=None, bool batch_first=False, int direction=0, bool final_only=False, bool linear_before_reset=True, bool reset_gate_first=True, float[]? activations=None, float clip=0., float layer_norm_eps=0., int operands=0, SymInt longest=0, Tensor? dropout_mask=None, float recurrent_dropout=0., Tensor? zoneout_mask=None, float[]? zoneout=None) -> Tensor[]
torch_ext::lstm(Tensor input, Tensor?[] weights, Tensor?[] states, Tensor? lengths=None, Tensor? offsets=None, Tensor? batch_sizes=None, Tensor? reset=None, bool batch_first=False, int direction=0, bool coupled=False, float[]? activations=None, float clip=0., float cell_clip=0., float proj_clip=0., float layer_norm_eps=0., bool return_cells=False, int operands=0, SymInt longest=0, Tensor? dropout_mask=None, float recurrent_dropout=0., Tensor? zoneout_mask=None, float[]? zoneout=None) -> Tensor[]
torch_ext::rnn(Tensor input, Tensor?[] weights, Tensor?[] states, Tensor? lengths=None, Tensor? offsets=None, Tensor? batch_sizes=None, Tensor? reset=None, bool batch_first=False, int direction=0, float[]? activations=None, float clip=0., int operands=0, SymInt longest=0, Tensor? dropout_mask=None, float recurrent_dropout=0., Tensor? zoneout_mask=None, float[]? zoneout=None) -> Tensor[]
torch_ext::svdf(Tensor input, Tensor?[] weights, Tensor?[] states, Tensor? lengths=None, Tensor? offsets=None, Tensor? batch_sizes=None, Tensor? reset=None, bool batch_first=False, int rank=1, float[]? activation=None, int operands=0, SymInt longest=0) -> Tensor[]
torch_ext::_svdf_backward(Tensor?[] grads, Tensor saved, bool wants_input, bool wants_weights, Tensor input, Tensor?[] weights, Tensor?[] states, Tensor? lengths=None, Tensor? offsets=None, Tensor? batch_sizes=None, Tensor? reset=None, bool batch_first=False, int rank=1, float[]? activation=None, int operands=0, SymInt longest=0) -> Tensor[]
torch_ext::mask_offsets(Tensor mask) -> Tensor[]
torch_ext::mask_pack(Tensor input, Tensor mask, Tensor offsets, Tensor? lengths, SymInt rows) -> Tensor
torch_ext::mask_unpack(Tensor values, Tensor mask, Tensor offsets, Tensor? lengths, Tensor? padding) -> Tensor
torch_ext::broadcast_to(Tensor input, SymInt[] shape) -> Tensor
torch_ext::sum_to(Tensor input, SymInt[] shape) -> Tensor
""",
    )


def test_gru():
    texts = refusals(
        torch_ext.gru,
        {"input": X, "weight": zeros(1, 12, 3), "recurrence": zeros(1, 12, 4)},
        {"input": X.numpy()},
        {"input": X[0]},
        {"input": X.long()},
        {"input": X.double()},
        {"input": zeros(5, 2, 7)},
        {"input": PACKED},
        {"weight": zeros(12, 3)},
        {"recurrence": zeros(1, 12, 5)},
        {"bias": zeros(1, 12)},
        {"hidden_init": zeros(1, 3, 4)},
        {"direction": "bidirectional"},
        {"direction": "both"},
        {"outputs": "last"},
        {"activations": ["tanh"]},
        {"activations": ["tanh", None]},
        {"clip": 0},
    )
    assert_expected_inline(
        texts,
        """\
TypeError: input must be a tensor, got ndarray
RuntimeError: input must have shape [time, batch, features], got [2, 3]
RuntimeError: input must be float32, float64, float16 or bfloat16, got int64
RuntimeError: input and forward recurrence must have the same dtype, got float64 and float32
RuntimeError: forward weight must have shape [12, 7] (3 * hidden, input's features), got [12, 3]
TypeError: input must be a tensor, got PackedSequence
ValueError: weight must have shape [1, 3H, I] for 1 direction(s), got [12, 3]
RuntimeError: forward recurrence must have shape [15, 5] (3 * hidden, hidden), got [12, 5]
ValueError: bias must have shape [1, 24] (D, 6H), got [1, 12]
RuntimeError: the initial state must have shape [1, 2, 4] (directions, batch, size), got [1, 3, 4]
ValueError: weight must have shape [2, 3H, I] for 2 direction(s), got [1, 12, 3]
ValueError: direction must be one of ['forward', 'backward', 'reverse', 'bidirectional'], got 'both'
ValueError: outputs must be 'both', 'sequence' or 'single', got 'last'
ValueError: activations must be a list of 2 for each of the 1 direction(s), or one such set for all; got ['tanh']
TypeError: an activation must be a name or an Activation, got None
ValueError: clip must be a positive number or None, got 0
""",
    )


def test_lstm():
    crossed = CELL._replace(aux=zeros(16, 2))
    texts = refusals(
        torch_ext.lstm,
        {"input": X, "forward": CELL},
        {"forward": None},
        {"forward": tuple(CELL)},
        {"forward": CELL._replace(recurrent=None)},
        {"forward": CELL._replace(coupled=True)},
        {"forward": CELL._replace(recurrent=zeros(16, 2))},
        {"forward": CELL._replace(projection_bias=zeros(4))},
        {"forward": CELL._replace(layer_norm=zeros(4))},
        {"backward": CELL._replace(peephole=zeros(16))},
        {"backward": CELL._replace(bias=zeros(16).half())},
        {"forward_state": zeros(2, 4)},
        {"forward_state": (zeros(2, 4), zeros(2, 5))},
        {"backward_state": (zeros(2, 4), zeros(2, 4))},
        {"aux_input": X},
        {"forward": crossed},
        {"forward": crossed, "aux_input": X},
        {"forward": crossed, "aux_input": zeros(4, 2, 2)},
        {"cell_clip": -1},
        {"proj_clip": torch.nan},
    )
    assert_expected_inline(
        texts,
        """\
ValueError: lstm needs forward or backward weights, got neither
TypeError: forward must be an LSTMWeights or None, got tuple
TypeError: forward.recurrent must be a tensor, got NoneType
RuntimeError: forward recurrent weight must have 3 * cells rows with coupled=True, got 16
RuntimeError: forward recurrent weight must have shape [16, 4] (gates * cells, outputs), got [16, 2]
RuntimeError: projection_bias needs a projection
RuntimeError: forward layer_norm must have shape [16] (gates * cells), got [4]
RuntimeError: backward peephole must have shape [12] ((gates - 1) * cells), got [16]
RuntimeError: input and backward bias must have the same dtype, got float32 and float16
ValueError: forward_state must be (h [B, O], c [B, C]), got shape [2, 4]
RuntimeError: the initial c must have shape [1, 2, 4] (directions, batch, size), got [1, 2, 5]
ValueError: backward_state needs backward weights, got None
ValueError: aux_input needs aux weights or a backward direction, got neither
ValueError: aux weights need an aux_input, and must be given for every direction
ValueError: forward.aux must be torch.float32 of shape [16, 3], got torch.float32 of shape [16, 2]
ValueError: aux_input must have the input's leading shape [5, 2] on cpu, got shape [4, 2, 2] on cpu
ValueError: cell_clip must be a positive number or None, got -1
ValueError: proj_clip must be a positive number or None, got nan
""",
    )


def test_svdf():
    texts = refusals(
        torch_ext.svdf,
        {"input": X, "weights_feature": zeros(4, 3), "weights_time": zeros(4, 5)},
        {"input": zeros(3)},
        {"weights_feature": zeros(4, 2)},
        {"weights_time": zeros(3, 5)},
        {"weights_time": zeros(4, 0)},
        {"bias": zeros(4), "rank": 2},
        {"state": zeros(2, 16)},
        {"rank": 3},
        {"rank": 2.0},
    )
    assert_expected_inline(
        texts,
        """\
RuntimeError: input must have shape [time, batch, features], got [3]
RuntimeError: weights_feature must have shape [4, 3] (filters, input's features), got [4, 2]
RuntimeError: weights_time must have shape [4, 5] (filters, memory), got [3, 5]
RuntimeError: weights_time must be a matrix with 1 to 16777216 columns, got shape [4, 0]
RuntimeError: bias must have shape [2] (filters / rank), got [4]
RuntimeError: state must have shape [2, 20] (batch, filters * memory), got [2, 16]
RuntimeError: rank must be positive and divide the 4 filters, got 3
TypeError: rank must be an int, got float
""",
    )


def test_activations():
    texts = refusals(
        Activation,
        {"name": "elu"},
        {"name": "swish"},
        {"name": "linear"},
        {"beta": 1},
        {"alpha": torch.inf},
        {"name": "celu", "alpha": 0},
    )
    assert_expected_inline(
        texts,
        """\
ValueError: activation must be one of identity, linear, relu, leaky_relu, thresholded_relu, sigmoid, hard_sigmoid, tanh, scaled_tanh, elu, scaled_elu, celu, softsign, softplus, parametric_softplus, shrink, gelu, relu1, relu6; got 'swish'
ValueError: activation 'linear' needs a finite alpha, got None
ValueError: activation 'elu' takes no beta, got 1
ValueError: activation 'elu' needs a finite alpha, got inf
ValueError: activation 'celu' needs a positive alpha, got 0
""",
    )


def test_batches():
    texts = refusals(
        nn.GRU(3, 4),
        {"input": X},
        {"lengths": [6, 2]},
        {"lengths": [5, -1]},
        {"lengths": [5]},
        {"lengths": [[5, 2]]},
        {"lengths": [5.0, 2.5]},
        {"lengths": 5},
        {"input": NESTED, "lengths": [5, 2]},
        {"input": NESTED.transpose(1, 2)},
        {"reset": zeros(5, 2) + 0.5},
        {"reset": zeros(2, 5).bool()},
        {"input": NESTED, "reset": zeros(2, 5).bool()},
        {"input": NESTED, "reset": jagged(zeros(2, 5).bool(), [4, 3])},
        {"input": PACKED, "reset": zeros(2, 5).bool()},
        {"hx": zeros(2, 2, 4)},
        {"hx": zeros(1, 3, 4)},
        {"input": PACKED, "hx": zeros(1, 3, 4)},
        {"input": X[:, 0], "hx": zeros(1, 1, 4)},
        {"input": X[:, 0], "reset": zeros(4).bool()},
        {"input": NESTED, "hx": zeros(1, 3, 4)},
        {"input": zeros(5, 2, 7)},
        {"input": packed(zeros(2, 5, 7), [5, 2])},
        {"input": X.double()},
        {"lengths": [None, 2]},
    )
    assert_expected_inline(
        texts,
        """\
RuntimeError: lengths[0] must lie in [0, 5], got 6
RuntimeError: lengths[1] must lie in [0, 5], got -1
RuntimeError: lengths must have one entry for each of the 2 sequences, got 1
RuntimeError: lengths must be one-dimensional, got shape [1, 2]
CallError: lengths must be whole numbers, got 2.5
TypeError: lengths must be a tensor or a list of ints, got int
ValueError: lengths must be None: nested and packed input carry their own
ValueError: jagged input must have shape [batch, j, features], got [2, 3, j]
CallError: reset must be bool, or hold only 0 and 1, got 0.5
RuntimeError: reset must have the input's leading shape [5, 2], got [2, 5]
TypeError: reset must be nested, like the input, got dense
RuntimeError: reset must have the same sequence lengths and order as the input
TypeError: reset must be packed, like the input, got Tensor
CallError: hx must have shape [1, 2, 4] (layers * directions, batch, size), got shape [2, 2, 4]
CallError: hx must have shape [1, 2, 4] (layers * directions, batch, size), got shape [1, 3, 4]
CallError: hx must have shape [1, 2, 4] (layers * directions, batch, size), got shape [1, 3, 4]
CallError: hx must have shape [1, 4] (layers * directions, size), got shape [1, 1, 4]
CallError: reset must have shape [5] (time), got shape [4]
CallError: hx must have shape [1, 2, 4] (layers * directions, batch, size), got shape [1, 3, 4]
RuntimeError: input must have 3 features (input_size), got 7
RuntimeError: input must have 3 features (input_size), got 7
CallError: input must be torch.float32, like the weights, got torch.float64
TypeError: lengths must be a tensor or a list of ints, got [None, 2]
""",
    )


def test_modules():
    texts = refusals(
        nn.LSTM,
        {"input_size": 3, "hidden_size": 4},
        {"hidden_size": 0},
        {"input_size": 3.0},
        {"dropout": 2},
        {"dropout": None},
        {"clip": (-1, 1)},
        {"clip": True},
        {"reverse": True, "bidirectional": True},
        {"proj_bias": True},
        {"activations": ["sigmoid", "tanh"]},
    )
    texts += refusals(nn.LSTM(3, 4), {"input": X}, {"hx": zeros(1, 2, 4)})
    stack = nn.LSTM(3, 4, num_layers=2, bidirectional=True, proj_size=2)
    h, c = zeros(4, 2, 2), zeros(4, 2, 4)
    texts += refusals(stack, {"input": X, "hx": (h, c)}, {"hx": (h[:, :1], c)}, {"hx": (h, h)})
    texts += refusals(nn.SVDF(3, 4, 2), {"input": X[:, 0]}, {"state": zeros(1, 8)}, {"input": X.mT})
    texts += refusals(nn.SVDF(3, 4, 2).step, {"frame": X[0]}, {"frame": X}, {"state": zeros(8)})
    assert_expected_inline(
        texts,
        """\
CallError: hidden_size must be at least 1, got 0
TypeError: input_size must be an int, got float
KindError: dropout must be a probability in [0, 1], got 2
KindError: dropout must be a probability in [0, 1], got None
ValueError: clip must be a positive number or None, got (-1, 1)
ValueError: clip must be a positive number or None, got True
ValueError: reverse=True is a single direction, got bidirectional=True too
ValueError: proj_bias and proj_clip need a proj_size, got 0
ValueError: activations must be a list of 3 for each of the 1 direction(s), or one such set for all; got ['sigmoid', 'tanh']
KindError: hx must be a pair of tensors (h, c), got shape [1, 2, 4]
CallError: hx[0] must have shape [4, 2, 2] (layers * directions, batch, size), got shape [4, 1, 2]
CallError: hx[1] must have shape [4, 2, 4] (layers * directions, batch, size), got shape [4, 2, 2]
CallError: state must have shape [8] (filters * memory), got shape [1, 8]
RuntimeError: input must have 3 features (input_size), got 2
ValueError: frame must be dense, of shape [B, I], got 3 dims
CallError: state must have shape [2, 8] (batch, filters * memory), got shape [8]
""",
    )


def test_the_op_itself():
    defaults = {"input": X, "weights": [zeros(12, 3), zeros(12, 4), None, None], "states": [None]}
    defaults |= dict.fromkeys(("lengths", "offsets", "batch_sizes", "reset", "activations"))
    defaults |= dict.fromkeys(("batch_first", "final_only", "linear_before_reset"), False)
    defaults |= {"reset_gate_first": False, "direction": 0, "clip": 0.0}
    rows = zeros(7, 3)
    texts = refusals(
        torch.ops.torch_ext.gru,
        defaults,
        {"weights": []},
        {"weights": [None] * 4},
        {"states": []},
        {"direction": 3},
        {"activations": [1.0]},
        {"activations": [99.0, 0.0, 0.0] * 2},
        {"clip": -1.0},
        {"offsets": torch.tensor([0, 5])},
        {"input": rows, "offsets": torch.tensor([0, 5, 8])},
        {"input": rows, "offsets": torch.tensor([0, 5, 3])},
        {"input": rows, "offsets": torch.tensor([0, 5, 7]), "lengths": torch.tensor([5, 3])},
        {"input": rows, "batch_sizes": torch.tensor([3, 4])},
        {"input": rows, "batch_sizes": torch.tensor([3, 3])},
    )
    assert_expected_inline(
        texts,
        """\
RuntimeError: weights must have 4 to 6 entries for each direction, got 0
RuntimeError: weight must be a tensor, got None
RuntimeError: states must have 1 entries, or twice that with the reset states, got 0
RuntimeError: direction must be 0 (forward), 1 (backward) or 2 (bidirectional), got 3
RuntimeError: activations must hold 2 triples of kind, alpha and beta, got 1 numbers
RuntimeError: activations holds the unknown kind 99
RuntimeError: clip must be positive, or zero for none, got -1
RuntimeError: jagged input must have values of shape [rows, features], got [5, 2, 3]
RuntimeError: offsets must rise within [0, 7], got 5 then 8 at index 1
RuntimeError: offsets must rise within [0, 7], got 5 then 3 at index 1
RuntimeError: lengths[1] must lie in [0, 2], got 3
RuntimeError: batch_sizes must be positive, never rise, and add up to 7, got 4 at index 1
RuntimeError: batch_sizes must add up to 7, got 6
""",
    )


def test_traced_calls_compare_sizes():
    def meta(*shape, dtype=None):
        return zeros(shape, dtype=dtype, device="meta")

    texts = refusals(
        torch_ext.gru,
        {"input": meta(5, 2, 3), "weight": meta(1, 12, 3), "recurrence": meta(1, 12, 4)},
        {"input": meta(5, 2, 7)},
        {"input": meta(5, 3)},
        {"hidden_init": meta(1, 2, 9)},
        {"sequence_lengths": [5, 2, 1]},
        {"reset": meta(2, 5, dtype=torch.bool)},
    )
    assert_expected_inline(
        texts,
        """\
RuntimeError: input must have shape [*, *, 3], got [5, 2, 7]
RuntimeError: input must have shape [*, *, 3], got [5, 3]
RuntimeError: the initial state must have shape [1, 2, 4], got [1, 2, 9]
RuntimeError: lengths must have shape [2], got [3]
RuntimeError: reset must have shape [5, 2], got [2, 5]
""",
    )


@pytest.mark.parametrize("trains", [False, True])
def test_running_out_of_memory_says_so(trains, device):
    one = zeros(1, 1, 1, device=device, requires_grad=trains)
    layer = nn.GRU(1, 2**10, device=device).requires_grad_(trains)
    for call in (
        lambda: torch_ext.broadcast_to(one, [2**50]),
        lambda: layer(one.expand(2**24, 2**14, 1)),
    ):
        with pytest.raises(
            torch.OutOfMemoryError, match=f"{device.type.upper()} out of memory. Can"
        ):
            call()


FAULTS = {
    "larger": lambda t: torch.cat([t, t, t]),
    "smaller": lambda t: t[:1],
    "rank": lambda t: t[None],
    "dtype": lambda t: t.to(torch.float16),
    "meta": lambda t: t.to("meta"),
}


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("form", ["lengths", "holes", "packed"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_ops_check_every_tensor(name, form, fault, device):
    """Spoils each argument of the forward and the backward op in turn."""
    case = make_case(name, 3, sizes=(4,), steps=4, batch=3, form=form).to(device, torch.float32)
    if name == "gru":  # or the output's gradient would not be read
        case = case.replace(final_only=False)
    op = torch_ext._ops.BY_NAME[name]
    *results, saved = op.forward(*case.args)
    for entry, args in ((case.op, case.args), (op.backward, (results, saved, 1, 1, *case.args))):
        leaves, structure = tree_flatten(args)
        for index, leaf in enumerate(leaves):
            if not torch.is_tensor(leaf):
                continue
            spoiled = FAULTS[fault](leaf)
            # More or fewer rows of input can be a valid call.
            resized_input = leaf is case.args[0] and fault in ("larger", "smaller")
            if resized_input or (fault == "smaller" and len(leaf) == 1):
                continue
            with pytest.raises(RuntimeError, match=" must "):
                entry(*tree_unflatten([*leaves[:index], spoiled, *leaves[index + 1 :]], structure))


def test_a_module_left_on_the_meta_device(device):
    with pytest.raises(RuntimeError, match="weights must be on .*, like the input, got meta"):
        nn.GRU(3, 4, device="meta")(X.to(device))


@pytest.mark.parametrize("name", OPS)
def test_weights_left_on_the_host(name, device):
    if device.type == "cpu":
        pytest.skip("needs a second device")
    case = make_case(name, 0)
    with pytest.raises(RuntimeError, match="must be on cuda:0, like the input, got cpu"):
        case.op(case.args[0].to(device), *case.args[1:])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("name", ["GRU", "LSTMCell", "SVDF"])
def test_torchscript_is_told_what_to_use(name):
    model = torch.nn.Sequential(getattr(nn, name)(3, 4, 1))
    for convert in (torch.jit.script, lambda model: torch.jit.trace(model, torch.ones(2, 3))):
        with pytest.raises(RuntimeError, match=r"TorchScript cannot .* torch_ext.enable\(\)"):
            convert(model)
