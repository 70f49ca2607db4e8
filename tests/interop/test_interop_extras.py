"""What interop imports: the ONNX and LiteRT packages are optional, and there is no circle."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import torch_ext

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


def test_no_import_circle_even_inside_functions():
    folder = Path(torch_ext.interop.__file__).parent
    imports = {
        ".".join(path.relative_to(folder.parents[1]).with_suffix("").parts): {
            name
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
            for name in (node.module, *(f"{node.module}.{each.name}" for each in node.names))
        }
        for path in folder.rglob("*.py")
    }
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert "torch_ext.interop.onnx._load" in order
