"""A plain torch.onnx.export, checked in ONNX Runtime at other sizes than the traced ones."""

import pytest
import torch
from onnx_helpers import Wrapped, assert_same_results, export, op_counts, run

import torch_ext
from torch_ext import Activation, LSTMWeights
from torch_ext._activations import DEFAULTS
from torch_ext.nn import GRU, LSTM, RNN, SVDF

TRACED = (5, [4, 1])
OTHERS = [(9, [9, 0, 3]), (3, [0, 0]), (1, [1])]


def state_shapes(layer, batch):
    if isinstance(layer, SVDF):
        return [(batch, layer.weights_time.numel())]
    count = layer.num_layers * (1 + layer.bidirectional)
    widths = [layer.proj_size or layer.hidden_size] + [layer.hidden_size] * (layer.mode == "LSTM")
    return [(count, batch, width) for width in widths]


def check_with_lengths_and_state(layer, with_reset=False):
    """Returns the exported model's operator counts."""
    dtype = next(layer.parameters()).dtype

    def inputs(steps, lengths):
        lengths = torch.tensor(lengths)
        x = torch.randn(steps, len(lengths), layer.input_size, dtype=dtype)
        x[torch.arange(steps)[:, None] >= lengths] = torch.nan
        per_step = [x, torch.rand(x.shape[:2]) < 0.3][: 1 + with_reset]
        if layer.batch_first:
            per_step = [tensor.transpose(0, 1).contiguous() for tensor in per_step]
        states = [torch.randn(shape, dtype=dtype) for shape in state_shapes(layer, len(lengths))]
        return [lengths, *per_step, *states]

    def call(layer, lengths, x, *rest):
        options, states = ({"reset": rest[0]}, rest[1:]) if with_reset else ({}, rest)
        return layer(x, states if len(states) == 2 else states[0], lengths=lengths, **options)

    model = Wrapped(call, layer)
    state_dims = [[len(shape) - 2] for shape in state_shapes(layer, 1)]
    proto = export(model, inputs(*TRACED), [[0], *[[0, 1]] * (1 + with_reset), *state_dims])
    for sizes in OTHERS:
        assert_same_results(proto, model, inputs(*sizes))
    return op_counts(proto)


HARD = Activation("hard_sigmoid", 0.3)
GRU_FUNCTIONS = [HARD, Activation("leaky_relu", 0.2), "sigmoid", "scaled_tanh"]
LSTM_FUNCTIONS = ["sigmoid", "thresholded_relu", "identity", HARD, "elu", "softplus"]
CELLS = {
    "gru_stack": (lambda: GRU(3, 4, 2, bidirectional=True, batch_first=True), {"GRU": 2}),
    "gru_directml": (
        lambda: GRU(3, 4, bias=False, reverse=True, linear_before_reset=False, clip=0.7),
        {"GRU": 1},
    ),
    "gru_functions": (lambda: GRU(3, 4, bidirectional=True, activations=GRU_FUNCTIONS), {"GRU": 1}),
    "gru_foreign_function": (
        lambda: GRU(3, 4, activations=["sigmoid", Activation("softplus", 2)]),
        {"Scan": 1},
    ),
    "gru_float64": (lambda: GRU(3, 4, dtype=torch.float64), {"Scan": 1}),
    "lstm_peephole": (
        lambda: LSTM(3, 4, bidirectional=True, peephole=True, clip=0.8, activations=LSTM_FUNCTIONS),
        {"LSTM": 1},
    ),
    "lstm_coupled": (lambda: LSTM(3, 4, coupled=True, peephole=True, reverse=True), {"LSTM": 1}),
    "lstm_coupled_lopsided_gate": (
        lambda: LSTM(3, 4, coupled=True, activations=["softsign", "tanh", "tanh"]),
        {"Scan": 1},
    ),
    "lstm_cell_clip": (lambda: LSTM(3, 4, cell_clip=0.3, reverse=True), {"Scan": 1}),
    "lstm_layer_norm": (lambda: LSTM(3, 4, layer_norm=True, batch_first=True), {"Scan": 1}),
    "lstm_projection": (
        lambda: LSTM(3, 4, proj_size=5, proj_bias=True, proj_clip=0.4, bidirectional=True),
        {"Scan": 2},
    ),
    "rnn_stack": (lambda: RNN(3, 4, 2, "relu", bidirectional=True, batch_first=True), {"RNN": 2}),
    "rnn_clip": (lambda: RNN(3, 4, bias=False, reverse=True, clip=0.5), {"RNN": 1}),
    "rnn_foreign_function": (lambda: RNN(3, 4, activations=["elu"]), {"Scan": 1}),
    "gru_ba_zoneout": (
        lambda: GRU(3, 4, layer_norm="ba", layer_norm_eps=0.1, zoneout=0.2),
        {"Scan": 1},
    ),
    "rnn_zoneout": (lambda: RNN(3, 4, zoneout=0.3, recurrent_dropout=0.5), {"Scan": 1}),
    "lstm_layer_norm_eps": (lambda: LSTM(3, 4, layer_norm=True, layer_norm_eps=0.1), {"Scan": 1}),
    "lstm_recurrent_dropout": (lambda: LSTM(3, 4, recurrent_dropout=0.5), {"LSTM": 1}),
    "svdf": (lambda: SVDF(3, 4, 5, rank=2, batch_first=True), {"Conv": 1}),
    "svdf_no_memory": (lambda: SVDF(3, 4, 1, bias=False, activation=None), {"Conv": 1}),
}


def sequence_ops(counts):
    return {op: counts[op] for op in ("GRU", "LSTM", "RNN", "Scan", "Loop", "Conv") if counts[op]}


@pytest.mark.parametrize("name", CELLS)
def test_module(name):
    make_layer, expected = CELLS[name]
    assert sequence_ops(check_with_lengths_and_state(make_layer())) == expected


def test_reset():
    layer = GRU(3, 4, bidirectional=True, batch_first=True)
    assert sequence_ops(check_with_lengths_and_state(layer, with_reset=True)) == {"Scan": 2}


def test_svdf_reset():
    check_with_lengths_and_state(SVDF(3, 4, 3, rank=2, batch_first=True), with_reset=True)


@pytest.mark.parametrize("options", [{}, {"layer_norm": "ba", "zoneout": (0.1, 0.4)}], ids=str)
def test_reset_states_and_cell_states(options):
    def inputs(steps, batch):
        return [
            torch.randn(steps, batch, 3),
            torch.rand(steps, batch) < 0.4,
            torch.randn(2, batch, 4),
        ]

    def call(layer, x, reset, state):
        extra = {"reset": reset} if options else {}
        return layer(x, reset_state=(state, -state), return_cells=True, **extra)

    model = Wrapped(call, LSTM(3, 4, bidirectional=True, **options))
    proto = export(model, inputs(5, 3), [[0, 1], [0, 1], [1]])
    assert_same_results(proto, model, inputs(7, 4), 1e-4 if options else 1e-5)


def test_stack_without_lengths_or_states():
    def call(layers, x):
        states = []
        for layer in layers:
            x, state = layer(x)
            states.append(state)
        return x, states

    layers = [SVDF(3, 4, 3), GRU(4, 5), LSTM(5, 4), LSTM(4, 3, proj_size=2)]
    model = Wrapped(call, torch.nn.ModuleList(layers))
    proto = export(model, [torch.randn(5, 2, 3)], [[0, 1]])
    assert sequence_ops(op_counts(proto)) == {"Conv": 1, "GRU": 1, "LSTM": 1, "Scan": 1}
    for shape in [(9, 3, 3), (1, 1, 3)]:
        assert_same_results(proto, model, [torch.randn(shape)])


def test_functional_ops():
    shapes = [(2, 12, 3), (2, 12, 4), (2, 24), (16, 3), (16, 4), (16,), (16, 3), (6, 3), (6, 2)]
    shapes += [(9, 3), (9, 3), (9, 3)]
    weights = torch.nn.ParameterList(torch.randn(shape) / 2 for shape in shapes)

    def call(w, x, lengths):
        options = {"sequence_lengths": lengths, "direction": "bidirectional"}
        forward = LSTMWeights(w[3], w[4], w[5], aux=w[6])
        backward = LSTMWeights(w[9], w[10], aux=w[11], coupled=True)
        return (
            torch_ext.gru(x, w[0], w[1], w[2], **options),
            torch_ext.gru(x, w[0], w[1], outputs="single", **options),
            torch_ext.lstm(x, forward, backward, aux_input=x.cos(), sequence_lengths=lengths),
            torch_ext.svdf(x[0], w[7], w[8], rank=3),
        )

    model = Wrapped(call, weights)
    lengths = torch.tensor([4, 1], dtype=torch.int32)
    proto = export(model, [torch.randn(5, 2, 3), lengths], [[0, 1], [0]])
    assert sequence_ops(op_counts(proto)) == {"GRU": 2, "LSTM": 2, "Conv": 1}
    assert_same_results(proto, model, [torch.randn(9, 3, 3), lengths.new_tensor([2, 9, 0])])


def test_every_activation():
    functions = [Activation(name, *[0.7, 0.4][: len(d)]) for name, d in DEFAULTS.items()]

    def call(_, x):
        return [torch_ext.reference.activations.decode(triple, 0, "")[0](x) for triple in triples]

    triples = [torch_ext._activations.encode_one(function) for function in functions]
    model, x = Wrapped(call), torch.tensor([-100, -7, -0.5, -1e-3, 0, 0.3, 0.7, 2, 7, 100])
    assert_same_results(export(model, [x]), model, [x])


def test_float16_runs_in_float32_between_casts():
    model = Wrapped(lambda layer, x: layer(x), GRU(3, 4, dtype=torch.float16))
    x = torch.randn(50, 2, 3, dtype=torch.float16)
    assert_same_results(export(model, [x]), model, [x], torch.finfo(torch.float16).eps)


@pytest.mark.parametrize(
    ("options", "bias", "expected"),
    [
        ({"linear_before_reset": True}, [0, 0, 0, 0, 0, 1], 0.880797),
        ({"linear_before_reset": False}, [0, 0, 0, 0, 0, 1], 0.952574),
    ],
)
def test_gru_variant_survives(options, bias, expected):
    def call(_, x, h):
        recurrence = torch.tensor([[[0.0], [0.0], [1.0]]])
        weights = (torch.zeros(1, 3, 1), recurrence, torch.tensor([bias], dtype=torch.float32))
        return torch_ext.gru(x, *weights, h, outputs="single", **options)

    inputs = [torch.zeros(1, 1, 1), torch.ones(1, 1, 1)]
    (h,) = run(export(Wrapped(call), inputs), inputs)
    assert h.item() == pytest.approx(expected, abs=1e-6)


def test_packed_input_is_refused():
    def call(layer, data, batch_sizes):
        return layer(torch.nn.utils.rnn.PackedSequence(data, batch_sizes))[1]

    with (
        pytest.warns(UserWarning, match="must be dense; got a PackedSequence"),
        pytest.raises(torch.onnx.OnnxExporterError),
    ):
        export(Wrapped(call, GRU(3, 4)), [torch.randn(3, 3), torch.tensor([2, 1])])


def test_wrong_input_size_is_refused_and_the_file_stays(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"earlier")
    with pytest.raises(torch.onnx.OnnxExporterError, match="must have 3 features .*, got 7"):
        torch.onnx.export(GRU(3, 4).eval(), (torch.randn(5, 2, 7),), path, verbose=False)
    assert path.read_bytes() == b"earlier"


def test_a_wrong_count_of_lengths_is_refused():
    model = Wrapped(lambda layer, x, lengths: layer(x, lengths=lengths), GRU(3, 4))
    with (
        pytest.warns(UserWarning, match=r"lengths must have shape \[2\], got \[3\]"),
        pytest.raises(torch.onnx.OnnxExporterError),
    ):
        export(model, [torch.randn(5, 2, 3), torch.tensor([5, 2, 1])])


def test_gate_clip_survives():
    def call(_, x, h):
        zeros, bias = torch.zeros(1, 3, 1), torch.tensor([[10.0, 0, 0, 0, 0, 0]])
        return torch_ext.gru(x, zeros, zeros, bias, h, outputs="single", clip=1)

    inputs = [torch.zeros(1, 1, 1), torch.ones(1, 1, 1)]
    (h,) = run(export(Wrapped(call), inputs), inputs)
    assert h.item() == pytest.approx(0.731059, abs=1e-6)


def test_node_count_does_not_depend_on_the_steps():
    model = Wrapped(lambda layer, x: layer(x), LSTM(3, 4, cell_clip=0.5))
    short, long = (op_counts(export(model, [torch.randn(steps, 2, 3)])) for steps in (5, 40))
    assert short == long


def test_broadcast_to_sizes():
    def call(_, column, row, one):
        cases = [(column, [-1, 4]), (row, [1]), (one, [0]), (one, [])]
        right = torch_ext.broadcast_to(row, [2, -1], align="right")
        return [torch_ext.broadcast_to(x, shape) for x, shape in cases], right

    model = Wrapped(call)
    proto = export(model, [torch.randn(3, 1), torch.randn(3), torch.randn(1)], [[0], [0], []])
    assert_same_results(proto, model, [torch.randn(5, 1), torch.randn(7), torch.randn(1)])


@pytest.mark.parametrize(
    ("align", "dtype", "targets"),
    [
        ("left", torch.int32, [[-1, 1, 4], [2, 5, 1], [1, 1, 0]]),
        ("right", torch.float32, [[2, -1, 4], [3, 1, -1]]),
    ],
)
def test_broadcast_to_a_live_shape(align, dtype, targets):
    model = Wrapped(lambda _, x, shape: torch_ext.broadcast_to(x, shape, align=align) + 1)
    proto = export(model, [torch.randn(3, 1), torch.ones(3, dtype=dtype)], [[0], []])
    for target in targets:
        assert_same_results(proto, model, [torch.randn(5, 1), torch.tensor(target, dtype=dtype)])
    with pytest.raises(Exception, match="Expand"):
        run(proto, [torch.randn(5, 1), torch.tensor([1, 2, 1], dtype=dtype)])


def test_learned_initial_state():
    def call(layers, x):
        return layers["gru"](x, torch_ext.broadcast_to(layers["h"][0], [1, x.shape[1], -1]))

    h = torch.nn.ParameterList([torch.randn(1, 1, 4)])
    model = Wrapped(call, torch.nn.ModuleDict({"gru": GRU(3, 4), "h": h}))
    proto = export(model, [torch.randn(5, 2, 3)], [[0, 1]])
    for shape in [(9, 3, 3), (1, 1, 3)]:
        assert_same_results(proto, model, [torch.randn(shape)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_weights_are_plain_initializers_and_stored_once(dtype):
    # Too large for the exporter to fold.
    layer, x = (
        torch_ext.nn.LSTM(96, 48, bidirectional=True).to(dtype),
        torch.randn(3, 2, 96).to(dtype),
    )
    model = Wrapped(lambda layer, x: layer(layer(x)[0]), layer)
    proto = export(model, [x])
    assert_same_results(proto, model, [x], 1e-5 if dtype == torch.float32 else 2e-3)
    first, second = (node.input[1:4] for node in proto.graph.node if node.op_type == "LSTM")
    assert first == second and set(first) <= {tensor.name for tensor in proto.graph.initializer}
    assert proto.ByteSize() < 1.2 * 4 * sum(each.numel() for each in layer.parameters())


def test_parameters_that_are_inputs_stay_inputs():
    model = Wrapped(lambda _, *inputs: torch_ext.gru(*inputs))
    shapes = [(3, 2, 4), (1, 12, 4), (1, 12, 4)]
    proto = export(model, [torch.nn.Parameter(torch.randn(shape)) for shape in shapes])
    assert_same_results(proto, model, [torch.randn(shape) for shape in shapes])
