"""Makes a release's folder, once: the files of an earlier release are never made again.

Run it with the built source folder of a release on PYTHONPATH: python make.py FOLDER
"""

import io
import re
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import torch
from onnx import TensorProto, helper, numpy_helper, save_model
from torch.nn.utils import parametrizations, prune, weight_norm
from torch.utils._pytree import tree_leaves
from user_models import Scaled, Tagger, negated

import torch_ext
from torch_ext import Activation, LSTMWeights, cells, freeze, interop, nn

SOURCE = Path(torch_ext.__file__).parent.parent
sys.path.append(str(SOURCE / "tests" / "interop"))  # for the release's builders of files

torch.manual_seed(0)
X, LENGTHS, RESET = torch.randn(4, 2, 3), torch.tensor([4, 2]), torch.rand(4, 2) < 0.4
GRU_OPTIONS = {"linear_before_reset": False, "clip": 0.8, "reverse": True}
GRU_OPTIONS |= {"activations": [Activation("hard_sigmoid", 0.3), "softsign"]}
LSTM_OPTIONS = dict.fromkeys(("peephole", "coupled", "layer_norm", "proj_bias"), True)
LSTM_OPTIONS |= {"proj_size": 2, "clip": 2.0, "cell_clip": 0.9, "proj_clip": 0.8}
LSTM_OPTIONS |= {"activations": ["sigmoid", Activation("scaled_tanh", 1.2, 0.8), "tanh"]}
TRAINING = {"recurrent_dropout": 0.3, "zoneout": 0.2}
BA = {"layer_norm": "ba", "layer_norm_eps": 1e-3}
# Each layer's class, sizes and keywords.
LAYERS = {
    "gru": ("GRU", (3, 4), {"num_layers": 2, "bidirectional": True, "dropout": 0.5}),
    "gru-options": ("GRU", (3, 4), GRU_OPTIONS),
    "lstm": ("LSTM", (3, 4), {"bias": False, "batch_first": True}),
    "lstm-options": ("LSTM", (3, 4), LSTM_OPTIONS | {"bidirectional": True}),
    "svdf": ("SVDF", (3, 4, 3), {"rank": 2, "activation": Activation("elu", 0.7)}),
    "rnn": ("RNN", (3, 4), {"bidirectional": True, "nonlinearity": "relu"}),
    "rnn-options": ("RNN", (3, 4), {"activations": ["elu"], "clip": 0.9, **TRAINING}),
    "gru-training": ("GRU", (3, 4), BA | TRAINING),
    "lstm-training": ("LSTM", (3, 4), BA | TRAINING | {"zoneout": (0.1, 0.3)}),
}
CELLS = {
    "rnn-cell": ("RNNCell", (3, 4), {"nonlinearity": "relu", "bias": False}),
    "gru-cell": ("GRUCell", (3, 4), BA | {"zoneout": 0.2}),
    "lstm-cell": ("LSTMCell", (3, 4), LSTM_OPTIONS),
}
DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "int8")}
FROZEN = ("gru", "lstm-options", "svdf", "rnn-options")


def build(name):
    kind, sizes, options = (LAYERS | CELLS)[name]
    return getattr(nn, kind)(*sizes, **options).eval()


def results(module, *inputs):
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.manual_seed(0)
        return [leaf.clone() for leaf in tree_leaves(module(*inputs))]


def state_dicts():
    stored = {}
    for name, recipe in LAYERS.items():
        for parametrized in (None, "weights_time" if name == "svdf" else "weight_hh_l0"):
            layer = build(name)
            if parametrized:
                parametrizations.weight_norm(layer, parametrized)
            entry = (recipe, parametrized, layer.state_dict(), results(layer, X))
            stored[f"{name}-parametrized" if parametrized else name] = entry
    return stored


def frozen_state_dicts():
    stored = {}
    for name in FROZEN:
        for label, dtype in DTYPES.items():
            layer = freeze(build(name), dtype)
            stored[f"{name}-{label}"] = (LAYERS[name], dtype, layer.state_dict(), results(layer, X))
    return stored


def cell_state_dicts():
    layers = {name: build(name) for name in CELLS}
    return {n: (CELLS[n], each.state_dict(), results(each, X[0])) for n, each in layers.items()}


def imported(folder):
    """An ONNX LSTM whose constant state and lengths become buffers and a hook, and LiteRT's two."""
    shapes = {"W": (1, 16, 3), "R": (1, 16, 4), "B": (1, 32), "h": (1, 1, 4), "c": (1, 1, 4)}
    constants = {name: torch.randn(shape) for name, shape in shapes.items()}
    constants["lengths"] = LENGTHS.int()
    inputs = ["X", "W", "R", "B", "lengths", "h", "c"]
    functions = {"activations": ["HardSigmoid", "Tanh", "Tanh"], "activation_alpha": [0.3]}
    graph = helper.make_graph(
        [helper.make_node("LSTM", inputs, ["Y"], "onnx", hidden_size=4, **functions)],
        "graph",
        *([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "XY"),
        [numpy_helper.from_array(value.numpy(), name) for name, value in constants.items()],
    )
    save_model(helper.make_model(graph), folder / "model.onnx")
    layers = interop.from_onnx(folder / "model.onnx")
    for name, layer in {"lstm": nn.LSTM(3, 4, peephole=True), "svdf": nn.SVDF(3, 4, 2)}.items():
        interop.to_tflite(layer, folder / "model.tflite")
        (layers[f"litert-{name}"],) = interop.from_tflite(folder / "model.tflite").values()
    return layers


def modules():
    """torch refuses to pickle its newer parametrizations, so these have the older kind."""
    layers = {name: build(name) for name in LAYERS}
    layers["converted-gru"] = torch_ext.convert(torch.nn.GRU(3, 4, 2))
    layers["converted-lstm"] = torch_ext.convert(torch.nn.LSTM(3, 4, proj_size=2))
    pruned = prune.l1_unstructured(torch.nn.LSTM(3, 4), "weight_hh_l0", 0.5)
    layers["converted-pruned"] = torch_ext.convert(pruned)
    layers["weight-norm"] = weight_norm(nn.GRU(3, 4), "weight_hh_l0")
    with tempfile.TemporaryDirectory() as folder:
        layers |= imported(Path(folder))
    return {name: (layer, results(layer, X), repr(layer)) for name, layer in layers.items()}


def onnx_models(path):
    """Between them they hold every kind of step."""
    import test_onnx_whole as made
    from onnx_helpers import model_of

    makers = (made.sliced_weights, made.computed_weights, made.branches, made.loop, made.scan)
    protos = {make.__name__: (make(), made.sequence()) for make in makers}
    codes = {"codes": torch.randint(-127, 128, (3, 2), dtype=torch.int8)}
    codes |= {"scale": torch.tensor(0.01), "zero": torch.tensor(0, dtype=torch.int8)}
    nodes = [
        helper.make_node("Cast", ["X"], ["wide"], to=TensorProto.FLOAT),
        helper.make_node("DequantizeLinear", ["codes", "scale", "zero"], ["weight"]),
        helper.make_node("MatMul", ["wide", "weight"], ["Y"]),
    ]
    protos["quantised"] = (model_of(nodes, {"X": X.half()}, codes, ["Y"]), X.half())
    for name, (proto, input) in protos.items():
        save_model(proto, path)
        yield f"load_onnx-{name}", interop.load_onnx(path), input


def tflite_models(path):
    import test_tflite_load as made

    for make in (made.looped_cell, made.branches, made.running_sum):
        model = interop.load_tflite(make().save(path.parent))
        yield f"load_tflite-{make.__name__}", model, torch.randn(model.inputs[0].shape)
    layers = [torch.nn.Linear(3, 4), nn.SVDF(4, 5, 3), nn.LSTM(5, 4), torch.nn.Linear(4, 2)]
    for name, options in {"float": {}, "int8": {"quantize": "int8", "calibration": [X]}}.items():
        interop.to_tflite(layers, path, **options)
        model = interop.load_tflite(path)
        model(X[0, :1])  # so that it has states to save
        yield f"load_tflite-{name}", model, X[1, :1]


def models(folder):
    """Each one's name, module and input. They are pickled one by one, as some need an extra."""
    yield from ((name, build(name), X[0]) for name in CELLS)
    yield "converted-cell", torch_ext.convert(torch.nn.LSTMCell(3, 4)), X[0]
    yield "converted-model", torch_ext.convert(Tagger()), X
    yield "reverted", torch_ext.revert(nn.LSTM(3, 4)), X
    yield "subclass", Scaled().eval(), X
    hooked = prune.l1_unstructured(torch.nn.GRU(3, 4), "weight_hh_l0", 0.5)
    hooked.register_forward_hook(negated)
    others = {"model": Tagger(), "subclass": Scaled(), "hooked": hooked}
    others["from_onnx"] = imported(folder)["onnx"]
    for name, model in ({name: build(name) for name in FROZEN} | others).items():
        for label, dtype in DTYPES.items():
            yield f"frozen-{name}-{label}", freeze(model, dtype), X
    for name, model, input in [*onnx_models(folder / "a"), *tflite_models(folder / "b")]:
        yield name, model, input
        if name.endswith(("sliced_weights", "float")):
            yield f"{name}-frozen", freeze(model, torch.int8), input


def pickled_models(folder):
    stored = {}
    with (
        tempfile.TemporaryDirectory() as scratch,
        zipfile.ZipFile(folder / "models.zip", "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name, model, input in models(Path(scratch)):
            torch.save(model, file := io.BytesIO())
            archive.writestr(f"{name}.pt", file.getvalue())
            saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            stored[name] = (input, results(saved, input))
    return stored


def tuples():
    weights = LSTMWeights(torch.randn(12, 3), torch.randn(12, 4), torch.randn(12), coupled=True)
    gru = torch_ext.gru(X, torch.randn(1, 12, 3), torch.randn(1, 12, 4))
    svdf = torch_ext.svdf(X, torch.randn(4, 3), torch.randn(4, 2))
    return weights, torch_ext.lstm(X, weights), gru, svdf


class Layers(torch.nn.ModuleList):
    def forward(self, x, lengths, reset):
        outputs = []
        for layer in self:
            state = layer(x)[1]
            named = {} if isinstance(layer, nn.SVDF) else {"reset_state": state}
            named |= {"return_cells": True} if isinstance(layer, nn.LSTM) else {}
            outputs += tree_leaves(layer(x, state, lengths=lengths, reset=reset, **named))
        return outputs


class Steps(torch.nn.ModuleList):
    def forward(self, x, lengths, reset):
        return tree_leaves([cell(x[1], cell(x[0])) for cell in self])


class Whole(torch.nn.ModuleList):
    def forward(self, x, lengths, reset):
        return tree_leaves([model(x) for model in self])


class Private(torch.nn.ModuleDict):
    """The private ops, which a traced backward pass or vmap holds, with all their arguments."""

    def __init__(self):
        layers = {"gru": nn.GRU(3, 4), "lstm": nn.LSTM(3, 4), "rnn": nn.RNN(3, 4)}
        super().__init__(layers | {"svdf": nn.SVDF(3, 4, 2)})
        self.requires_grad_(False)

    def forward(self, x, lengths, reset):
        outputs = []
        layouts = [(x, {"lengths": lengths, "reset": reset})]
        layouts += [(x.flatten(0, 1), {"offsets": torch.tensor([0, 5, 8])})]
        layouts += [(x.flatten(0, 1), {"batch_sizes": torch.tensor([3, 3, 2])})]
        for (name, layer), (input, layout) in zip(self.items(), layouts + layouts[:1], strict=True):
            inference, forward, backward = (
                getattr(torch.ops.torch_ext, f"_{name}_{entry}")
                for entry in ("inference", "forward", "backward")
            )
            options = (
                {} if name == "svdf" else {"clip": 0.7, "zoneout": [0.2] * (1 + (name == "lstm"))}
            )
            tensors = (input, list(layer.parameters()), [None] * (1 + (name == "lstm")))
            args = cells.OPERATORS[name].Call(*tensors, **layout, **options)
            *grads, saved = forward(*args)
            outputs += inference(*args) + backward(grads, saved, True, True, *args)
        return outputs


class Movement(torch.nn.Module):
    def forward(self, x, lengths, reset):
        ops, mask = torch.ops.torch_ext, ~reset
        offsets, counts = ops.mask_offsets(mask)
        values = ops.mask_pack(x, mask, offsets, None, counts.shape[0])
        padded = ops.mask_unpack(values, mask, offsets, None, x.new_ones(()))
        wide = torch_ext.broadcast_to(x, [2, 4, 2, 3])
        public = padded, ops.sum_to(wide, [4, 1, 3]), torch_ext.broadcast_to(x[0, 0, :1], lengths)
        values = ops._mask_pack_inference(x, mask, offsets, None, counts.shape[0])
        padded = ops._mask_unpack_inference(values, mask, offsets, None, None)
        wide = ops._broadcast_to_inference(x, [2, 4, 2, 3])
        return *public, padded, ops._sum_to_inference(wide, [4, 1, 3])


def programs(folder):
    models = {
        "layers": Layers(map(build, ("gru-options", "lstm-options", "svdf", "rnn"))),
        "training": Layers(map(build, ("gru-training", "lstm-training", "rnn-options"))).train(),
        "cells": Steps(map(build, CELLS)),
        "enabled": Whole([torch.nn.GRU(3, 4)]),
        "plain": Whole([nn.GRU(3, 4)]),
        "private": Private(),
        "movement": Movement(),
    }
    for label, dtype in DTYPES.items():
        models[f"frozen-{label}"] = freeze(Layers(map(build, FROZEN[1:])), dtype)
    models["frozen-models"] = Whole(freeze(Scaled(), dtype) for dtype in DTYPES.values())
    inputs, stored = (X, LENGTHS, RESET), {}
    with zipfile.ZipFile(folder / "programs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, model in models.items():
            with torch_ext.enable() if name == "enabled" else torch_ext.disable():
                exported = torch.export.export(model, inputs)
            table = torch_ext.decompositions() if name == "plain" else None
            stages = {name: exported, f"{name}-decomposed": exported.run_decompositions(table)}
            for label, program in stages.items():
                for part in program.graph_module.modules():
                    for node in part.graph.nodes if hasattr(part, "graph") else ():
                        node.meta.pop("stack_trace", None)  # which holds local paths
                with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
                    torch.export.save(program, file.file)
                    file.flush()
                    archive.write(file.name, f"{label}.pt2")
                stored[label] = results(program.module(), *inputs)
    return stored


def manual(source):
    pages = [source / "README.md", *sorted((source / "docs").glob("*.md"))]
    block = re.compile(r"^```python\n.*?^```\n", re.MULTILINE | re.DOTALL)
    found = {page.relative_to(source): block.findall(page.read_text("utf-8")) for page in pages}
    return "".join(f"=== {page}\n{''.join(blocks)}" for page, blocks in found.items() if blocks)


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    folder = Path(sys.argv[1])
    folder.mkdir()
    saved = {"state_dicts": state_dicts(), "modules": modules(), "tuples": tuples()}
    saved |= {"programs": programs(folder), "inputs": (X, LENGTHS, RESET)}
    saved |= {"frozen_state_dicts": frozen_state_dicts(), "cell_state_dicts": cell_state_dicts()}
    saved |= {"models": pickled_models(folder)}
    torch.save(saved | {"torch": str(torch.__version__)}, folder / "pickles.pt")
    (folder / "manual.txt").write_text(manual(SOURCE), "utf-8")
