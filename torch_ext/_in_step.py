"""Tells our layers when a `Recurrent` layer's cell calls them, so that they run no kernel."""

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from torch_ext._compat import any_function_mode, function_modes


class StepMode(TorchFunctionMode):
    """Active while a cell is recorded or replayed."""


traced: list[bool] = []  # not empty while dynamo traces a cell


def in_step() -> bool:
    if is_dynamo_compiling():
        return len(traced) > 0
    return any_function_mode() and any(isinstance(mode, StepMode) for mode in function_modes())
