"""Made the files in 0.1.0/, which are never made again: a later release gets a folder of its own.

Run it with the built source folder of a release on PYTHONPATH: python make.py FOLDER
"""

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

import torch_ext
from torch_ext import Activation, LSTMWeights, interop, nn

torch.manual_seed(0)
X, LENGTHS, RESET = torch.randn(4, 2, 3), torch.tensor([4, 2]), torch.rand(4, 2) < 0.4
GRU_OPTIONS = {"linear_before_reset": False, "clip": 0.8, "reverse": True}
GRU_OPTIONS |= {"activations": [Activation("hard_sigmoid", 0.3), "softsign"]}
LSTM_OPTIONS = dict.fromkeys(("peephole", "coupled", "layer_norm", "proj_bias"), True)
LSTM_OPTIONS |= {"proj_size": 2, "clip": 2.0, "cell_clip": 0.9, "proj_clip": 0.8}
LSTM_OPTIONS |= {"activations": ["sigmoid", Activation("scaled_tanh", 1.2, 0.8), "tanh"]}
# Each layer's class, sizes and keywords.
LAYERS = {
    "gru": ("GRU", (3, 4), {"num_layers": 2, "bidirectional": True, "dropout": 0.5}),
    "gru-options": ("GRU", (3, 4), GRU_OPTIONS),
    "lstm": ("LSTM", (3, 4), {"bias": False, "batch_first": True}),
    "lstm-options": ("LSTM", (3, 4), LSTM_OPTIONS | {"bidirectional": True}),
    "svdf": ("SVDF", (3, 4, 3), {"rank": 2, "activation": Activation("elu", 0.7)}),
}


def build(name):
    kind, sizes, options = LAYERS[name]
    return getattr(nn, kind)(*sizes, **options).eval()


def results(module, *inputs):
    with torch.no_grad():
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


def tuples():
    weights = LSTMWeights(torch.randn(12, 3), torch.randn(12, 4), torch.randn(12), coupled=True)
    gru = torch_ext.gru(X, torch.randn(1, 12, 3), torch.randn(1, 12, 4))
    svdf = torch_ext.svdf(X, torch.randn(4, 3), torch.randn(4, 2))
    return weights, torch_ext.lstm(X, weights), gru, svdf


class Layer(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.layer = build(name)

    def forward(self, x, lengths, reset):
        resets = {} if isinstance(self.layer, nn.SVDF) else {"reset": reset}
        state = self.layer(x)[1]
        return tree_leaves(self.layer(x, state, lengths=lengths, **resets))


class Private(torch.nn.Module):
    """The private ops, which a traced backward pass or vmap holds."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([nn.GRU(3, 4), nn.LSTM(3, 4), nn.SVDF(3, 4, 2)])
        self.requires_grad_(False)

    def forward(self, x, lengths, reset):
        options = {"gru": (0, False, True, True, None, 0.0), "svdf": (1, None)}
        options["lstm"] = (1, False, None, 0.0, 0.5, 0.0)
        outputs = []
        for name, layer in zip(("gru", "lstm", "svdf"), self.layers, strict=True):
            inference, forward, backward = (
                getattr(torch.ops.torch_ext, f"_{name}_{entry}")
                for entry in ("inference", "forward", "backward")
            )
            tensors = (x, list(layer.parameters()), [None] * (1 + (name == "lstm")))
            args = (*tensors, lengths, None, None, None, False, *options[name])
            *grads, saved = forward(*args)
            outputs += inference(*tensors) + backward(grads, saved, True, True, *args)
        return outputs


class Movement(torch.nn.Module):
    def forward(self, x, lengths, reset):
        ops, mask = torch.ops.torch_ext, ~reset
        offsets, counts = ops.mask_offsets(mask)
        values = ops.mask_pack(x, mask, offsets, None, counts.shape[0])
        padded = ops.mask_unpack(values, mask, offsets, None, x.new_ones(()))
        wide = torch_ext.broadcast_to(x, [2, 4, 2, 3])
        return padded, ops.sum_to(wide, [4, 1, 3]), torch_ext.broadcast_to(x[0, 0, :1], lengths)


def programs(folder):
    models = {name: Layer(name) for name in ("gru-options", "lstm-options", "svdf")}
    models |= {"private": Private(), "movement": Movement()}
    inputs, stored = (X, LENGTHS, RESET), {}
    with zipfile.ZipFile(folder / "programs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, model in models.items():
            exported = torch.export.export(model, inputs)
            stages = {name: exported, f"{name}-decomposed": exported.run_decompositions()}
            for label, program in stages.items():
                for part in program.graph_module.modules():
                    for node in part.graph.nodes if hasattr(part, "graph") else ():
                        node.meta.pop("stack_trace", None)  # which holds local paths
                with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
                    torch.export.save(program, file.file)
                    file.flush()
                    archive.write(file.name, f"{label}.pt2")
                stored[label] = results(model, *inputs)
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
    torch.save(saved | {"torch": str(torch.__version__)}, folder / "pickles.pt")
    (folder / "manual.txt").write_text(manual(Path(torch_ext.__file__).parent.parent), "utf-8")
