"""Each operator of load_tflite against LiteRT's own kernel, on the same codes."""

import pytest
import torch
from tflite_cases import MAKERS, Case, as_tensors, calls
from tflite_helpers import interpreter_for, plain_kernels
from torch.utils._pytree import tree_leaves

from torch_ext.interop import load_tflite
from torch_ext.interop.litert._import import RECURRENT
from torch_ext.interop.litert.kernels import KERNELS

SEEDS = 3


def in_litert(case, path, inputs):
    """Each call's outputs, or None if LiteRT has no kernel for the case."""
    outputs = []
    try:
        interpreter = interpreter_for(path, **plain_kernels())
        for call in inputs:
            for index, value in zip(case.given, call, strict=True):
                interpreter.set_tensor(index, value)
            interpreter.invoke()
            outputs.append([interpreter.get_tensor(index) for index in case.builder.graph.outputs])
    except (RuntimeError, ValueError):
        return None
    return outputs


def compare(case, folder):
    """Returns whether LiteRT ran the case."""
    path, inputs, graph = case.builder.save(folder), calls(case), case.builder.graph
    if (expected := in_litert(case, path, inputs)) is None:
        return False
    model = load_tflite(path)
    model.stateful = True
    for call, outputs in zip(inputs, expected, strict=True):
        actual = tree_leaves(model(*as_tensors(call)))
        for index, ours, theirs in zip(graph.outputs, actual, as_tensors(outputs), strict=True):
            grid = graph.tensors[index].quantization
            if grid is not None and grid.scale[0]:
                codes = ours / grid.scale[0] + grid.zeroPoint[0]
                torch.testing.assert_close(codes, codes.round(), rtol=0, atol=0.02)
                torch.testing.assert_close(codes.round(), theirs.float(), rtol=0, atol=1)
            elif case.is_hybrid and "LSTM" in case.kind:
                # Now and then the last bit of a float decides how h rounds, and that is fed back.
                torch.testing.assert_close(ours, theirs, rtol=0, atol=2 / 127)
                assert call is not inputs[0] or (ours - theirs).abs().quantile(0.1) < 1e-6
            elif ours.is_floating_point():
                torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-4, equal_nan=True)
            else:
                torch.testing.assert_close(ours, theirs)
    return True


def test_every_operator_has_cases():
    assert set(MAKERS) == {*KERNELS, *RECURRENT}


@pytest.mark.parametrize("kind", MAKERS)
def test_operator(tmp_path, kind):
    ran = 0
    for type in MAKERS[kind][1]:
        for seed in range(SEEDS * (4 if kind in RECURRENT else 1)):
            try:
                ran += compare(Case(kind, type, seed), tmp_path)
            except Exception as error:
                raise AssertionError(f"{type}, seed {seed}") from error
    assert ran
