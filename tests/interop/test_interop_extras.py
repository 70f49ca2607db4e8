"""The ONNX and LiteRT packages are optional."""

import subprocess
import sys

SCRIPT = """
import sys

import torch_ext

for package in ("onnx", "onnxscript", "onnx2pytorch", "ai_edge_litert", "flatbuffers"):
    assert package not in sys.modules, package
    sys.modules[package] = None  # as if it were not installed

interop = torch_ext.interop
loaders = [interop.from_onnx, interop.load_onnx, interop.from_tflite, interop.load_tflite]
for function, *arguments in [*zip(loaders), [interop.to_tflite, []], [interop.update_onnx, "", {}]]:
    try:
        function(*arguments, "model")
    except ImportError as error:
        print(error)
"""


def test_extras_load_on_demand_and_say_what_to_install():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    extras = ["onnx", "finetune", "litert", "litert", "litert", "onnx"]
    for line, extra in zip(result.stdout.splitlines(), extras, strict=True):
        assert f'pip install ".[{extra}]"' in line
