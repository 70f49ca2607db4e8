"""The module that `load_tflite` returns: a network with the interpreter's variables."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext.interop._network import Body, Input, Network, Values
from torch_ext.interop.litert._grid import Grid  # Pickles of 0.2.0 look for it here.


class TFLiteModel(Network):
    """A whole TFLite file. Quantised inputs and outputs are real numbers, as float32.

    Attributes:
        stateful: whether a call goes on from the states that the call before it left, as the
            interpreter does. No gradient passes from call to call; see `unroll`.
    """

    def __init__(self, inputs: Sequence[Input], output_names: Sequence[str]) -> None:
        super().__init__(inputs, output_names)
        self.stateful = False
        self._grids: list[Grid | None] = []  # of the inputs
        self._setup = Body((), (), ())
        self._variables: list[Hashable] = []
        self._state: dict[Hashable, Tensor] = {}

    def forward(self, *inputs: Tensor) -> Any:
        values = self._fresh_values()
        if not self.stateful:
            return self._run(values, inputs)
        values |= self._state
        outputs = self._run(values, inputs)
        self._state = {k: values[k].detach() for k in self._variables if values[k] is not None}
        return outputs

    def reset_state(self) -> None:
        """Begins a new stream, as the interpreter's `reset_all_variables` does."""
        self._state = {}

    def unroll(self, *inputs: Tensor) -> Any:
        """Makes one call for each entry of the inputs' extra first dim, and stacks the outputs.

        It starts from fresh states and leaves the model's own alone. Gradients pass through them.
        """
        counts = [len(x) for x in inputs]
        if len(set(counts)) != 1 or counts[0] == 0:
            raise ValueError(f"inputs must hold the same number of calls, above 0; got {counts}")
        values = self._fresh_values()
        calls = [self._run(values, each) for each in zip(*inputs, strict=True)]
        if isinstance(calls[0], Tensor):
            return torch.stack(calls)
        return tuple(torch.stack(each) for each in zip(*calls, strict=True))

    def _fresh_values(self) -> Values:
        values = self._values() | dict.fromkeys(self._variables)
        self._setup.run(values)
        return values

    def _run(self, values: Values, inputs: Sequence[Tensor]) -> Any:
        self._check(inputs)
        real = [
            grid.dequantise(x) if grid and not x.is_floating_point() else x
            for x, grid in zip(inputs, self._grids, strict=True)
        ]
        return super()._run(values, real)
