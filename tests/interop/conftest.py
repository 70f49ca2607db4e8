import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy
import pytest
import torch


class Micro:
    """The real TFLite Micro, in a subprocess that is started again if a file aborts it."""

    process = None

    def __call__(self, path, calls):
        if self.process is None or self.process.poll() is not None:
            command = [sys.executable, Path(__file__).with_name("micro_runner.py")]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.process = subprocess.Popen(command, text=True, **pipes)
        numpy.save(f"{path}.in.npy", calls.contiguous().numpy())
        print(path, file=self.process.stdin, flush=True)
        if "done\n" not in self.process.stdout:
            pytest.fail(f"TFLite Micro ended with status {self.process.wait()}")
        return torch.from_numpy(numpy.load(f"{path}.out.npy"))


@pytest.fixture(scope="session")
def micro():
    if not find_spec("tflite_micro"):
        pytest.skip("needs the extra `micro`")
    runner = Micro()
    yield runner
    if runner.process is not None:
        runner.process.communicate()
