"""What a C++ build finds. `make cpp` builds and runs a whole program, which takes minutes."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from manual import ROOT

from torch_ext._library import INSTRUCTION_SET


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_example_configures_and_gets_the_kernels(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["torch_ext", "--cmake-prefix-path"])
    with pytest.raises(SystemExit):
        runpy.run_module("torch_ext", run_name="__main__")
    (prefixes,) = capsys.readouterr().out.splitlines()
    command = ["cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path]
    subprocess.run([*command, f"-DCMAKE_PREFIX_PATH={prefixes}"], check=True)
    assert list(tmp_path.glob(f"kernels/_kernels_{INSTRUCTION_SET}.*so"))
    assert Path(prefixes.split(";")[0], "include/torch_ext/load.h").exists()
