"""The initial states that a file fixes for its recurrent nodes."""

from typing import NamedTuple

from onnx.numpy_helper import to_array
from torch import Tensor

from torch_ext.interop._layers import check_shape
from torch_ext.interop.onnx._constants import Constants, Shape
from torch_ext.interop.onnx._flow import ancestry
from torch_ext.interop.onnx._origins import data_inputs
from torch_ext.interop.onnx._protos import attributes_of, kind

# A graph reads its batch size from a tensor that is like a node's input, or else by an index.
_LIVE_RANKS = (3, 6)


class State(NamedTuple):
    tensor: Tensor  # in the node's layout
    live_shape: Shape | None  # for which the graph gives it, if it depends on one


class States:
    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._zeros: dict[str, bool] = {}

    def read(self, value: str, batch_dim: int) -> State | None:
        """None where the caller gives the state, or the graph makes zeros to fit the batch."""
        constants, flow = self._constants, self._constants.flow
        if value not in flow.varying:
            return None if (tensor := constants.tensor(value)) is None else State(tensor, None)
        if value in flow.live or self._is_zero(value):
            return None
        cause = "it changes with the input's shape, or from call to call"
        for rank in () if value in flow.irregular else _LIVE_RANKS:
            try:
                return self._repeated(value, batch_dim, rank)
            except ValueError as error:
                cause = str(error) if rank == _LIVE_RANKS[0] else cause
        raise ValueError(
            f"the initial state {value!r} must be a constant, one repeated over the batch, or come "
            f"from the model's inputs, but {cause}: use load_onnx, which runs the whole model"
        )

    def _repeated(self, value: str, batch_dim: int, rank: int) -> State:
        """One sequence's share of a learned state that the graph repeats to fit a live batch."""
        small, large = (self._constants.tensor(value, (size,) * rank) for size in (1, 2))
        assert small is not None and large is not None
        check_shape(small, "it", ["*"] * 3)
        one = small.narrow(batch_dim, 0, 1)
        if not all(row.equal(one) for x in (small, large) for row in x.split(1, batch_dim)):
            raise ValueError("it changes with the input's shape")
        return State(one, (1,) * rank)

    def _is_zero(self, value: str) -> bool:
        """Goes by where its elements come from, so it needs no shape."""
        constants, zeros = self._constants, self._zeros

        def sources(name: str) -> list[str]:
            node = constants.file.writers.get(name) if name in constants.flow.varying else None
            return data_inputs(node) if node and kind(node) != "DequantizeLinear" else []

        for name in ancestry(value, sources, zeros):
            node = constants.file.writers.get(name)
            if name not in constants.flow.varying:
                zeros[name] = not constants.array(name).any()
            elif node and kind(node) == "ConstantOfShape":
                fill = attributes_of(node).get("value")
                zeros[name] = fill is None or not to_array(fill).any()
            else:
                zeros[name] = all(zeros.get(each, False) for each in sources(name) or [""])
        return zeros[value]
