"""A damaged file either loads or gives a ValueError, and takes no memory on its word alone."""

import random
import subprocess
import sys
import warnings

import pytest
import torch

from torch_ext import interop
from torch_ext.nn import LSTM, SVDF

CAPPED = """
import resource, sys
from torch_ext import interop

if "load_onnx" in sys.argv:
    import onnx2pytorch  # The libraries that it maps would count.
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + int(sys.argv[1]) * 2**20,) * 2)
for loader, path in zip(sys.argv[2::2], sys.argv[3::2]):
    try:
        getattr(interop, loader)(path)
        print("loaded")
    except (ValueError, MemoryError) as error:
        print(repr(error))
"""


def flip_bits(path, loaders, count):
    data, choices, refused = path.read_bytes(), random.Random(0), 0
    for bit in choices.sample(range(8 * len(data)), count):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        for loader in loaders:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    loader(path)
            except ValueError as error:
                assert str(error).startswith(f"{path}: ") and "MemoryError" not in str(error)
                refused += 1
    assert 0 < refused < count * len(loaders)


def check_under_a_cap(cases, megabytes):
    """Each case is a loader's name, a path and words from the error."""
    if sys.platform != "linux":
        pytest.skip("the cap is set as Linux does it")
    arguments = [str(each) for loader, path, _ in cases for each in (loader, path)]
    command = [sys.executable, "-c", CAPPED, str(megabytes), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for line, (_, path, words) in zip(result.stdout.splitlines(), cases, strict=True):
        assert str(path) in line and words in line


@pytest.fixture
def lite():
    import tflite_helpers

    return tflite_helpers


@pytest.mark.parametrize("options", [{}, {"quantize": "int8", "calibration": [torch.ones(2, 2)]}])
def test_flipped_bits_in_tflite(lite, tmp_path, options):
    layers = [SVDF(2, 2, 2), LSTM(2, 2), torch.nn.Linear(2, 2), torch.nn.Softmax(-1)]
    interop.to_tflite(layers, tmp_path / "model", **options)
    flip_bits(tmp_path / "model", [interop.from_tflite, interop.load_tflite], 60)


def test_declared_sizes_in_tflite(lite, tmp_path):
    def changed(name, change):
        interop.to_tflite(LSTM(1, 1), tmp_path / name)
        model = lite.read_model(tmp_path / name)
        graph = model.subgraphs[0]
        change(model, graph, [graph.tensors[index] for index in graph.operators[0].inputs])
        return lite.write_model(model, tmp_path / name)

    def huge_shape(model, graph, inputs):
        inputs[1].shape = [2**20, 2**20]

    def long_diagonal(model, graph, inputs):
        inputs[5].shape = [2**16]
        model.buffers[inputs[5].buffer].data = torch.zeros(2**18, dtype=torch.uint8).numpy()

    def huge_state(model, graph, inputs):
        inputs[18].shape = [2**20, 2**20]

    class Shared:
        """However often it is listed, the file holds it once."""

        offset = None

        def Pack(self, builder):
            self.offset = self.offset or super().Pack(builder)
            return self.offset

    class Repeated(Shared, lite.schema.TensorT):
        pass

    def one_long_name(model, graph, inputs):
        graph.tensors += [Repeated(name="x" * 2**18)] * 2**13

    class RepeatedOperator(Shared, lite.schema.OperatorT):
        pass

    many = torch.zeros(40_000, dtype=torch.int32).numpy()

    def one_long_shape(model, graph, inputs):
        graph.tensors += [Repeated(many + 1)] * 8000

    def one_long_list_of_zero_points(model, graph, inputs):
        grid = lite.schema.QuantizationParametersT(zeroPoint=many.astype("int64"))
        graph.tensors += [Repeated(quantization=grid)] * 8000

    def one_long_list_of_inputs(model, graph, inputs):
        graph.operators += [RepeatedOperator(0, many)] * 8000

    def one_long_variable_name(model, graph, inputs):
        kind, options = lite.schema.BuiltinOptions.VarHandleOptions, lite.schema.VarHandleOptionsT
        graph.operators += [RepeatedOperator(0, [], [], kind, options("x" * 2**18))] * 8000

    def many_dims(model, graph, inputs):
        inputs[1].shape = many + 2**30

    def nested(model, graph, inputs):
        code = lite.schema.BuiltinOperator.IF
        model.operatorCodes = [lite.schema.OperatorCodeT(code, builtinCode=code)]
        options = (lite.schema.BuiltinOptions.IfOptions, lite.schema.IfOptionsT(0, 0))
        graph.operators = [lite.schema.OperatorT(0, [0], [1], *options)]

    words = {
        huge_shape: "[1048576, 1048576], but its data has 4 bytes",
        long_diagonal: "would have 4,294,967,296 elements, but the limit",
        one_long_name: "more tensors, operators and names than",
        one_long_shape: "more tensors, operators and names than",
        one_long_list_of_zero_points: "more tensors, operators and names than",
        one_long_list_of_inputs: "more tensors, operators and names than",
        one_long_variable_name: "more tensors, operators and names than",
        many_dims: "must have at most 32 dims, got 40,000",
    }
    cases = [
        (loader, changed(change.__name__, change), words[change])
        for change in words
        for loader in ("from_tflite", "load_tflite")
    ]
    cases.append(("load_tflite", changed("nested", nested), "nest at most 24 deep"))
    check_under_a_cap(cases, 400)
    assert interop.load_tflite(changed("state", huge_state)).layers


@pytest.fixture
def cells():
    pytest.importorskip("onnx2pytorch")
    import onnx_cells

    return onnx_cells


def test_flipped_bits_in_onnx(cells, tmp_path):
    from onnx_helpers import constant_node, model_of

    nodes = [
        constant_node("axis", torch.tensor([0])),
        cells.make_node("Unsqueeze", ["flat", "axis"], ["W"]),
        cells.make_node("GRU", ["X", "W", "R"], ["Y"], activations=["Sigmoid", "Relu"], clip=1.0),
        cells.make_node("Softmax", ["Y"], ["Z"], axis=0),
    ]
    model = model_of(nodes, cells.X, {"flat": torch.ones(3, 2), "R": torch.ones(1, 3, 1)}, ["Z"])
    (path := tmp_path / "model").write_bytes(model.SerializeToString())

    def update(path):
        interop.update_onnx(path, interop.from_onnx(path), tmp_path / "updated")

    flip_bits(path, [update, interop.load_onnx], 200)


def test_declared_sizes_in_onnx(cells, tmp_path):
    from onnx_helpers import model_of, onnx

    make_node, huge = cells.make_node, torch.tensor([1, 2**20, 2**20])

    def saved(name, nodes, constants, change=lambda model: None):
        nodes = [*nodes, make_node("GRU", ["X", "W", "W"], ["Y"])]
        change(model := model_of(nodes, cells.X, constants, ["Y"]))
        (tmp_path / name).write_bytes(model.SerializeToString())
        return tmp_path / name

    def huge_shape(model):
        model.graph.initializer[0].dims[:] = huge.tolist()

    def long_extent(model):
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], "shape", 0, 2**40)

    def functions(levels, calls):
        def add(model):
            for level in range(levels):
                callee = ("own", f"F{level + 1}") if level + 1 < levels else ("", "Identity")
                body = [make_node(callee[1], ["a"], ["b"], domain=callee[0])] * calls
                model.functions.add(
                    domain="own", name=f"F{level}", input=["a"], output=["b"], node=body
                )

        return add

    call, one = [make_node("F0", ["one"], ["W"], domain="own")], {"one": torch.ones(1, 1, 1)}
    limit = "elements, but the limit"
    makers = {
        "ConstantOfShape": ["huge"],
        "Expand": ["one", "huge"],
        "Tile": ["one", "huge"],
        "Pad": ["one", "pads"],
        "Range": ["zero", "far", "step"],
    }
    numbers = {"zero": torch.tensor(0.0), "far": torch.tensor(2.0**40), "step": torch.tensor(1.0)}
    constants = {**one, **numbers, "huge": huge, "pads": huge.repeat(2)}
    paths = {
        saved("shape", [], {"W": torch.ones(1)}, huge_shape): limit,
        saved("extent", [], {"W": torch.ones(1)}, long_extent): "missing or truncated",
        saved("deep", call, one, functions(25, 1)): "nest at most 24 deep",
        saved("wide", call, one, functions(20, 4)): "at most 1,000,000 operators",
        **{saved(op, [make_node(op, x, ["W"])], constants): limit for op, x in makers.items()},
    }
    constants |= {"back": torch.tensor([0, 0, 2**40, 0, 0, -(2**40)]), "none": torch.ones(0, 1, 1)}
    paths[saved("cropped", [make_node("Pad", ["one", "back"], ["W"])], constants)] = limit
    paths[saved("empty", [make_node("Expand", ["none", "huge"], ["W"])], constants)] = limit
    product = [
        make_node("ConstantOfShape", ["square"], ["a"]),
        make_node("MatMul", ["a", "a"], ["W"]),
    ]
    paths[saved("product", product, {"square": torch.tensor([3000, 3000])})] = limit
    with (tmp_path / "long").open("wb") as file:
        file.truncate(2**31)
    paths[tmp_path / "long"] = "must be under 2 GiB, got 2,147,483,648 bytes"
    large = [make_node("ConstantOfShape", ["n"], ["a"]), make_node("Cast", ["a"], ["W"], to=11)]
    paths[saved("large", large, {"n": torch.tensor([2**25 - 99])})] = "there is not enough memory"
    cases = [(each, *case) for case in paths.items() for each in ("from_onnx", "load_onnx")]

    windows = {
        "Conv": make_node("Conv", ["one", "one"], ["W"], pads=[30_000_000] * 2),
        "MaxPool": make_node("MaxPool", ["one"], ["W"], kernel_shape=[10_000], pads=[9999] * 2),
    }
    for op, node in windows.items():
        cases.append(("from_onnx", saved(op, [node], one), f"{op} runs only in a whole model"))
        assert not interop.load_onnx(tmp_path / op).layers  # It leaves the node to the call.
    check_under_a_cap(cases, 250)
