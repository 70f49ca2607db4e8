"""Memory and work that must grow no faster than the job. They are counted, never timed."""

import subprocess
import sys
import weakref

import pytest
import torch
from onnx_cells import SIZE, X, cell, make_node
from onnx_helpers import graph_of, model_of, onnx
from torch.overrides import TorchFunctionMode

from torch_ext import interop, nn

pytest.importorskip("onnx2pytorch")


class LiveTensors(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.live, self.most = weakref.WeakValueDictionary(), 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.live[id(result)] = result
            self.most = max(self.most, len(self.live))
        return result


def most_tensors(model, x):
    with torch.no_grad(), LiveTensors() as mode:
        model(x)
    return mode.most


@pytest.mark.parametrize("in_branches", [False, True])
def test_an_onnx_model_frees_its_values(tmp_path, in_branches):
    nodes = [make_node("Add", [f"x{i}", "x0"], [f"x{i + 1}"]) for i in range(40)]
    for index, node in enumerate(nodes if in_branches else ()):
        body = graph_of([make_node("Add", node.input, ["sum"])], {}, {}, ["sum"])
        nodes[index] = make_node("If", ["yes"], node.output, then_branch=body, else_branch=body)
    x = torch.ones(3)
    onnx.save(model_of(nodes, {"x0": x}, {"yes": torch.tensor(True)}, ["x40"]), tmp_path / "model")
    model = interop.load_onnx(tmp_path / "model")
    assert most_tensors(model, x) < 5 and model(x).tolist() == [41] * 3


def test_a_tflite_model_frees_its_values(tmp_path):
    pytest.importorskip("ai_edge_litert")
    layers = [nn.SVDF(2, 2, 2), *(torch.nn.Linear(2, 2) for _ in range(40))]
    interop.to_tflite(layers, tmp_path / "model")
    model = interop.load_tflite(tmp_path / "model")
    assert most_tensors(model, torch.ones(model.inputs[0].shape)) < 20


@pytest.mark.parametrize("start", ["live", "learned"])
def test_a_chain_of_states_takes_linear_work(tmp_path, start):
    def calls(count):
        node, values = cell("GRU", "h")
        values = {**values, "h": values["h"][:, :1], "sizes": torch.tensor([1, 1, SIZE])}
        nodes = [
            make_node("Shape", ["X"], ["batch"], start=1, end=2),
            make_node("Shape", ["h"], ["one"], end=1),
            make_node("Concat", ["one", "batch", "one"], ["extent"], axis=0),
            make_node("Expand", ["h", "extent"], ["h0"]),
        ]
        for i in range(count):
            outputs = [f"y{i}", f"h{i + 1}" if start == "live" else ""]
            nodes.append(make_node("GRU", ["X", "W", "R", "", "", f"h{i}"], outputs))
            nodes += [make_node("Identity", [f"h{i}"], [f"h{i + 1}"])] * (start == "learned")
        onnx.save(model_of(nodes, X, values, ["y0"]), tmp_path / "model")
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            interop.from_onnx(tmp_path / "model")
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)  # Imports and caches count only once.
    few, more, most = (calls(count) for count in (10, 40, 70))
    assert most - more < 1.02 * (more - few)


PEAKS = """
import sys, torch
from torch_ext import interop

def megabytes(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0]) / 1024

for path in sys.argv[1:]:
    def peak(job):
        open("/proc/self/clear_refs", "w").write("5")
        before, result = megabytes("VmRSS:"), job()
        print(megabytes("VmHWM:") - before)
        return result

    model = peak(lambda: interop.load_onnx(path))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 1
    peak(lambda: interop.update_onnx(path, model, path))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read as Linux reports it")
def test_loading_and_updating_take_under_four_times_the_file(tmp_path):
    paths = [tmp_path / name for name in ("warm", "dense", "recurrent")]
    for path, size in zip(paths, (1, 1024, 1024), strict=True):
        values = {name: torch.ones(1, 4 * size, size) for name in "WR"}
        op_type = "Sum" if path.name == "dense" else "LSTM"
        onnx.save(model_of([make_node(op_type, ["X", "W", "R"], ["Y"])], X, values, ["Y"]), path)
    result = subprocess.run([sys.executable, "-c", PEAKS, *paths], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert max(map(float, result.stdout.split()[2:])) < 4 * paths[1].stat().st_size / 2**20
