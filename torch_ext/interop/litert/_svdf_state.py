"""TFLite shifts an SVDF's memory before each step; we shift it afterwards, as NNAPI does."""

from torch import Tensor
from torch.nn.functional import pad

from torch_ext._checks import check_tensor, checked_size


def svdf_state_from_tflite(state: Tensor, memory_size: int) -> Tensor:
    """The state with which `torch_ext.svdf` continues from a TFLite state [B, filters * memory]."""
    return pad(_by_filter(state, memory_size)[..., 1:], (0, 1)).flatten(-2)


def svdf_state_to_tflite(state: Tensor, memory_size: int) -> Tensor:
    """The state with which TFLite continues from one that `torch_ext.svdf` returned."""
    return pad(_by_filter(state, memory_size)[..., :-1], (1, 0)).flatten(-2)


def _by_filter(state: Tensor, memory_size: int) -> Tensor:
    check_tensor(state, "state")
    checked_size(memory_size, "memory_size")
    if state.dim() == 0 or state.shape[-1] % memory_size:
        raise ValueError(
            f"state must have shape [B, filters * {memory_size}], got {list(state.shape)}"
        )
    return state.unflatten(-1, (-1, memory_size))
