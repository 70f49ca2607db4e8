import pytest
import torch

from torch_ext import broadcast_shape, broadcast_to


@pytest.mark.parametrize(
    ("source", "target", "align", "expected"),
    [
        ((3, 1), [-1, 4], "left", (3, 4)),
        ((3,), [1], "left", (3,)),
        ((1,), [0], "left", (0,)),
        ((3, 1), [2, 1, 4], "left", (2, 3, 4)),
        ((2, 3), [3], "left", (2, 3)),
        ((2, 3), [], "left", (2, 3)),
        ((3,), [-1, 3], "left", (3, 3)),
        ((1, 3), [4, -1, 3], "left", (4, 3, 3)),
        ((1, 3), [4, -1, 3], "right", (4, 1, 3)),
        ((3,), [2, -1], "right", (2, 3)),
        ((2, 3), [-1], "right", (2, 3)),
        ((), [1] * 8, "left", (1,) * 8),
    ],
)
def test_shapes(source, target, align, expected, device):
    input = torch.randn(source, device=device)
    dtypes = [torch.int8, torch.int32, torch.int64, torch.float32]
    dtypes += [] if -1 in target else [torch.uint32]
    for shape in [target, *(torch.tensor(target, dtype=dtype) for dtype in dtypes)]:
        assert broadcast_shape(source, shape, align=align) == expected
        output = broadcast_to(input, shape, align=align)
        assert output.is_contiguous() and torch.equal(output, input.expand(expected))


def test_result_is_a_copy():
    input = torch.zeros(3)
    broadcast_to(input, [3]).add_(1)
    assert not input.any()


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ((2,), [3], "3 meets 2"),
        ((2,), [0], "0 meets 2"),
        ((3,), [2, -1], r"shape\[1\] must be a size"),
        ((1,), [-2], r"shape\[0\] must be a size"),
        ((1,), torch.tensor([2.5]), "whole numbers, got 2.5"),
        ((1,), torch.tensor([torch.nan]), "whole numbers, got nan"),
        ((1,), [1] * 9, "at most 8 dims, got 9"),
        ((1,) * 9, [1], "input may have at most 8 dims"),
        ((1,), [2**40, 2**40], r"fewer than 2\*\*63"),
        ((1,), [2**31, 2**31], "more bytes than"),
        ((1,), torch.tensor([True]), "integer or float tensor"),
        ((1,), 3, "sequence of ints"),
    ],
)
def test_refusals(source, target, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        broadcast_to(torch.zeros(source), target)


def test_ops_check_their_own_arguments(device):
    x = torch.zeros(2, 3, device=device)
    for shape in ([3], [2, 4], [-1, 2, 3]):
        with pytest.raises(RuntimeError, match="does not expand"):
            torch.ops.torch_ext.broadcast_to(x, shape)
    with pytest.raises(RuntimeError, match="does not expand"):
        torch.ops.torch_ext.sum_to(x, [4])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_derivatives(dtype, device):
    x = torch.randn(3, 1, dtype=dtype, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: broadcast_to(x, [2, 1, 4]), x)
    assert torch.autograd.gradgradcheck(lambda x: broadcast_to(x, [2, 1, 4]) ** 2, x)


def test_per_sample_gradients(device):
    def per_sample(expand):
        loss = lambda x: (expand(x, [2, 3, 4]) * weights).square().sum()  # noqa: E731
        return torch.func.vmap(torch.func.grad(loss), in_dims=1)(xs)

    xs, weights = torch.randn(3, 5, 1, device=device), torch.randn(2, 3, 4, device=device)
    torch.testing.assert_close(per_sample(broadcast_to), per_sample(torch.broadcast_to))


@pytest.mark.parametrize(
    ("name", "source", "shape"),
    [("broadcast_to", (3, 1), [2, 3, 4]), ("sum_to", (2, 3, 4), [3, 1])],
)
def test_opcheck(name, source, shape, device):
    x = torch.randn(source, device=device, requires_grad=True)
    results = torch.library.opcheck(getattr(torch.ops.torch_ext, name).default, (x, shape))
    assert set(results.values()) == {"SUCCESS"}


def test_compiles_with_symbolic_sizes(device, fresh_compiler):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def spread(state, like):
        return broadcast_to(state, [-1, like.shape[0], 1]) * like

    state = torch.randn(2, 1, 4, device=device, requires_grad=True)
    for batch, stance in ((3, "default"), (7, "fail_on_recompile")):
        like = torch.randn(batch, 4, device=device)
        with torch.compiler.set_stance(stance):
            output = spread(state, like)
        torch.testing.assert_close(output, state * like)
        (grad,) = torch.autograd.grad(output.sum(), state)
        torch.testing.assert_close(grad, like.sum(0).expand(2, 1, 4))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_with_a_shape_tensor(backend, device, fresh_compiler):
    compiled = torch.compile(broadcast_to, fullgraph=True, dynamic=True, backend=backend)
    x = torch.randn(3, 1, device=device, requires_grad=True)
    for target, expected in (([-1, 4], (3, 4)), ([1, 2], (3, 2)), ([3, 1], (3, 1))):
        output = compiled(x, torch.tensor(target))
        assert torch.equal(output, x.expand(expected))
        assert torch.autograd.grad(output.sum(), x)[0].eq(expected[1]).all()
    with pytest.raises(ValueError, match="2 meets 3"):
        compiled(x, torch.tensor([2, 2]))


def test_exports_with_a_dynamic_batch(tmp_path):
    class Spread(torch.nn.Module):
        def forward(self, x):
            return broadcast_to(x, [-1, 5])

    dims = ({0: torch.export.Dim("batch", min=2)},)
    program = torch.export.export(Spread(), (torch.randn(3, 1),), dynamic_shapes=dims)
    torch.export.save(program, tmp_path / "spread.pt2")
    x = torch.randn(6, 1)
    assert torch.equal(torch.export.load(tmp_path / "spread.pt2").module()(x), x.expand(6, 5))
