"""Where LiteRT reads an operand by another quantisation than the one that it declares."""

import numpy

from torch_ext.interop.litert._conventions import LSTMS, UNIDIRECTIONAL
from torch_ext.interop.litert._file import File, Operator, Slot

# The positions of the data, the weights and the bias.
PRODUCTS = {
    **dict.fromkeys(("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "BATCH_MATMUL"), (0, 1, 2)),
    "TRANSPOSE_CONV": (2, 1, 3),
}


def is_hybrid(op: Operator) -> bool:
    """Whether it multiplies float data by 8-bit weights."""
    return bool(_hybrid_weights(op))


def settle(file: File) -> None:
    for op in file.operators():
        _settle(op)


def _settle(op: Operator) -> None:
    if op.kind in PRODUCTS and not op.has(bias := PRODUCTS[op.kind][2]):
        del op.inputs[bias:]
    for slot in _hybrid_weights(op):
        slot.read_as_symmetric_int8()
    if op.kind == "DEQUANTIZE" and op.has(0):
        op.input(0).read_as_codes()
    for at, factors in _biases(op):
        if op.has(at) and "INT" in op.input(at).type and all(x.is_quantised for x in factors):
            first, second = (x.scales for x in factors)
            op.input(at).read_with_scales(first * second)
    if LSTMS.get(op.kind) is UNIDIRECTIONAL and op.has(0) and op.input(0).is_quantised:
        weights = UNIDIRECTIONAL[0].weights
        for gain, bias in zip(weights["weight_ln"], weights["bias_ih"], strict=True):
            if op.has(gain) and op.input(gain).is_quantised:
                op.input(bias).read_with_scales(op.input(gain).scales / numpy.float32(1024))


def _hybrid_weights(op: Operator) -> list[Slot]:
    if op.kind == "EMBEDDING_LOOKUP":
        is_float = op.outputs and "FLOAT" in op.output.type
        positions = range(1, 2)
    elif op.kind in PRODUCTS or op.kind == "SVDF" or op.kind in LSTMS:
        data = PRODUCTS.get(op.kind, [0])[0]
        is_float = op.has(data) and "FLOAT" in op.input(data).type
        positions = range(1, len(op.inputs))
    else:
        return []
    slots = [op.input(position) for position in positions if is_float and op.has(position)]
    return [slot for slot in slots if slot.type in ("INT8", "UINT8")]


def _biases(op: Operator) -> list[tuple[int, list[Slot]]]:
    """Each one's position, and the factors of the sum that its codes join."""
    if op.kind in PRODUCTS or op.kind == "SVDF":
        triples = [PRODUCTS.get(op.kind, (4, 2, 3))]
    elif LSTMS.get(op.kind) is UNIDIRECTIONAL:
        weights = UNIDIRECTIONAL[0].weights
        normalised = op.has(weights["weight_ln"][-1])
        pairs = zip(weights["weight_ih"], weights["bias_ih"], strict=True)
        triples = [] if normalised else [(0, *pair) for pair in pairs]
    else:
        return []
    found = [(at, [op.input(a), op.input(b)]) for a, b, at in triples if op.has(a) and op.has(b)]
    if op.kind in LSTMS and op.intermediates[4:] and op.has(at := weights["weight_hr"][0]):
        found.append((weights["bias_hr"][0], [op.intermediates[4], op.input(at)]))
    return found
