"""Elementwise functions in a step have torch's values and gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from steps import Cell, assert_near, cast, loop, with_gradients

from torch_ext.nn import Recurrent

pytestmark = pytest.mark.kernels

UNARY = {
    **{
        name: getattr(torch, name)
        for name in (
            *("abs", "neg", "sign", "floor", "ceil", "round", "trunc", "frac", "exp", "exp2"),
            *("expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "square"),
            *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh"),
            *("acosh", "atanh", "sigmoid", "erf", "erfc", "logit", "nan_to_num", "relu"),
            *("isnan", "isinf", "isfinite", "logical_not"),
        )
    },
    **{
        name: getattr(F, name)
        for name in (
            *("relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus"),
            *("softsign", "logsigmoid", "hardtanh", "hardsigmoid", "hardswish", "hardshrink"),
            *("softshrink", "tanhshrink"),
        )
    },
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "elu in place": lambda x: F.elu(x * 1, 0.7, inplace=True),
    "softplus steep": lambda x: F.softplus(x, 2, 6),
    "threshold": lambda x: F.threshold(x, 0.5, -2),
    "clamp": lambda x: x.clamp(-1, 0.5),
    "clamp_min": lambda x: x.clamp(min=0),
    "clamp_max": lambda x: x.clamp(max=3),
    "round decimals": lambda x: x.round(decimals=1),
    "rsub": lambda x: 2 - x,
    "2 ** x": lambda x: 2**x,
    "fake_quantize": lambda x: torch.fake_quantize_per_tensor_affine(
        x.clamp(-9, 9), 0.25, 2, -8, 7
    ),
    **{f"x ** {n}": lambda x, n=n: x**n for n in (0, 1, 3, 5, -1, -2, 0.5, -0.5, 1.5)},
}
BINARY = {
    **{
        name: getattr(torch, name)
        for name in (
            *("add", "sub", "mul", "div", "pow", "maximum", "minimum", "fmax", "fmin", "atan2"),
            *("lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or", "logical_xor"),
            *("logaddexp", "fmod", "remainder", "xlogy"),
        )
    },
    "add alpha": lambda a, b: torch.add(a, b, alpha=3),
    "floor divide": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "trunc divide": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "clamp by tensors": lambda a, b: a.clamp(b, b + 1),
    "where": lambda a, b: torch.where((a > 0) & ~(b > 0) | (a == b), a, b),
    "masked_fill": lambda a, b: a.masked_fill(b > 0, -1.5),
    "lerp": lambda a, b: torch.lerp(a.clamp(-9, 9), torch.full_like(a, 2), b.clamp(-9, 9)),
    "addcmul": lambda a, b: torch.addcmul(a, a, b, value=0.5),
}
SPECIAL = [0, 0.5, 1, 2, 2.5, 3, 6, 20, 0.3, 1.7, 1e-4, 50, 200, 1e6, math.inf]
SPECIAL = torch.tensor([*SPECIAL, *(-each for each in SPECIAL[1:]), math.nan])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", [*UNARY, *BINARY])
def test_maps_at_ties_infinities_and_saturation(name, dtype, device):
    function = UNARY.get(name) or BINARY[name]
    operands = [SPECIAL] if name in UNARY else torch.cartesian_prod(SPECIAL, SPECIAL).unbind(1)
    given = cast([each[None, None] for each in operands], dtype)
    cell = Cell(lambda _, x, h: (function(*x), h))
    with torch.backends.mkldnn.flags(enabled=False):  # whose gelu of infinity is NaN
        want = with_gradients(loop(cell, given, torch.zeros(1, 1))[0], given)
    given = cast(given, dtype, device)
    got = with_gradients(Recurrent(cell)(given, torch.zeros(1, 1, device=device))[0], given)
    error = 40 * torch.finfo(dtype).eps
    for ours, theirs in zip(got, want, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=error, atol=error / 8, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("exp", -87, 88.7),
        ("expm1", -2, 2),
        ("log", 1e-3, 4),
        ("log1p", -0.9, 3),
        ("sin", -1.5, 1.5),
        ("cos", -500, 500),
        ("erf", -5, 5),
        ("sigmoid", -80, 20),
        ("tanh", -3, 3),
    ],
)
def test_float32_functions_are_within_a_few_units_in_the_last_place(name, low, high, device):
    x, function = torch.linspace(low, high, 20000).view(1, 1, -1), getattr(torch, name)
    got, _ = Recurrent(Cell(lambda _, x, h: (function(x), h)))(
        x.to(device), torch.zeros(1, 1, device=device)
    )
    floor = 1e-7 if name == "cos" else 0
    torch.testing.assert_close(got.cpu().double(), function(x.double()), rtol=6e-7, atol=floor)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_cast_to_a_narrower_type_rounds(dtype, device):
    x = torch.cat([torch.randn(500) * 10 ** torch.linspace(-9, 6, 500), SPECIAL]).view(1, 1, -1)
    layer = Recurrent(Cell(lambda _, x, h: (x.to(dtype).float(), h)))
    assert_near(layer(x.to(device), torch.zeros(1, 1, device=device))[0], x.to(dtype), 0)
