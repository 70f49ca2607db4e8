"""Runs TFLite files in TFLite Micro. It is a process of its own, as a bad file aborts that.

Each line of input names a file. The calls in FILE.in.npy give the outputs in FILE.out.npy.
"""

import sys

import numpy
from tflite_micro import runtime

for path in map(str.strip, sys.stdin):
    interpreter = runtime.Interpreter.from_file(path, arena_size=2**22)
    outputs = []
    for x in numpy.load(f"{path}.in.npy"):
        interpreter.set_input(x, 0)
        interpreter.invoke()
        outputs.append(interpreter.get_output(0))
    numpy.save(f"{path}.out.npy", numpy.stack(outputs))
    print("done", flush=True)
