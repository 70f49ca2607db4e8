"""Runs the manual. A page's Python blocks share one namespace."""

import re
from pathlib import Path

import pytest

import torch_ext

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
# A page that needs one of these is skipped without it.
EXTRAS = {
    "load_onnx": ["onnx2pytorch"],
    "onnx": ["onnxscript", "onnxruntime"],
    "sb3_contrib": ["sb3_contrib"],
    "tflite": ["ai_edge_litert"],
}


def run_page(text, name):
    blocks = list(BLOCK.finditer(text))
    for word, modules in EXTRAS.items():
        if any(word in block[1] for block in blocks):
            for module in modules:
                pytest.importorskip(module)
    namespace = {"__name__": "__main__"}
    with torch_ext.disable():  # so that a page's enable() ends with it
        for block in blocks:
            # Blank lines in front make a traceback name the page's own line.
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            exec(compile(source, name, "exec"), namespace)
    return namespace
