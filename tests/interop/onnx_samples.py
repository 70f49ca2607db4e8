"""Random single nodes of each operator that load_onnx supports, in each type that it allows.

A sampler takes a `Draw` and returns the node's inputs and attributes. The attribute `outputs`
is the node's number of outputs, and an attribute of None is left out.
"""

import random

import numpy
from onnx_helpers import onnx

OPSETS = (7, 9, 10, 11, 12, 13, 14, 16, 17, 18, 19, 20, 21, 22, 23, 24, 26)
TYPES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(bool)": "bool",
    **{f"tensor({name})": name for name in ("int8", "uint8", "int16", "int32", "int64")},
    **{f"tensor({name})": name for name in ("uint16", "uint32", "uint64")},
}
FAR = 2**63 - 1
SAMPLERS = {}


class Draw(random.Random):
    def __init__(self, op_type, seed):
        super().__init__(f"{op_type} {seed}")
        self.numbers = numpy.random.default_rng(self.getrandbits(32))
        self.opset = self.choice([each for each in OPSETS if onnx.defs.has(op_type, each)])
        self.schema = onnx.defs.get_schema(op_type, self.opset)
        self.dtype = self.type_of(0) if self.schema.inputs else None
        self.shape = self.sizes(self.randint(1, 4))
        self.rank = len(self.shape)

    def __new__(cls, *_):
        return super().__new__(cls)

    def type_of(self, position):
        allowed = self.schema.inputs[position].types
        names = [dtype for name, dtype in TYPES.items() if name in allowed]
        return self.choice(names + ["float32"] * 2 * ("float32" in names))

    def one(self, *choices):
        return self.choice(choices)

    def flag(self):
        return self.one(None, 0, 1)

    def maybe(self, value):
        return self.one(None, value)

    def sizes(self, rank, low=1, high=4):
        return [self.randint(low, high) for _ in range(rank)]

    def axis(self, rank=None):
        rank = rank or self.rank
        return self.randrange(-rank * (self.opset >= 11), rank)

    def axes(self, rank=None):
        rank = rank or self.rank
        dims = self.sample(range(rank), self.randint(1, rank))
        return [dim - rank * self.one(0, self.opset >= 11) for dim in dims]

    def x(self, shape=None, dtype=None, wide=False):
        """Has ties and zeros. `wide` integers are more than float32 can hold."""
        shape, dtype = self.shape if shape is None else shape, numpy.dtype(dtype or self.dtype)
        if dtype.kind == "f":
            values = self.numbers.normal(0, 2, shape)
            values = numpy.where(self.numbers.random(shape) < 0.3, (2 * values).round() / 2, values)
        elif dtype.kind != "b" and wide:
            limits = numpy.iinfo(dtype)
            values = self.numbers.integers(limits.min + 1, min(limits.max, FAR), shape)
        else:
            values = self.numbers.integers(
                -5 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 6, shape
            )
        return numpy.asarray(values).astype(dtype)

    def other(self, **options):
        """Broadcasts to `x`."""
        return self.x(
            [self.one(1, n, n) for n in self.shape[self.randint(0, self.rank) :]], **options
        )

    def indices(self, shape, size, dtype=None):
        values = self.numbers.integers(-size * (self.opset >= 11), size, shape)
        return numpy.asarray(values, dtype or self.one("int32", "int64"))

    def image(self, rank=None, channels=None):
        spatial = self.sizes(rank or self.randint(1, 3), 4, 7)
        return self.x([self.randint(1, 2), channels or self.randint(1, 3), *spatial])

    def setting(self, inputs, attributes, **values):
        """Early opsets have as attributes what later ones take as inputs."""
        for name, value in values.items():
            if name in self.schema.attributes:
                attributes[name] = value
            else:
                inputs.append(None if value is None else numpy.asarray(value))
        return inputs, attributes


def ints(values):
    return numpy.asarray(values, "int64")


def floats(values):
    return numpy.asarray(values, "float32")


def code_of(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(numpy.dtype(dtype))


def sampler(names):
    def register(function):
        SAMPLERS.update(dict.fromkeys(names.split(), function))
        return function

    return register


@sampler(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Cosh Erf Exp Floor HardSwish "
    "Identity Log Mish Neg NonZero Not Reciprocal Relu Round Sigmoid Sign Sin Sinh Size Softplus "
    "Softsign Sqrt Tan Tanh Celu Elu HardSigmoid LeakyRelu Selu Shrink Swish ThresholdedRelu"
)
def _unary(r):
    names = [name for name in r.schema.attributes]
    shape = r.one(r.shape, r.shape, [0, 2], *[[]] * (r.schema.name != "NonZero"))
    return [r.x(shape, wide=True)], {name: r.one(None, 0.5, 2.0) for name in names}


@sampler("IsNaN IsInf")
def _tests(r):
    x = r.numbers.choice([1, numpy.nan, numpy.inf, -numpy.inf], r.shape).astype(r.dtype)
    return [x], {name: r.flag() for name in r.schema.attributes}


@sampler(
    "Add Sub Mul And Or Xor BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less "
    "LessOrEqual"
)
def _binary(r):
    return r.sample([r.x(wide=r.flag()), r.other(wide=r.flag())], 2), {}


@sampler("Div Mod")
def _division(r):
    divisor = r.other()
    fmod = 1 if r.dtype.startswith("float") else r.flag()
    return [r.x(wide=True), numpy.asarray(divisor + (divisor == 0), r.dtype)], {"fmod": fmod}


@sampler("BitShift")
def _shift(r):
    return [r.x(wide=True), r.other()], {"direction": r.one("LEFT", "RIGHT")}


@sampler("Pow")
def _power(r):
    exponent = r.other(dtype=r.type_of(1) if r.opset >= 12 else r.dtype)
    if not r.dtype.startswith("float"):
        return [abs(r.x()), numpy.asarray(abs(exponent))], {}
    return [r.x(), exponent], {}


@sampler("PRelu")
def _slope(r):
    return [r.x(), r.other()], {}


@sampler("Max Min Sum Mean")
def _variadic(r):
    more = [r.other() if r.opset > 7 else r.x() for _ in range(r.randint(0, 2))]
    return r.sample([r.x(wide=True), *more], 1 + len(more)), {}


@sampler("Where")
def _where(r):
    dtype = r.type_of(1)
    return [r.other(), r.x(dtype=dtype, wide=True), r.other(dtype=dtype)], {}


@sampler("Clip")
def _clip(r):
    bounds = {name: r.maybe(r.x([])) for name in ("min", "max")}
    if r.opset < 11:
        bounds = {name: None if x is None else float(x) for name, x in bounds.items()}
    return r.setting([r.x(wide=r.flag())], {}, **bounds)


@sampler("Cast CastLike")
def _cast(r):
    to = r.choice(list(TYPES.values()))
    x = r.x(wide=True)
    x = abs(x) if to.startswith("uint") and x.dtype.kind == "f" else x
    return ([x], {"to": code_of(to)}) if r.schema.name == "Cast" else ([x, r.x([1], to)], {})


@sampler("BitCast")
def _bit_cast(r):
    size = numpy.dtype(r.dtype).itemsize
    if size == 2:
        return [r.x(dtype="float32")], {"to": code_of("uint32")}
    return [r.x()], {"to": code_of(r.one(f"int{8 * size}", r.dtype))}


@sampler("Gelu")
def _gelu(r):
    return [r.x()], {"approximate": r.one(None, "none", "tanh")}


@sampler("Dropout")
def _dropout(r):
    ratio = r.maybe(0.25 if r.opset < 12 else floats(0.25))
    return r.setting([r.x()], {"outputs": r.randint(1, 1 + (r.opset >= 12))}, ratio=ratio)


@sampler("Softmax LogSoftmax Hardmax")
def _softmax(r):
    return [r.x()], {"axis": r.axis() if r.rank < 2 else r.maybe(r.axis())}


@sampler(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
    "ReduceSum ReduceSumSquare"
)
def _reduce(r):
    name, axes = r.schema.name, r.maybe(r.axes())
    x = r.x(wide=name in ("ReduceMax", "ReduceMin"))
    if name not in ("ReduceMean", "ReduceLogSum", "ReduceLogSumExp") and r.random() < 0.1:
        x = x[:0]
    elif name == "ReduceLogSum":
        x = abs(x) + 1
    elif name == "ReduceLogSumExp":  # ONNX Runtime would truncate each term of an integer sum.
        x = 40 * r.x(dtype=r.one("float32", "float64"))
    elif name == "ReduceProd" and x.dtype.kind != "f":
        x = x.clip(-1, 1)
    elif name in ("ReduceSum", "ReduceMean", "ReduceL1") and x.dtype.kind != "f":
        x = x * 1_000_001
    if "axes" not in r.schema.attributes and axes is None:
        axes = r.maybe(ints([]))
    return r.setting([x], {"keepdims": r.flag(), "noop_with_empty_axes": r.flag()}, axes=axes)


@sampler("ArgMax ArgMin")
def _arg(r):
    return [r.x()], {"axis": r.maybe(r.axis()), "keepdims": r.flag(), "select_last_index": r.flag()}


@sampler("CumSum CumProd")
def _cumulative(r):
    axis = numpy.asarray(r.axis(), r.one("int32", "int64"))
    return [r.x(), axis], {"exclusive": r.flag(), "reverse": r.flag()}


@sampler("TopK")
def _top(r):
    axis = r.maybe(r.axis())
    k = r.randint(1, r.shape[-1 if axis is None else axis])
    attributes = {"axis": axis, "largest": r.flag(), "outputs": 2}
    return r.setting([r.x()], attributes, k=k if r.opset < 10 else [k])


@sampler("Unique")
def _unique(r):
    return [r.x()], {"axis": r.maybe(r.axis()), "sorted": r.flag(), "outputs": r.randint(1, 4)}


@sampler("Shape")
def _shape(r):
    return [r.x(r.one(r.shape, []))], {n: r.maybe(r.randint(-5, 5)) for n in ("start", "end")}


@sampler("Reshape")
def _reshape(r):
    shape = r.one([-1], [0, -1], r.shape[::-1], [1, *r.shape], [*r.shape[:-1], -1, 1])
    if r.opset >= 14 and r.random() < 0.2:
        return [r.x([2, 0]), ints([0, 3])], {"allowzero": 1}
    return r.one([r.x(), ints(shape)], [r.x(), ints(shape)], [r.x([1]), ints([])]), {}


@sampler("Flatten")
def _flatten(r):
    return [r.x(r.one(r.shape, [0, *r.shape[1:]]))], {"axis": r.one(None, r.axis(), r.rank)}


@sampler("Squeeze")
def _squeeze(r):
    axes = r.axes()
    for axis in axes:
        r.shape[axis] = 1
    return r.setting([r.x()], {}, axes=r.maybe(axes))


@sampler("Unsqueeze")
def _unsqueeze(r):
    axes = r.axes(r.rank + 1)[:1] if r.flag() else [r.rank + 1, r.one(0, -2 if r.opset > 10 else 1)]
    is_scalar = len(axes) == 1 and r.opset >= 13 and r.one(0, 1)
    return r.setting([r.x()], {}, axes=axes[0] if is_scalar else axes)


@sampler("Transpose")
def _transpose(r):
    return [r.x()], {"perm": r.maybe(r.sample(range(r.rank), r.rank))}


@sampler("Expand")
def _expand(r):
    return [r.other(), ints([r.one(1, n) for n in [2, *r.shape][r.randint(0, r.rank + 1) :]])], {}


@sampler("Tile")
def _tile(r):
    return [r.x(), ints(r.sizes(r.rank, 0, 3))], {}


@sampler("Concat")
def _concat(r):
    axis, parts = r.axis(), []
    for size in r.sizes(r.randint(1, 3), 0, 3):
        r.shape[axis] = size
        parts.append(r.x(wide=True))
    return parts, {"axis": axis}


@sampler("Split")
def _split(r):
    axis, sizes = r.axis(), r.sizes(r.randint(1, 3), 0, 3)
    attributes = {"axis": axis, "outputs": len(sizes)}
    if r.flag():
        r.shape[axis] = 5 if r.opset >= 18 else 6
        return [r.x()], {**attributes, "num_outputs": len(sizes)}
    r.shape[axis] = sum(sizes)
    return r.setting([r.x()], attributes, split=sizes)


@sampler("Slice")
def _slice(r):
    axes = r.axes()
    starts, ends = ([r.one(r.randint(-6, 6), r.randint(-2, 2), n) for _ in axes] for n in (0, FAR))
    steps = [r.one(1, 2, 1 if end == FAR else -1, 3 if end == FAR else -2) for end in ends]
    more = {"steps": r.maybe(steps)} if r.opset >= 10 else {}
    return r.setting([r.x()], {}, starts=starts, ends=ends, axes=r.maybe(axes), **more)


@sampler("Pad")
def _pad(r):
    mode = r.one(None, "constant", "edge", "reflect", *["wrap"] * (r.opset >= 19))
    axes = r.maybe(r.axes()) if r.opset >= 18 else None
    x, pads = r.x(r.sizes(r.rank, 5, 6), wide=True), r.sizes(2 * len(axes or r.shape), -1, 2)
    if r.opset < 11:
        return [x], {"mode": mode, "pads": pads, "value": r.maybe(1.5)}
    return [x, ints(pads), r.maybe(r.x([], wide=True)), axes and ints(axes)], {"mode": mode}


@sampler("CenterCropPad")
def _crop(r):
    axes = r.maybe(r.axes())
    return [r.x(), ints(r.sizes(len(axes or r.shape), 1, 6))], {"axes": axes}


@sampler("Gather")
def _gather(r):
    axis = r.axis()
    return [r.x(wide=True), r.indices(r.sizes(r.randint(0, 2), 0), r.shape[axis])], {"axis": axis}


@sampler("GatherElements")
def _gather_elements(r):
    axis = r.axis()
    return [r.x(), r.indices([r.randint(1, n) for n in r.shape], r.shape[axis])], {"axis": axis}


@sampler("GatherND")
def _gather_nd(r):
    batch = r.randrange(r.rank) if r.opset >= 12 else 0
    shape = [*r.shape[:batch], *r.sizes(r.randint(0, 2))]
    sizes = r.shape[batch : r.randint(batch + 1, r.rank)]
    indices = numpy.stack([r.indices(shape, size, "int64") for size in sizes], -1)
    return [r.x(), indices], {"batch_dims": batch}


def _reduction(r):
    return r.one(None, *["add", "mul"] * (r.opset >= 16), *["max", "min"] * (r.opset >= 18))


@sampler("Scatter ScatterElements")
def _scatter(r):
    axis, reduction = r.axis(), _reduction(r)
    shape = [r.randint(1, size) for size in r.shape]
    shape[axis] = shape[axis] if reduction else 1  # Otherwise repeated indices are undefined.
    inputs = [r.x(), r.indices(shape, r.shape[axis]), r.x(shape)]
    return inputs, {"axis": axis, "reduction": reduction}


@sampler("ScatterND")
def _scatter_nd(r):
    reduction, depth = _reduction(r), r.randint(1, r.rank)
    shape = r.sizes(r.randint(0, 2), 1, 3 if reduction else 1)
    indices = numpy.stack([r.indices(shape, size, "int64") for size in r.shape[:depth]], -1)
    return [r.x(), indices, r.x([*shape, *r.shape[depth:]])], {"reduction": reduction}


@sampler("TensorScatter")
def _tensor_scatter(r):
    mode = r.one(None, "linear", "circular")
    starts = ints([1, 4 if mode == "circular" else 3])
    return [r.x([2, 5, 3]), r.x([2, 2, 3]), r.maybe(starts)], {"mode": mode, "axis": r.maybe(1)}


@sampler("Compress")
def _compress(r):
    axis = r.maybe(r.axis())
    return [r.x(), r.x([r.randint(1, r.shape[axis or 0])], "bool")], {"axis": axis}


@sampler("OneHot")
def _one_hot(r):
    depth = numpy.asarray(r.one(4, [4]), r.type_of(1))
    indices = r.x() if r.opset >= 11 else abs(r.x())
    inputs = [indices, depth, r.x([2], r.one("float32", "int64", "int32"), wide=True)]
    return inputs, {"axis": r.maybe(r.axis(r.rank + 1))}


@sampler("Trilu")
def _triangle(r):
    return [r.x([*r.shape, 3]), r.maybe(ints(r.randint(-3, 3)))], {"upper": r.flag()}


@sampler("EyeLike")
def _eye(r):
    dtype = r.maybe(code_of(r.one("float32", "float64", "int32", "int64")))
    return [r.x(r.sizes(2))], {"k": r.maybe(r.randint(-4, 4)), "dtype": dtype}


@sampler("ConstantOfShape")
def _filled(r):
    value = onnx.numpy_helper.from_array(r.x([1], r.choice(list(TYPES.values())), wide=True))
    return [ints(r.sizes(r.randint(0, 3), 0))], {"value": r.maybe(value)}


@sampler("Range")
def _range(r):
    step = r.one(1, 2, -3, *[0.25, 0.1] * r.dtype.startswith("float"))
    return [r.x([]), r.x([]), numpy.asarray(step, r.dtype)], {}


@sampler("ReverseSequence")
def _reverse(r):
    batch, shape = r.one(0, 1), [3, 4, *r.shape[2:]]
    lengths = ints(r.sizes(shape[batch], 0, shape[1 - batch]))
    return [r.x(shape), lengths], {"batch_axis": batch, "time_axis": 1 - batch}


@sampler("DepthToSpace SpaceToDepth")
def _blocks(r):
    return [r.x([2, 8, 4, 6])], {"blocksize": 2, "mode": r.one(None, "DCR", "CRD")}


@sampler("MatMul")
def _matmul(r):
    left, right = r.one([3], [2, 3], [4, 2, 3]), r.one([3], [3, 2], [2, 1, 3, 5])
    return [r.x(left), r.x(right)], {}


@sampler("Gemm")
def _gemm(r):
    a, b = r.flag(), r.flag()
    bias = r.x(r.one([], [4], [2, 1], [2, 4]))
    inputs = [r.x([3, 2] if a else [2, 3]), r.x([4, 3] if b else [3, 4]), r.maybe(bias)]
    return inputs, {"transA": a, "transB": b, "alpha": r.maybe(0.5), "beta": r.one(None, 0.0, 2.0)}


@sampler("Einsum")
def _einsum(r):
    equation, *shapes = r.one(
        ("ij,jk", [2, 3], [3, 4]),
        ("...i, ...i -> ...", [2, 3], [1, 3]),
        ("ii->i", [3, 3]),
        ("bA->", [2, 3]),
        ("ab,bc,c->a", [2, 3], [3, 4], [4]),
    )
    return [r.x(shape) for shape in shapes], {"equation": equation}


@sampler("Det")
def _determinant(r):
    return [r.x([*r.shape[2:], 3, 3])], {}


def _window(r, rank):
    mode = r.one(None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    kernel = r.sizes(rank, 1, 3)
    pads = [r.one(size - 1, r.randrange(size)) for size in kernel * 2]
    is_same = "SAME" in str(mode)  # for which ONNX Runtime ignores dilations, and crops
    return {
        "kernel_shape": kernel,
        "auto_pad": mode,
        "pads": r.maybe(pads) if mode in (None, "NOTSET") else None,
        "strides": r.maybe([r.randint(1, size if is_same else 3) for size in kernel]),
        "dilations": None if is_same else r.maybe([r.randint(1, 1 + (n < 3)) for n in kernel]),
    }


@sampler("Conv ConvTranspose ConvInteger")
def _conv(r):
    rank, group = r.randint(1, 3), r.randint(1, 2)
    x, attributes = r.image(rank, 2 * group), {**_window(r, rank), "group": group}
    kernel = attributes["kernel_shape"]
    if r.schema.name == "ConvTranspose":
        extra = [r.randrange(stride) for stride in attributes["strides"] or [1] * rank]
        attributes["output_padding"] = r.maybe(extra)
        return [x, r.x([2 * group, 3, *kernel]), r.maybe(r.x([3 * group]))], attributes
    weight = r.x([3 * group, 2, *kernel], wide=True)
    if r.schema.name == "ConvInteger":
        return [x, weight, r.maybe(r.x([])), r.maybe(r.x([]))], attributes
    return [x, weight, r.maybe(r.x([3 * group]))], attributes


@sampler("MaxPool AveragePool LpPool")
def _pool(r):
    x = r.image(rank := r.randint(1, 3))
    attributes = {**_window(r, rank), "count_include_pad": r.flag(), "p": r.one(None, 1, 3)}
    attributes["ceil_mode"] = r.flag() if attributes["auto_pad"] in (None, "NOTSET") else None
    if r.schema.name == "MaxPool" and r.opset > 7:
        attributes |= {"outputs": r.randint(1, 2), "storage_order": r.flag()}
    return [x], attributes


@sampler("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def _global_pool(r):
    return [r.image()], {"p": r.one(None, 1, 3)}


@sampler("MaxUnpool")
def _unpool(r):
    indices = ints(r.sample(range(32), 8)).reshape(1, 2, 2, 2)
    return [r.x([1, 2, 2, 2]), indices, r.maybe(ints([1, 2, 5, 5]))], {
        "kernel_shape": [2, 2],
        "strides": [2, 2],
    }


def _epsilon(r):
    return {"epsilon": r.maybe(0.1)}


@sampler("BatchNormalization InstanceNormalization")
def _normalise(r):
    statistics = [r.x([3]), abs(r.x([3])) + 1] if r.schema.name == "BatchNormalization" else []
    return [r.image(channels=3), r.x([3]), r.x([3]), *statistics], _epsilon(r)


@sampler("GroupNormalization")
def _group_norm(r):
    size = 4 if r.opset >= 21 else 2
    return [r.image(channels=4), r.x([size]), r.x([size])], {"num_groups": 2, **_epsilon(r)}


@sampler("LayerNormalization RMSNormalization")
def _layer_norm(r):
    r.shape[-1], axis = 5, r.maybe(r.axis())
    shape = r.one(r.shape[-1 if axis is None else axis :], [5], [1])
    attributes = {"axis": axis, **_epsilon(r)}
    if r.schema.name == "RMSNormalization":
        return [r.x(), r.x(shape)], attributes
    return [r.x(), r.x(shape), r.maybe(r.x(shape))], {**attributes, "outputs": r.randint(1, 3)}


@sampler("LpNormalization")
def _lp_norm(r):
    return [r.x()], {"axis": r.maybe(r.axis()), "p": r.one(None, 1, 2)}


@sampler("MeanVarianceNormalization")
def _mean_variance(r):
    return [r.image(2)], {"axes": r.one(None, [2, 3], [1, 2, 3])}


@sampler("Resize Upsample")
def _resize(r):
    is_old = r.schema.name == "Upsample"
    x = r.x([1, 2, r.one(3, 10, 100), r.randint(1, 7)])
    factors = (1, 1.1, 1.3, 1.5, 2, 2.3, 3, *[0.3, 0.5, 0.7, 0.9] * (not is_old))
    scales = floats([1, 1, r.choice(factors), r.choice(factors) if x.shape[3] > 3 else 1])
    attributes = {"mode": r.one(None, "nearest", *["linear"] * 2 * (x.dtype.kind == "f"))}
    if r.opset < 11:
        return r.setting([x], attributes, scales=scales.tolist() if r.opset < 9 else scales)
    coordinates = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    attributes["coordinate_transformation_mode"] = r.one(None, *coordinates)
    attributes["nearest_mode"] = r.one(None, "round_prefer_ceil", "floor", "ceil")
    start = 2 * r.one(0, r.opset >= 18)
    attributes["axes"], none = [2, 3] if start else None, floats([]) if r.opset < 13 else None
    sizes = ints([1, 2, *r.sizes(2, 1, 12)])
    return [x, none, *r.one([scales[start:]], [none, sizes[start:]])], attributes


@sampler("GridSample")
def _grid_sample(r):
    modes = ("linear", "nearest", "cubic") if r.opset >= 20 else ("bilinear", "nearest", "bicubic")
    padding = r.one(None, "zeros", "border", "reflection")
    grid = r.numbers.uniform(-1.3, 1.3, [1, 3, 2, 2]).astype(r.dtype)
    attributes = {"mode": r.one(None, *modes), "padding_mode": padding, "align_corners": r.flag()}
    return [r.x([1, 2, 4, 5]), grid], attributes


@sampler("AffineGrid")
def _affine_grid(r):
    rank = r.randint(2, 3)
    size = ints([2, 3, *r.sizes(rank, 2)])
    return [r.x([2, rank, rank + 1]), size], {"align_corners": r.flag()}


@sampler("RoiAlign MaxRoiPool")
def _regions(r):
    x, boxes = r.x([2, 2, 6, 7]), numpy.asarray([[0.3, 1, 4, 5.2], [2, 0, 6, 2.6]], r.dtype)
    scale = {"spatial_scale": r.maybe(0.7)}
    if r.schema.name == "MaxRoiPool":
        return [x, numpy.insert(boxes, 0, [1, 0], 1)], {"pooled_shape": [2, 3], **scale}
    return [x, boxes, ints([1, 0])], {
        "coordinate_transformation_mode": r.one(None, "half_pixel", "output_half_pixel"),
        "mode": r.maybe("avg"),
        "sampling_ratio": r.maybe(2),
        "output_height": r.maybe(2),
        "output_width": r.maybe(3),
        **scale,
    }


@sampler("DeformConv")
def _deform(r):
    inputs = [r.x([1, 2, 4, 4]), r.x([2, 2, 2, 2]), r.x([1, 8, 3, 3]), r.maybe(r.x([2]))]
    return [*inputs, r.maybe(r.x([1, 4, 3, 3]))], {"kernel_shape": r.maybe([2, 2])}


@sampler("NonMaxSuppression")
def _suppress(r):
    boxes, scores = (floats(r.numbers.random(shape)) for shape in ([2, 6, 4], [2, 2, 6]))
    settings = [ints([3]), r.maybe(floats([0.2])), r.maybe(floats([0.4]))]
    return [boxes, scores, *settings], {"center_point_box": r.flag()}


@sampler("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _loss(r):
    labels = r.numbers.integers(0, 3, [4, *r.shape[2:]]).astype(r.type_of(1))
    labels[0] = 0
    inputs = [r.x([4, 3, *r.shape[2:]]), labels, r.maybe(abs(r.x([3])) + 1)]
    attributes = {"reduction": r.one(None, "none", "sum", "mean"), "ignore_index": r.maybe(1)}
    return inputs, {**attributes, "outputs": r.randint(1, len(r.schema.outputs))}


@sampler("Attention")
def _attention(r):
    heads, shared = 4, r.one(4, 2)
    attributes = {"scale": r.maybe(0.3), "is_causal": r.flag(), "softcap": r.maybe(2.0)}
    shapes = [[2, heads, 3, 4], [2, shared, 5, 4], [2, shared, 5, 6]]
    if r.flag():
        shapes = [[batch, steps, count * size] for batch, count, steps, size in shapes]
        attributes |= {"q_num_heads": heads, "kv_num_heads": shared}
    allowed = r.x([3, 5], "bool")
    allowed[:, 0] = True
    return [*map(r.x, shapes), r.one(None, allowed, r.x([3, 5]))], attributes


@sampler("RotaryEmbedding")
def _rotary(r):
    size, positions = r.maybe(4), r.maybe(ints([[0, 4, 2], [1, 1, 3]]))
    shape = [*([2, 3] if positions is None else [5]), (size or 8) // 2]
    x, heads = r.one((r.x([2, 2, 3, 8]), None), (r.x([2, 3, 16]), 2))
    attributes = {"interleaved": r.flag(), "rotary_embedding_dim": size, "num_heads": heads}
    return [x, r.x(shape), r.x(shape), positions], attributes


@sampler("BlackmanWindow HannWindow")
def _taper(r):
    dtype = r.maybe(code_of(r.one("float32", "float64")))
    return [numpy.asarray(r.randint(2, 9), r.dtype)], {
        "periodic": r.flag(),
        "output_datatype": dtype,
    }


@sampler("MelWeightMatrix")
def _mel(r):
    sizes = [numpy.asarray(n, r.dtype) for n in (r.randint(3, 9), r.one(16, 64), 8000)]
    return [*sizes, floats(r.one(0, 60)), floats(r.one(3000, 3900))], {}


@sampler("DFT")
def _dft(r):
    parts, axis = r.randint(1, 2), r.one(None, 1, 2, -2)
    onesided = r.flag() if parts == 1 else None
    attributes = {"onesided": onesided, "inverse": not onesided and r.flag()}
    inputs = [r.x([2, 5, 4, parts]), r.maybe(ints(r.randint(3, 8)))]
    r.setting(inputs, attributes, axis=axis)
    while inputs[-1] is None:  # ONNX Runtime crashes on an empty name there.
        inputs.pop()
    return inputs, attributes


@sampler("STFT")
def _stft(r):
    window, length = r.one((r.x([4]), None), (r.x([4]), ints(4)), (None, ints(5)))
    return [r.x([2, 13, 1]), ints(r.randint(1, 3)), window, length], {"onesided": r.flag()}


@sampler("QuantizeLinear DequantizeLinear")
def _quantise(r):
    axis = r.maybe(r.axis()) if r.opset >= 13 else None
    shape = [] if axis is None else [r.shape[axis]]
    scale = floats(r.numbers.choice([0.5, 0.03, 2], shape))
    if r.schema.name == "QuantizeLinear":
        zero = r.x(shape, r.type_of(2), wide=True)
        return [r.x(dtype="float32"), scale, r.maybe(zero)], {"axis": axis}
    zero = None if r.dtype == "int32" else r.maybe(r.x(shape, wide=True))
    return [r.x(wide=True), scale, zero], {"axis": axis}


@sampler("DynamicQuantizeLinear")
def _dynamic(r):
    return [floats(r.numbers.normal(0, r.one(0, 1, 1), r.shape)) + r.one(0, 9, -9)], {"outputs": 3}


@sampler("MatMulInteger")
def _integer_product(r):
    depth, dtype = r.one(3, 9000), r.one("int8", r.dtype)
    left, right = abs(r.x([2, depth], wide=True)), r.x([depth, 4], dtype, wide=True) // 2
    return [left, right, r.maybe(r.x([])), r.maybe(r.x(r.one([], [4]), dtype))], {}


@sampler("GRU LSTM RNN")
def _recurrent(r):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[r.schema.name]
    direction = r.one(None, "reverse", "bidirectional")
    count, states = 1 + (direction == "bidirectional"), len(r.schema.outputs) - 1
    weights = [r.x([count, gates * 4, size]) / 4 for size in (2, 4)]
    optional = [r.x([count, gates * 8]), numpy.asarray(r.sizes(3, 0, 5), "int32")]
    optional += [r.x([count, 3, 4]) for _ in range(states)] + [r.x([count, 12])] * (states - 1)
    names = [r.one("Sigmoid", "Tanh") for _ in range(count * functions)]
    coupled = r.flag()
    return [r.x([5, 3, 2]), *weights, *map(r.maybe, optional)], {
        "hidden_size": 4,
        "direction": direction,
        "activations": None if coupled else r.maybe(names),
        "clip": r.maybe(0.8),
        "input_forget": coupled,
        "linear_before_reset": r.flag(),
        "outputs": r.randint(1, 1 + states),
    }
