"""A whole model as a module: a table of values, and steps that fill it in order.

Names from the file are only ever keys and labels. No source code is made from them.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext._compat import forward_pre_hooks

Values = dict[Hashable, Any]


class Step(NamedTuple):
    """Calls `function` with a callable for each body, then the inputs. None is an absent value."""

    label: str
    function: Callable[..., Any]
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    bodies: Sequence["Body"] = ()
    spent: Sequence[Hashable] = ()  # the values that nothing after it reads


class Body(NamedTuple):
    """A graph. Keys differ among a model's graphs, so a subgraph shares the table of values."""

    inputs: Sequence[Hashable]
    steps: Sequence[Step]
    outputs: Sequence[Hashable]
    spent: Sequence[Hashable] = ()  # the values that are left when its steps have run

    def run(self, values: Values, *inputs: Any) -> list[Any]:
        values.update(zip(self.inputs, inputs, strict=True))
        for step in self.steps:
            bodies = [partial(body.run, values) for body in step.bodies]
            arguments = [None if key is None else values[key] for key in step.inputs]
            try:
                results = step.function(*bodies, *arguments)
            except (RuntimeError, ValueError, IndexError, TypeError) as error:
                raise RuntimeError(f"{step.label}: {error}") from error
            results = results if isinstance(results, tuple) else (results,)
            values.update(zip(step.outputs, results, strict=False))
            for key in step.spent:
                values.pop(key, None)
        outputs = [values[key] for key in self.outputs]
        for key in self.spent:
            values.pop(key, None)
        return outputs


class Input(NamedTuple):
    name: str
    shape: list[int | None] | None  # with None for what the file leaves open
    dtype: torch.dtype | None


class Network(torch.nn.Module):
    """Takes the file's inputs by position, and returns its output, or a tuple of several.

    Attributes:
        layers: the recurrent layers.
        weights: all other parameters.
        constants: the buffers, such as shapes and statistics.
        inputs: each input's name, shape and dtype.
        output_names: each output's name.
    """

    _variables: Sequence[Hashable] = ()  # the values that outlive a call
    _settings_digest: str | None = None  # of an ONNX file's nodes; 0.2.0's pickles have none

    def __init__(self, inputs: Sequence[Input], output_names: Sequence[str]) -> None:
        super().__init__()
        self.inputs, self.output_names = list(inputs), list(output_names)
        self.layers = torch.nn.ModuleDict()
        self.weights = torch.nn.ParameterDict()
        self.constants = torch.nn.Module()
        self._main = Body((), (), ())
        self._fingerprint = ""  # of an ONNX file's graph
        self._members: dict[Any, tuple[str, str]] = {}

    def forward(self, *inputs: Tensor) -> Any:
        return self._run(self._values(), inputs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._set_main(self._main)  # 0.2.0's pickles do not say when values are spent.

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # 0.2.0 took some settings for weights.
        for name, _ in self.constants.named_buffers(remove_duplicate=False):
            if name not in self.weights and (old := f"{prefix}weights.{name}") in state:
                state[f"{prefix}constants.{name}"] = state.pop(old)
        super()._load_from_state_dict(state, prefix, *rest)

    def _set_main(self, main: Body) -> None:
        self._main = _freeing(main, {*self._members, *self._variables}, {})[0]

    def _run(self, values: Values, inputs: Sequence[Tensor]) -> Any:
        self._check(inputs)
        outputs = self._main.run(values, *inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _check(self, inputs: Sequence[Tensor]) -> None:
        if len(inputs) != len(self.inputs):
            names = [each.name for each in self.inputs]
            raise TypeError(f"the model takes the inputs {names}, got {len(inputs)} argument(s)")
        for x, (name, shape, _) in zip(inputs, self.inputs, strict=True):
            if not isinstance(x, Tensor):
                raise TypeError(f"input {name!r} must be a tensor, got {type(x).__name__}")
            if shape is not None and x.dim() != len(shape):
                raise RuntimeError(
                    f"input {name!r} must have {len(shape)} dims, as in {shape}; "
                    f"got shape {list(x.shape)}"
                )

    def _values(self) -> Values:
        # Pruning sets a weight in a hook, and these tables are never called.
        for table in (self.weights, self.constants):
            for hook in forward_pre_hooks(table).values():
                hook(table, ())
        return {key: self._member(key) for key in self._members}

    def _member(self, key: Hashable) -> Any:
        table, name = self._members[key]
        return getattr(getattr(self, table), name)

    def _add(self, key: Hashable, name: str, member: torch.nn.Module | Tensor) -> None:
        """Registers a layer, a parameter or a buffer under a name like its name in the file."""
        if isinstance(member, torch.nn.Module):
            table = "layers"
        else:
            table = "weights" if isinstance(member, torch.nn.Parameter) else "constants"
        owner = getattr(self, table)
        name = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:200] or "unnamed"
        while hasattr(owner, name):
            name = f"{name}_{len(self._members)}"
        if table == "constants":
            owner.register_buffer(name, member)
        else:
            owner[name] = member
        self._members[key] = (table, name)


def _freeing(
    body: Body, kept: set[Hashable], done: dict[int, tuple[Body, set[Hashable]]]
) -> tuple[Body, set[Hashable]]:
    """The body with each of its own values dropped after its last use, and the others it reads."""
    if id(body) not in done:  # Several steps may share a body.
        own = {*body.inputs, *(key for step in body.steps for key in step.outputs)} - kept
        later, steps = set(body.outputs), []
        for step in reversed(body.steps):
            inner = [_freeing(each, kept, done) for each in step.bodies]
            used = {*step.inputs, *step.outputs}.union(*(outer for _, outer in inner))
            bodies = [each for each, _ in inner]
            steps.append(step._replace(bodies=bodies, spent=tuple((used & own) - later)))
            later |= used
        left = tuple(own.intersection([*body.inputs, *body.outputs]))
        done[id(body)] = body._replace(steps=steps[::-1], spent=left), later - own
    return done[id(body)]


def needed(steps: Sequence[Step], wanted: set[Hashable]) -> list[Step]:
    """The steps that lead to the wanted values. Adds what they read to `wanted`."""
    kept = []
    for step in reversed(steps):
        if step.bodies or any(key in wanted for key in step.outputs if key is not None):
            kept.append(step)
            wanted.update(reads(step))
    return kept[::-1]


def reads(step: Step) -> Iterable[Hashable]:
    yield from step.inputs
    for body in step.bodies:
        yield from body.outputs
        for inner in body.steps:
            yield from reads(inner)


def check_order(body: Body, known: set[Hashable]) -> None:
    known.update(body.inputs)
    for step in body.steps:
        if any(key is not None and key not in known for key in step.inputs):
            raise ValueError(f"{step.label} reads a value that nothing before it gives")
        for inner in step.bodies:
            check_order(inner, known)
        known.update(step.outputs)
    if any(key not in known for key in body.outputs):
        raise ValueError("a graph has an output that nothing gives")


def refuse_unsupported(kinds: Iterable[str]) -> None:
    if names := sorted(set(kinds)):
        raise ValueError(f"unsupported operators: {', '.join(names)}")
