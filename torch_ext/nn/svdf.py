import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from torch_ext import _ops, cells
from torch_ext._activations import ActivationLike, encode_one
from torch_ext._batch import Batch, Lengths, one_step
from torch_ext._checks import check_argument, check_tensor, checked_flag, checked_size
from torch_ext.cells.svdf import SvdfSizes
from torch_ext.nn._layer import Layer, is_plain


class SVDF(Layer):
    """`torch_ext.svdf` as a layer, with parameters `weights_feature`, `weights_time` and `bias`.

    Its state is [B, units * rank * memory_size], and has no batch dim for an unbatched input.
    """

    _op = _ops.svdf
    _SETTINGS = {"input_size": ..., "units": ..., "memory_size": ..., "rank": 1, "bias": True}
    _SETTINGS |= {"activation": "relu", "batch_first": False}
    _layer_names = (cells.SVDF.stems,)

    weights_feature: Tensor
    weights_time: Tensor
    bias: Tensor | None

    def __init__(
        self,
        input_size: int,
        units: int,
        memory_size: int,
        rank: int = 1,
        bias: bool = True,
        activation: ActivationLike | None = "relu",
        batch_first: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.input_size = checked_size(input_size, "input_size")
        self.units = checked_size(units, "units")
        self.memory_size = checked_size(memory_size, "memory_size")
        self.rank = checked_size(rank, "rank")
        self.activation = activation
        self.batch_first = checked_flag(batch_first, "batch_first")
        bias = checked_flag(bias, "bias")
        self._options()
        sizes = SvdfSizes(input_size, units * rank, memory_size, units)
        for weight in cells.SVDF.weights:
            empty = torch.empty(weight.shape(sizes), device=device, dtype=dtype)
            absent = weight.stem == "bias" and not bias
            self.register_parameter(weight.stem, None if absent else Parameter(empty))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each stage keeps the variance of its input, so that deep stacks train."""
        feature_bound = math.sqrt(3 / self.input_size)
        time_bound = math.sqrt(3 / (self.memory_size * self.rank))
        torch.nn.init.uniform_(self.weights_feature, -feature_bound, feature_bound)
        torch.nn.init.uniform_(self.weights_time, -time_bound, time_bound)
        if isinstance(self.bias, Tensor):
            torch.nn.init.zeros_(self.bias)

    def forward(
        self,
        input: Any,
        state: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Any = None,
    ) -> tuple[Any, Tensor]:
        """Runs a dense, jagged or packed batch of sequences, or one sequence [T, I].

        Args:
            lengths: of a dense batch's sequences. Later steps are never read and give zeros.
            reset: bool or 0/1, like the input without its features. True empties the memory before
                that step.
        """
        if lengths is reset is None and is_plain(input, 3):
            output, final = self._run_plain(input, [state])
            return output, final
        if isinstance(input, Tensor) and input.dim() == 2 and not input.is_nested:
            if state is not None:
                check_argument(state, "state", [self._state_size()], "filters * memory")
                state = state.unsqueeze(0)
            if reset is not None:
                check_argument(reset, "reset", [input.shape[0]], "time")
                reset = reset.unsqueeze(0)
            batch = Batch(input.unsqueeze(0), lengths, reset, batch_first=True)
            output, state = self._run(batch, state)
            return output.squeeze(0), state.squeeze(0)
        return self._run(Batch(input, lengths, reset, self.batch_first, allow_packed=True), state)

    def step(
        self, frame: Tensor, state: Tensor | None = None, *, reset: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Runs one frame [B, I], with a `reset` [B]; returns [B, units] and the next state."""
        check_tensor(frame, "frame")
        if frame.dim() != 2 or frame.is_nested:
            raise ValueError(f"frame must be dense, of shape [B, I], got {frame.dim()} dims")
        output, state = self._run(one_step(frame, None, reset), state)
        return output.squeeze(0), state

    def extra_repr(self) -> str:
        return (
            f"{self.input_size}, {self.units}, memory_size={self.memory_size}, rank={self.rank}, "
            f"bias={self.bias is not None}, activation={self.activation!r}, "
            f"batch_first={self.batch_first}"
        )

    def _options(self) -> dict[str, Any]:
        triple = None if self.activation is None else encode_one(self.activation)
        return {"rank": self.rank, "activation": triple, "batch_first": self.batch_first}

    def _state_size(self) -> int:
        return self.units * self.rank * self.memory_size

    def _check_plain(self, input: Tensor, states: list[Any], layers: list[Any]) -> None:
        self._check(Batch(input, None, None, self.batch_first), *states)

    def _check(self, batch: Batch, state: Tensor | None) -> None:
        batch.check_features(self.input_size)
        if state is not None:
            shape = (batch.count(), self._state_size())
            check_argument(state, "state", shape, "batch, filters * memory")

    def _run(self, batch: Batch, state: Tensor | None) -> tuple[Any, Tensor]:
        self._check(batch, state)
        state = batch.sort(state, 0) if batch.packed and state is not None else state
        (call, layers), layout = self._prepared(), {"batch_first": False, **batch.layout}
        output, state = call.run(batch.values, layers, [state], lambda layer, values: layout)
        return batch.wrap(output), batch.unsort(state, 0)
