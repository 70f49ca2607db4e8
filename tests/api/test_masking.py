import itertools

import pytest
import torch

from torch_ext import nested_tensor_from_tensor_mask as from_mask
from torch_ext import to_tensor_mask, unmask

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
T, F = True, False


def rows(nested):
    return [component.tolist() for component in nested.unbind()]


def select(tensor, mask):
    """The source's recursion, for a mask with a true in it."""
    if mask.dim() == 1:
        return tensor[mask]
    return torch.stack([select(t, m) for t, m in zip(tensor, mask, strict=True) if m.any()])


@pytest.mark.parametrize(
    ("tensor", "mask", "expected"),
    [
        ([], [], []),
        ([[], []], [[], []], [[], []]),
        ([1], F, []),
        ([1, 2, 3], T, [1, 2, 3]),
        ([1, 2, 3], [T], [1, 2, 3]),
        ([1, 2, 3, 4], [2.5, 0, 0, -1], [1, 4]),
        ([[1, 2], [3, 4]], [F, T], [[3, 4]]),
        ([[1, 2], [3, 4]], [[F], [T]], [[], [3, 4]]),
        ([[1, 2], [3, 4]], [[F, T]], [[2], [4]]),
        ([[5]], [[F]], [[]]),
        ([[[1, 2], [3, 4]]], [[[T, F], [F, T]]], [[[1], [4]]]),
        ([[[1], [2], [3]]], [[[F], [F], [F]]], [[[], [], []]]),
    ],
)
def test_branches(tensor, mask, expected, device):
    tensor, mask = torch.tensor(tensor, device=device), torch.tensor(mask, device=device)
    nested = from_mask(tensor, mask)
    assert rows(nested) == expected
    assert nested.layout == (torch.jagged if mask.dim() == 2 else torch.strided)
    assert nested.dtype == tensor.dtype


def test_every_small_mask_agrees_with_the_recursion():
    tensor = torch.arange(24).view(2, 2, 2, 3)
    for bits in itertools.product([F, T], repeat=8):
        mask = torch.tensor(bits).view(2, 2, 2)
        try:
            expected = [
                select(t, m) if m.any() else t[:, :0] for t, m in zip(tensor, mask, strict=True)
            ]
        except RuntimeError:
            with pytest.raises(RuntimeError, match="equally many"):
                from_mask(tensor, mask)
        else:
            torch.testing.assert_close(list(from_mask(tensor, mask).unbind()), expected)


def test_dense_selection():
    tensor = torch.arange(12).view(3, 2, 2)
    mask = torch.tensor([[T, F], [F, F], [F, T]])
    assert from_mask(tensor, mask, 0).tolist() == [[[0, 1]], [[10, 11]]]
    assert torch.equal(from_mask(tensor, torch.tensor(T), 0), tensor)
    assert from_mask(tensor, torch.tensor(F), 0) is None
    assert from_mask(tensor, torch.tensor([F, F, F]), 0).shape == (0,)
    assert from_mask(tensor, mask & F, 0).shape == (3, 0)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_holes(layout, device):
    x = torch.tensor([[1.0, 2, 3], [4, 5, 6]], device=device, requires_grad=True)
    mask = torch.tensor([[1, 0, 1], [0, 1, 0]], device=device)
    nested = from_mask(x, mask, layout=layout)
    assert nested.layout == layout and rows(nested) == [[1, 3], [5]]
    restored = unmask(nested, mask, padding=-1)
    assert restored.tolist() == [[1, -1, 3], [-1, 5, -1]]
    assert torch.equal(torch.autograd.grad(restored.sum(), x)[0], mask.float())


def test_padded_width_is_the_longest_row(device):
    mask = torch.arange(4, device=device) < torch.tensor([[1], [2], [0]], device=device)
    nested = from_mask(torch.ones(3, 4, 5, device=device), mask)
    assert (nested._maybe_min_seqlen, nested._maybe_max_seqlen) == (0, 2)
    assert nested.unbind()[2].shape == (0, 5)
    tensor, own_mask = to_tensor_mask(nested)
    assert torch.equal(own_mask, mask[:, :2])
    assert torch.equal(tensor, nested.to_padded_tensor(0.0))


def test_layout_override():
    tensor, mask = torch.arange(6).view(2, 1, 3), torch.tensor([[[T, T, T]], [[T, F, F]]])
    nested = from_mask(tensor, mask, layout=torch.jagged)
    assert rows(nested) == [[[0, 1, 2]], [[3]]]
    torch.testing.assert_close(to_tensor_mask(nested), (tensor * mask, mask))
    assert from_mask(tensor, torch.tensor(F), layout=torch.jagged).size(0) == 0
    with pytest.raises(RuntimeError, match="scalar components"):
        from_mask(torch.ones(2), torch.tensor(T), layout=torch.jagged)
    two_ragged = torch.tensor([[[T, F], [F, F]], [[T, T], [T, T]]])
    with pytest.raises(RuntimeError, match=r"dims \[1, 2\] vary"):
        from_mask(torch.ones(2, 2, 2), two_ragged, layout=torch.jagged)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_mask_dim(layout):
    nested = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(1, 4)], layout=layout)
    assert to_tensor_mask(nested)[1].dim() == (2 if layout == torch.jagged else 3)
    assert to_tensor_mask(nested, "smallest")[1].tolist() == [[T, T], [T, F]]
    tensor, mask = to_tensor_mask(nested, 3)
    assert torch.equal(tensor.bool(), mask)
    with pytest.raises(RuntimeError, match="too small"):
        to_tensor_mask(nested, 1)
    with pytest.raises(RuntimeError, match=r"in \[0, 3\], got 4"):
        to_tensor_mask(nested, 4)
    even = torch.nested.nested_tensor([torch.ones(2, 4)] * 2, layout=layout)
    assert to_tensor_mask(even, "smallest")[1].tolist() is True


def test_strided_round_trip_differentiates(device):
    x = torch.randn(3, 3, 4, dtype=torch.float64, device=device, requires_grad=True)
    mask = torch.zeros(3, 3, 4, dtype=torch.bool, device=device)
    mask[0, 0, :2] = mask[1] = True
    tensor, own_mask = to_tensor_mask(from_mask(x, mask))
    assert torch.equal(own_mask, mask) and torch.equal(tensor, x * mask)
    assert torch.equal(torch.autograd.grad(tensor.sum(), x)[0], mask.double())
    scalars = from_mask(torch.arange(3), torch.tensor([T, F, T]))
    assert to_tensor_mask(scalars)[0].tolist() == [0, 2]


def test_jagged_derivatives(device):
    x = torch.randn(3, 4, 2, dtype=torch.float64, device=device, requires_grad=True)
    mask = torch.rand(3, 4, device=device) < 0.6
    assert torch.autograd.gradcheck(lambda x: to_tensor_mask(from_mask(x, mask))[0], x)
    assert torch.autograd.gradcheck(lambda x: unmask(from_mask(x, mask), mask, 2.0), x)


def test_higher_derivatives_and_transforms_of_the_ops(device):
    """PyTorch can do neither through a jagged tensor."""
    ops = torch.ops.torch_ext
    xs = torch.randn(5, 3, 4, 2, dtype=torch.float64, device=device)
    mask = torch.rand(3, 4, device=device) < 0.6
    offsets, counts = ops.mask_offsets(mask)

    def cube(x):
        values = ops.mask_pack(x, mask, offsets, None, counts.shape[0])
        return ops.mask_unpack(values**3, mask, offsets, None, None)

    assert torch.autograd.gradgradcheck(cube, xs[0].clone().requires_grad_())
    slopes = torch.func.vmap(torch.func.grad(lambda x: cube(x).sum()))(xs)
    torch.testing.assert_close(slopes, 3 * xs**2 * mask[..., None])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_result_without_gradients_is_an_ordinary_jagged_tensor(mode, device):
    x, mask = torch.randn(3, 4, 2, device=device), torch.rand(3, 4, device=device) < 0.6
    with mode():
        nested = from_mask(x, mask)
        assert torch.equal((nested + nested.mul_(2)).values(), 4 * x[mask])
    leaf = from_mask(x, mask).requires_grad_()
    unmask(leaf, mask).sum().backward()
    assert leaf.grad.values().eq(1).all()


@pytest.mark.parametrize(
    ("tensor", "mask", "nested_dim", "message"),
    [
        (None, torch.ones(1), 1, "tensor must be a dense tensor, got NoneType"),
        (torch.ones(1), None, 1, "mask must be a dense tensor, got NoneType"),
        (torch.ones(()), torch.ones(()), 1, "at least one dim"),
        (torch.ones(2, 2), torch.ones(2), 2, "nested_dim must be 0 or 1, got 2"),
        (torch.ones(0), torch.ones(1), 1, "empty exactly when"),
        (torch.ones(1), torch.ones(0), 1, "empty exactly when"),
        (torch.ones(2, 3), torch.ones(2, 2), 1, r"shape \[2, 2\] for a tensor of shape \[2, 3\]"),
        (torch.ones(2), torch.ones(2, 2), 1, "leading dims"),
    ],
)
def test_refusals(tensor, mask, nested_dim, message):
    with pytest.raises(RuntimeError, match=message):
        from_mask(tensor, mask, nested_dim)


def test_unmask_needs_the_same_counts():
    nested = from_mask(torch.ones(2, 3), torch.tensor([[T, T, F], [T, F, F]]))
    with pytest.raises(RuntimeError, match=r"mask\[1\] must select the sequence's 1 rows, got 2"):
        unmask(nested, torch.tensor([[T, T, F], [T, T, F]]))
    with pytest.raises(RuntimeError, match=r"shape \[2, T\], got shape \[3, 3\]"):
        unmask(nested, torch.ones(3, 3))
    with pytest.raises(RuntimeError, match="must lie within the 1 rows"):
        torch.ops.torch_ext.mask_pack(
            torch.ones(1, 2), torch.ones(1, 2, dtype=torch.bool), torch.tensor([0, 2]), None, 1
        )


def test_opcheck(device):
    ops = torch.ops.torch_ext
    mask = torch.tensor([[T, F, T], [F, T, F]], device=device)
    offsets = ops.mask_offsets(mask)[0]
    padded = torch.randn(2, 3, 4, device=device, requires_grad=True)
    values = torch.randn(3, 4, device=device, requires_grad=True)
    for op, args in (
        (ops.mask_offsets, (mask,)),
        (ops.mask_pack, (padded, mask, offsets, None, 3)),
        (ops.mask_unpack, (values, mask, offsets, None, None)),
    ):
        assert set(torch.library.opcheck(op.default, args).values()) == {"SUCCESS"}


def test_compiles_once_for_any_mask(device, fresh_compiler):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def square(x, mask):
        nested = from_mask(x, mask)
        return nested, unmask(nested * nested, mask), to_tensor_mask(nested)

    for shape, stance in (((3, 5), "default"), ((6, 7), "fail_on_recompile")):
        x = torch.randn(*shape, 2, device=device, requires_grad=True)
        mask = torch.rand(shape, device=device) < 0.6
        with torch.compiler.set_stance(stance):
            nested, squares, padded = square(x, mask)
        assert torch.equal(nested.values(), x[mask])
        assert nested._maybe_max_seqlen == mask.sum(1).max()
        torch.testing.assert_close(padded, to_tensor_mask(from_mask(x, mask)))
        (grad,) = torch.autograd.grad(squares.sum(), x)
        torch.testing.assert_close(grad, 2 * x * mask[..., None])


@pytest.mark.parametrize("padding", [0.5, torch.nan, torch.inf])
def test_integers_are_not_padded_with_a_fraction(padding):
    mask = torch.tensor([[True, False]])
    with pytest.raises(ValueError, match=f"whole number for torch.int64 values, got {padding}"):
        unmask(from_mask(torch.tensor([[1, 2]]), mask), mask, padding)
