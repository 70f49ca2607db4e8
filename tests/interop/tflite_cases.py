"""Seeded models of one operator, over its dtypes and options, with operands given or stored."""

import math
import random
import re

import numpy
import torch
from tflite_helpers import Builder, schema

from torch_ext.interop.litert.kernels.quantised import WITHOUT_SCALES

# "Q" marks a quantised type, and "H" float data with weights of that type.
TYPES = ("FLOAT32", "INT32", "INT64", "BOOL", "QINT8", "QUINT8", "QINT16")
NARROW = ("INT8", "INT16")  # Most of LiteRT's kernels abort on these without a scale.
HYBRID = ("HINT8", "HUINT8")
MAKERS = {}


def maker(*kinds, types=TYPES):
    def register(function):
        for kind in kinds:
            is_plain = kind in WITHOUT_SCALES and not re.search("ADD|SUB|EQUAL|LESS|GREATER", kind)
            MAKERS[kind] = (function, (*types, *NARROW * is_plain))
        return function

    return register


class Case(random.Random):
    def __new__(cls, *arguments):
        return super().__new__(cls)

    def __init__(self, kind, type, seed):
        super().__init__(f"{kind} {type} {seed}")
        self.kind, self.builder, self.given = kind, Builder(), {}
        self.is_quantised, self.is_hybrid = type[0] == "Q", type[0] == "H"
        self.weight_type = type[1:] if self.is_hybrid or type == "QUINT8" else "INT8"
        self.type = "FLOAT32" if self.is_hybrid else type.removeprefix("Q")
        self.numbers = numpy.random.default_rng(self.getrandbits(32))
        self.shared = self.grid()
        MAKERS[kind][0](self)
        self.builder.graph.inputs = list(self.given)

    def flag(self):
        return self.random() < 0.5

    def shape(self, least=1, most=4):
        return [self.randint(1, 5) for _ in range(self.randint(least, most))]

    def axis(self, rank):
        return self.randrange(-rank, rank)

    def activation(self):
        return self.randrange(4)

    def grid(self, span=None, type=None):
        """A scale and a zero point, or None unless the case is quantised."""
        if not (self.is_quantised or type):
            return None
        type, span = type or self.type, (span or 8) * self.uniform(0.5, 2)
        if type == "INT16":
            return span / 65536, 0
        zero = self.choice([-128, self.randint(-100, 100), self.randint(-20, 20)])
        return span / 256, zero + 128 * (type == "UINT8")

    def tensor(self, shape, type, grid, dim=0, **fields):
        if grid is not None:
            scale, zero = (numpy.ravel(each).tolist() for each in grid)
            fields["quantization"] = schema.QuantizationParametersT(
                scale=scale, zeroPoint=zero, quantizedDimension=dim
            )
        elif self.random() < 0.2:  # as some converters mark a tensor that is not quantised
            fields["quantization"] = schema.QuantizationParametersT(scale=[0.0], zeroPoint=[0])
        return self.builder.tensor(shape, type, **fields)

    def operand(self, value, grid=None, stored=None, dim=0):
        index = self.tensor(value.shape, value.dtype.name.upper(), grid, dim)
        if (self.flag() and bool(self.given)) if stored is None else stored:
            buffers = self.builder.model.buffers
            self.builder.graph.tensors[index].buffer = len(buffers)
            buffers.append(schema.BufferT(value.ravel().view("u1")))
        else:
            self.given[index] = value
        return index

    def values(self, shape, type=None, grid=None, positive=False, nonzero=False):
        dtype = numpy.dtype((type or self.type).lower())
        if dtype.kind == "b":
            return numpy.asarray(self.numbers.random(shape) < 0.5)
        if dtype.kind == "f":
            x = self.numbers.normal(0, 2, shape)
            return numpy.asarray(abs(x) if positive else x, dtype)
        limits, zero = numpy.iinfo(dtype), grid[1] if grid else 0
        low, high = (limits.min, limits.max) if grid else (max(limits.min, -9), 9)
        x = self.numbers.integers(zero if positive else low, high + 1, shape)
        return numpy.asarray(numpy.where(nonzero & (x == zero), zero + 1, x), dtype)

    def data(self, shape, grid=None, type=None, **options):
        grid = grid or (None if type else self.shared)
        return self.operand(self.values(shape, type, grid, **options), grid)

    def ints(self, values, wide=False):
        return self.operand(numpy.array(values, "int64" if wide and self.flag() else "int32"))

    def weight(self, shape, size=1.0, dim=None, stored=True, type=None):
        """Returns its scales too. With `dim`, there may be one for each channel."""
        if not (self.is_quantised or self.is_hybrid):
            return self.operand(self.values(shape) * numpy.float32(size / 4), stored=stored), None
        type = type or self.weight_type
        count = shape[dim] if dim is not None and type == "INT8" and self.flag() else 1
        peak = 500 if type == "INT16" else 127
        scales = self.numbers.uniform(0.5, 1, count).astype("f4") * size / peak
        codes = self.numbers.integers(-peak, peak + 1, shape)
        zero = 128 if type == "UINT8" and not self.is_hybrid else 0
        grid = (scales, [zero] * count)
        return self.operand((codes + zero).astype(type.lower()), grid, stored, dim or 0), scales

    def bias(self, count, scales, wide=False):
        real = self.numbers.normal(0, 0.5, count)
        if not self.is_quantised:
            return self.operand(real.astype("float32"), stored=True)
        codes = (real / scales).astype("int64" if wide else "int32")
        return self.operand(codes, (scales, [0] * len(scales)), stored=True)

    def finish(self, inputs, options=None, grid=None, type=None, outputs=1):
        grid = grid or (None if type else self.shared)
        if options is not None and self.random() < 0.1:
            options = None
        results = [self.tensor([], type or self.type, grid) for _ in range(outputs)]
        self.builder.operator(self.kind, inputs, results, options)

    def copying(self, inputs, options=None, **arguments):
        """Now and then its output has another grid, which the codes are copied into."""
        self.finish(inputs, options, self.grid() if self.random() < 0.2 else None, **arguments)

    def broadcast(self):
        shape = self.shape()
        other = [self.choice([1, size]) for size in shape][self.randint(0, len(shape)) :]
        return self.sample([shape, other], 2)

    def fixed(self, int8, int16):
        """The grid that a kernel demands of its output."""
        grids = {"INT8": int8, "UINT8": (int8[0], int8[1] + 128), "INT16": int16}
        return grids[self.type] if self.is_quantised else None


@maker("ABS", "COS", "ELU", "EXP", "FLOOR", "HARD_SWISH", "LOGICAL_NOT", "NEG", "SIN", "SQUARE")
@maker("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "ZEROS_LIKE", "GELU", "LEAKY_RELU")
def unary(c):
    options = {
        "GELU": schema.GeluOptionsT(c.flag()),
        "LEAKY_RELU": schema.LeakyReluOptionsT(c.uniform(0.01, 1.5)),
    }
    c.finish([c.data([*c.shape(0, 2), 40])], options.get(c.kind), c.grid())


@maker("LOG", "RSQRT", "SQRT")
def of_positive_numbers(c):
    x = c.values([60], grid=c.shared, positive=True)
    if c.shared:
        x[0] = c.shared[1]
    c.finish([c.operand(x, c.shared)], None, c.grid())


@maker("LOGISTIC", "TANH", "SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION")
def with_a_fixed_range(c):
    int8 = {"TANH": (1 / 128, 0), "L2_NORMALIZATION": (1 / 128, 0), "LOG_SOFTMAX": (1 / 16, 127)}
    options = schema.SoftmaxOptionsT(c.uniform(0.3, 2)) if c.kind == "SOFTMAX" else None
    grid = (2.0 ** -c.randint(11, 12), 0) if c.type == "INT16" and c.shared and c.flag() else None
    inputs = [c.data([*c.shape(1, 3), 9], grid)]
    output = c.tensor([], c.type, c.fixed(int8.get(c.kind, (1 / 256, -128)), (2**-15, 0)))
    c.builder.operator(c.kind, inputs, [output], options)


@maker("ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE", "PRELU", "FLOOR_DIV", "FLOOR_MOD", "POW")
def binary(c):
    first, second = c.broadcast()
    divides = "DIV" in c.kind or "MOD" in c.kind
    grid = (c.shared[0], 0) if c.shared and "FLOOR" in c.kind else c.grid()  # They divide codes.
    x = c.values(first, grid=c.shared, positive=c.kind == "POW" and c.type == "FLOAT32")
    if c.kind == "DIV" and c.shared:  # LiteRT's kernel overflows on small numerators.
        x[abs(x.astype(int) - c.shared[1]) < 16] = c.shared[1] + 16
    inputs = [c.operand(x, c.shared)]
    if c.kind == "PRELU" and c.type == "INT16":
        inputs.append(c.data(second, c.grid(2, "INT8"), "INT8"))
    else:
        inputs.append(c.data(second, grid, nonzero=divides, positive=c.kind == "POW"))
    table = getattr(schema, f"{c.kind.title()}OptionsT", None) if len(c.kind) == 3 else None
    c.finish(inputs, table(c.activation()) if table and c.kind != "POW" else None, c.grid(16))


@maker("MAXIMUM", "MINIMUM", "LOGICAL_AND", "LOGICAL_OR")
def choice_of_two(c):
    c.copying([c.data(shape) for shape in c.broadcast()])


@maker("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
def comparison(c):
    first, second = c.broadcast()
    c.shared = c.grid(span := c.choice([8, 0.05]))  # The finer grid has ties.
    c.finish([c.data(first), c.data(second, c.grid(span) if c.flag() else None)], type="BOOL")


@maker("SELECT", "SELECT_V2")
def select(c):
    shape = [*c.shape(0, 3), 2]
    condition = c.choice([shape, [], shape[:1] if c.kind == "SELECT" else shape[-1:]])
    c.copying([c.data(condition, type="BOOL"), c.data(shape), c.data(shape)])


@maker("ADD_N")
def add_n(c):
    shape = c.shape()
    c.finish([c.data(shape) for _ in range(c.randint(2, 4))])


@maker("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
def reduction(c):
    shape = c.shape()
    axes = [c.axis(len(shape)) for _ in range(c.randint(1, 3))]
    inputs = [c.data(shape), c.ints(c.choice([axes, axes[0]]))]
    grid = c.grid() if c.kind in ("MEAN", "SUM") and c.flag() else None
    c.finish(inputs, schema.ReducerOptionsT(c.flag()), grid)


@maker("ARG_MAX", "SHAPE")
def index(c):
    shape, type = c.shape(), c.choice(["INT32", "INT64"])
    inputs = [c.data(shape), c.ints([c.axis(len(shape))], wide=True)][: 1 + (c.kind != "SHAPE")]
    table = schema.ShapeOptionsT if c.kind == "SHAPE" else schema.ArgMaxOptionsT
    c.finish(inputs, table(getattr(schema.TensorType, type)), type=type)


@maker("CAST", types=(*TYPES, "FLOAT16", "UINT8"))
@maker("QUANTIZE", "DEQUANTIZE", types=("FLOAT32", "FLOAT16", "QINT8", "QUINT8", "QINT16"))
def conversion(c):
    codes = ["INT8", "UINT8", "INT16"]
    others = ["FLOAT32", "FLOAT16", "INT32", "INT64", "BOOL"]
    type = c.choice({"CAST": codes + others, "QUANTIZE": codes, "DEQUANTIZE": ["FLOAT32"]}[c.kind])
    is_quantised = c.kind == "QUANTIZE" or (type in codes and c.flag())
    x = c.data([50], positive=c.kind == "CAST" and "FLOAT" in c.type and type == "UINT8")
    c.finish([x], None, c.grid(type=type) if is_quantised else None, type)


PRODUCTS = ("FLOAT32", "QINT8", "QUINT8", "QINT16", *HYBRID)


def product(c, x, shape, dim, options, optional_bias=True, first=()):
    weight, scales = c.weight(shape, dim=dim, stored=c.is_hybrid or c.flag())
    sums = c.shared and scales * numpy.float32(c.shared[0])
    bias = -1 if optional_bias and c.flag() else c.bias(shape[dim], sums, c.type == "INT16")
    inputs = [*first, weight, x, bias] if first else [x, weight, bias]
    c.finish(inputs[:-1] if bias == -1 and (first or c.flag()) else inputs, options, c.grid(16))


@maker("FULLY_CONNECTED", types=PRODUCTS)
def fully_connected(c):
    shape = [*c.shape(1, 3), c.randint(1, 20)]
    options = schema.FullyConnectedOptionsT(c.activation(), 0, c.flag(), c.flag())
    product(c, c.data(shape), [c.randint(1, 9), shape[-1]], 0, options)


@maker("BATCH_MATMUL", types=PRODUCTS)
def batch_matmul(c):
    # LiteRT's hybrid kernel mixes up the rows' scales unless the data alone has one batch dim.
    (rows, depth, columns), batch = c.shape(3, 3), c.shape(0, 2 - c.is_hybrid)
    options = schema.BatchMatMulOptionsT(c.flag(), c.flag(), c.flag())
    x = c.data([*batch, *([rows, depth][:: -1 if options.adjX else 1])])
    shape = [
        *(batch if c.flag() and not c.is_hybrid else []),
        *([depth, columns][:: -1 if options.adjY else 1]),
    ]
    other = c.weight(shape)[0] if c.is_hybrid else c.data(shape, c.grid(2))
    output = c.tensor([], c.type, c.grid(16))
    c.builder.operator(c.kind, [x, other], [output], options)


@maker("CONV_2D", "DEPTHWISE_CONV_2D", types=PRODUCTS)
def convolution(c):
    channels, factor, (height, width) = c.randint(1, 3), c.randint(1, 3), c.choices([1, 2, 3], k=2)
    steps, dilations = c.choices([1, 2, 3], k=2), c.choices([1, 1, 2], k=2)
    padding, activation = c.randrange(2), c.activation()
    if c.kind == "CONV_2D":
        groups = c.choice([1, 1, 2])
        x, shape = c.data([2, 7, 6, groups * channels]), [groups * factor, height, width, channels]
        options = schema.Conv2DOptionsT(padding, *steps, activation, *dilations)
        product(c, x, shape, 0, options, optional_bias=False)
    else:
        x, shape = c.data([2, 7, 6, channels]), [1, height, width, channels * factor]
        options = schema.DepthwiseConv2DOptionsT(padding, *steps, factor, activation, *dilations)
        product(c, x, shape, 3, options, optional_bias=False)


@maker("TRANSPOSE_CONV", types=PRODUCTS)
def transpose_conv(c):
    image, window, steps = c.shape(2, 2), c.shape(2, 2), c.choices([1, 2, 3], k=2)
    padding, x = c.randrange(2), c.data([2, *image, 3])
    sizes = [
        (size - 1) * step + (span if padding else 1) + c.randrange(step)
        for size, span, step in zip(image, window, steps, strict=True)
    ]
    options = schema.TransposeConvOptionsT(padding, *steps[::-1], c.activation())
    product(c, x, [4, *window, 3], 0, options, first=[c.ints([2, *sizes, 4])])


@maker("AVERAGE_POOL_2D", "MAX_POOL_2D")
def pool(c):
    steps, window = c.choices([1, 2, 3], k=2), c.shape(2, 2)
    options = schema.Pool2DOptionsT(c.randrange(2), *steps, *window, c.activation())
    c.finish([c.data([2, 7, 6, 3])], options)


@maker("EMBEDDING_LOOKUP", types=(*TYPES, *HYBRID))
def embedding(c):
    indices, shape = c.ints(c.choices(range(5), k=3)), [5, *c.shape(1, 2)]
    c.copying([indices, c.weight(shape, dim=0)[0] if c.is_hybrid else c.data(shape)])


@maker("GATHER")
def gather(c):
    shape = c.shape()
    axis = c.axis(len(shape))
    indices = c.numbers.integers(0, shape[axis], c.shape(0, 2))
    inputs = [c.data(shape), c.ints(indices, wide=True)]
    c.builder.operator(
        c.kind, inputs, [c.tensor([], c.type, c.shared)], schema.GatherOptionsT(axis)
    )


@maker("RESHAPE")
def reshape(c):
    shape = c.shape()
    target = c.choice([[-1], [*shape[:0:-1], -1], [1, math.prod(shape)]])
    inputs = [c.data(shape), *([c.ints(target)] if c.flag() else [])]
    c.copying(inputs, schema.ReshapeOptionsT(target if len(inputs) == 1 else None))


@maker("SQUEEZE")
def squeeze(c):
    c.copying(
        [c.data([1, 3, 1, 2, 1])], schema.SqueezeOptionsT(c.sample([0, -3, 4], c.randrange(3)))
    )


@maker("EXPAND_DIMS", "TRANSPOSE", "REVERSE_V2", "TILE", "BROADCAST_TO")
def with_one_setting(c):
    rank = len(shape := c.shape())
    setting = {
        "EXPAND_DIMS": c.choice([[c.axis(rank + 1)], c.axis(rank + 1)]),
        "TRANSPOSE": [dim - rank * c.flag() for dim in c.sample(range(rank), rank)],
        "REVERSE_V2": c.choice([[c.axis(rank)], list(range(c.randrange(rank), rank))]),
        "TILE": c.choices([1, 2, 3], k=rank),
        "BROADCAST_TO": [*c.shape(0, 1), *(3 if size == 1 else size for size in shape)],
    }
    c.copying([c.data(shape), c.ints(setting[c.kind], wide=c.kind in ("TILE", "BROADCAST_TO"))])


@maker("CONCATENATION", "PACK")
def join(c):
    shape, count = c.shape(), c.randint(1, 3)
    if c.kind == "PACK":
        options = schema.PackOptionsT(count, c.axis(len(shape) + 1))
    else:
        options = schema.ConcatenationOptionsT(c.axis(len(shape)))
    c.copying([c.data(shape) for _ in range(count)], options)


@maker("UNPACK", "SPLIT", "SPLIT_V")
def divide(c):
    shape = c.shape()
    shape[axis := c.axis(len(shape))] = 6
    x = c.data(shape)
    if c.kind == "UNPACK":
        c.copying([x], schema.UnpackOptionsT(6, axis), outputs=6)
    elif c.kind == "SPLIT":
        c.copying([c.ints(axis), x], schema.SplitOptionsT(3), outputs=3)
    else:
        sizes = c.ints(c.choice([[1, 2, 3], [2, -1, 1], [-1, 1, 4]]), wide=True)
        c.copying([x, sizes, c.ints(axis)], schema.SplitVOptionsT(3), outputs=3)


@maker("SLICE", "DYNAMIC_UPDATE_SLICE")
def part(c):
    x = c.data(shape := c.shape())
    begin = [c.randrange(size) for size in shape]
    sizes = [c.randint(1, size - first) for size, first in zip(shape, begin, strict=True)]
    if c.kind == "SLICE":
        c.copying([x, c.ints(begin), c.ints([c.choice([size, -1]) for size in sizes])])
    else:
        c.copying([x, c.data(sizes), c.ints([c.randint(-2, 6) for _ in shape], wide=True)])


@maker("STRIDED_SLICE")
def strided_slice(c):
    rank = len(shape := c.shape())
    options = schema.StridedSliceOptionsT(c.getrandbits(rank), c.getrandbits(rank))
    begin, end = ([c.randint(-6, 6) for _ in shape] for _ in "be")
    strides, dim = c.choices([1, 1, 2, -1, -2], k=rank), c.randrange(rank)
    extra = c.choice(["shrinkAxisMask", "ellipsisMask", "newAxisMask", "offset", None])
    if extra == "shrinkAxisMask":
        begin[dim], strides[dim] = c.axis(shape[dim]), 1
    if extra == "offset":  # LiteRT crashes unless these bounds are stored and within the input.
        options.beginMask, options.endMask, strides = 0, 0, [1] * rank
        begin = [c.axis(size) for size in shape]
        end = [c.randint(1, size - first % size) for size, first in zip(shape, begin, strict=True)]
    if extra:
        setattr(options, extra, extra == "offset" or 1 << dim)
    x, stored = c.data(shape), options.offset or None
    bounds = [
        c.operand(numpy.array(each, "int32"), stored=stored) for each in (begin, end, strides)
    ]
    c.copying([x, *bounds], options)


@maker("PAD", "PADV2", "MIRROR_PAD")
def pad(c):
    x, mode = c.data(shape := c.shape()), c.randrange(2)
    widths = c.ints([c.choices(range(size), k=2) for size in shape], wide=True)
    inputs = [x, widths, c.data(c.choice([[], [1]]))] if c.kind == "PADV2" else [x, widths]
    c.copying(inputs, schema.MirrorPadOptionsT(mode) if c.kind == "MIRROR_PAD" else None)


@maker("FILL")
def fill(c):
    value = c.data([])
    c.copying([c.ints(c.shape(), wide=True), value])


@maker("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
def blocks(c):
    sizes = c.choices([1, 2, 3], k=c.randint(1, 2))
    widths = [c.choices([0, 1], k=2) for _ in sizes]
    if c.kind == "BATCH_TO_SPACE_ND":
        shape = [2 * math.prod(sizes), *[3] * len(sizes), 2]
    else:
        shape = [2, *(3 * size - sum(pair) for size, pair in zip(sizes, widths, strict=True)), 2]
    c.copying([c.data(shape), c.ints(sizes), c.ints(widths)])


CELLS = ("FLOAT32", "QINT8", *HYBRID)


@maker("SVDF", types=CELLS)
def svdf(c):
    (batch, units, memory), rank, inputs = c.shape(3, 3), c.randint(1, 2), c.randint(1, 20)
    x, state = c.data([batch, inputs]), (c.uniform(2e-4, 5e-3), 0) if c.is_quantised else None
    feature, _ = c.weight([units * rank, inputs], 0.5)
    time, scales = c.weight([units * rank, memory], type="INT16" if c.is_quantised else None)
    bias = c.bias(units, state and scales * numpy.float32(state[0])) if c.flag() else -1
    type = "INT16" if state else "FLOAT32"
    state = c.tensor([batch, units * rank * memory], type, state, isVariable=True)
    options = schema.SVDFOptionsT(rank, 1 if c.is_quantised else c.randrange(5), c.flag())
    c.finish([x, feature, time, bias, state], options, c.grid())


@maker("UNIDIRECTIONAL_SEQUENCE_LSTM", types=CELLS)
@maker("BIDIRECTIONAL_SEQUENCE_LSTM", types=("FLOAT32", *HYBRID))
def lstm(c):
    two_way, batch, inputs, cells = c.kind[0] == "B", c.randint(1, 3), c.randint(1, 9), 8
    coupled, peephole, projects, normalised = (c.random() < 0.3 for _ in range(4))
    normalised, time_major = normalised and not two_way, c.flag()
    width = 4 if projects and not (peephole and c.is_quantised) else cells
    x = c.data([12, batch, inputs] if time_major else [batch, 12, inputs])
    h = c.is_quantised and (c.uniform(1, 2) / 200, c.randint(-20, 20)) or None
    hidden = c.is_quantised and projects and (1 / 120, c.randint(-20, 20)) or h
    small = "INT16" if c.is_quantised else None

    def gates(make, count=4, present=True):
        return [make() if present and (i or not coupled) else (-1, None) for i in range(count)]

    def gain():
        if c.is_quantised:
            return c.weight([cells], type=small)
        return c.operand(c.values([cells]) / 2, stored=True), None

    has_bias = projects and c.flag()
    operands, gains = [x], gates(gain, present=normalised)
    for _ in range(1 + two_way):
        from_input = gates(lambda: c.weight([cells, inputs]))
        others = gates(lambda: c.weight([cells, width]))
        others += gates(lambda: c.weight([cells], type=small), 3, peephole)
        operands += [index for index, _ in from_input + others]
        factor = h and numpy.float32(2**-10 if normalised else c.shared[0])
        for index, scales in gains if normalised else from_input:
            operands.append(-1 if index == -1 else c.bias(cells, h and scales * factor))
        index, scales = c.weight([width, cells]) if projects else (-1, None)
        operands += [index, c.bias(width, h and scales * hidden[0]) if has_bias else -1]
    for _ in range(1 + two_way):
        cell = h and (2.0 ** -c.randint(9, 15), 0)
        operands.append(c.tensor([batch, width], c.type, h, isVariable=True))
        operands.append(c.tensor([batch, cells], small or "FLOAT32", cell, isVariable=True))
    operands += [-1] * 9 if two_way else [index for index, _ in gains]
    table = getattr(schema, f"{'Bi' if two_way else 'Uni'}directionalSequenceLSTMOptionsT")
    options = table(c.choice([2, 4, 4]), c.choice([0, 0.9]), c.choice([0, 0.4]))
    options.timeMajor, options.asymmetricQuantizeInputs = time_major, c.flag()
    options.mergeOutputs = two_way and time_major and c.flag()
    outputs = [c.tensor([], c.type, h) for _ in range(1 + (two_way and not options.mergeOutputs))]
    c.builder.operator(c.kind, operands, outputs, options)
    if c.is_quantised:
        sums = [c.tensor([0], "INT16", (c.uniform(2e-4, 1e-3), 0)) for _ in range(4)]
        c.builder.graph.operators[0].intermediates = [*sums, c.tensor([0], "INT8", hidden)]


def calls(case):
    """Each call's inputs. A recurrent operator gets several, with its input shuffled."""
    given = list(case.given.values())
    if case.kind != "SVDF" and "LSTM" not in case.kind:
        return [given]
    (x,) = given
    return [[case.numbers.permutation(x.ravel()).reshape(x.shape)] for _ in range(4)]


def as_tensors(arrays):
    return [torch.tensor(x.astype("float32") if x.dtype == "float16" else x) for x in arrays]
