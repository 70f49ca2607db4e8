"""Tensors in tuples, lists and dicts, as a cell's inputs, state and results come."""

from collections.abc import Iterator
from typing import Any

from torch.nn.utils.rnn import PackedSequence

# None stands for a leaf. A container is its type, a dict's keys, and the forms of its items.
Form = tuple[type, Any, tuple[Any, ...]] | None


def flatten(tree: Any, leaves: list[Any]) -> Form:
    """Appends the leaves to `leaves`. None is a container with nothing in it."""
    if isinstance(tree, (tuple, list)) and not isinstance(tree, PackedSequence):
        return type(tree), None, tuple([flatten(item, leaves) for item in tree])
    if isinstance(tree, dict):
        return type(tree), tuple(tree), tuple([flatten(item, leaves) for item in tree.values()])
    if tree is None:
        return type(None), None, ()
    leaves.append(tree)
    return None


def unflatten(form: Form, leaves: Iterator[Any]) -> Any:
    if form is None:
        return next(leaves)
    kind, keys, forms = form
    items = [unflatten(each, leaves) for each in forms]
    if keys is not None:
        return kind(zip(keys, items, strict=True))
    if kind is type(None):
        return None
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def leaves_like(form: Form, tree: Any) -> list[Any] | None:
    """In the form's order, if the tree has it. Tuples and lists pass for each other."""
    if form is None:
        return None if tree is None or isinstance(tree, (tuple, list, dict)) else [tree]
    kind, keys, forms = form
    if kind is type(None):
        return [] if tree is None else None
    if keys is not None:
        if not isinstance(tree, dict) or set(tree) != set(keys):
            return None
        tree = [tree[key] for key in keys]
    if not isinstance(tree, (tuple, list)) or len(tree) != len(forms):
        return None
    leaves = []
    for each, item in zip(forms, tree, strict=True):
        if (own := leaves_like(each, item)) is None:
            return None
        leaves += own
    return leaves


def paths(form: Form, name: str) -> list[str]:
    """What messages call each leaf, such as `state[1]`."""
    if form is None:
        return [name]
    _, keys, forms = form
    pairs = zip(keys or range(len(forms)), forms, strict=True)
    return [path for key, each in pairs for path in paths(each, f"{name}[{key!r}]")]


def describe(tree: Any) -> str:
    """The structure, with a tensor as `tensor`."""
    leaves: list[Any] = []
    form = flatten(tree, leaves)
    names = (type(leaf).__name__.lower() for leaf in leaves)
    return repr(unflatten(form, names)).replace("'tensor'", "tensor")
