"""The tensors of a GRU or LSTM call, in the form that both ONNX writers take."""

from collections.abc import Sequence

from torch import Tensor

from torch_ext.reference.sequences import BIDIRECTIONAL, widen


class Call:
    """Half types are widened, since the kernels too carry their state in float32."""

    def __init__(
        self,
        input: Tensor,
        weights: Sequence[Tensor | None],
        states: Sequence[Tensor | None],
        lengths: Tensor | None,
        reset: Tensor | None,
        batch_first: bool,
        direction: int,
    ) -> None:
        self.input, self.states = widen(input), _widened(states)
        slots = len(weights) // (2 if direction == BIDIRECTIONAL else 1)
        self.weights = [_widened(weights[i : i + slots]) for i in range(0, len(weights), slots)]
        self.lengths = None if lengths is None else lengths.to(input.device)
        self.reset, self.batch_first, self.direction = reset, batch_first, direction


def _widened(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else widen(tensor) for tensor in tensors]
