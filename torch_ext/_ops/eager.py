"""A cheaper way to apply an autograd.Function."""

from collections.abc import Callable
from typing import Any

import torch


def eager_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` for use outside torch.func.

    torch.func needs `setup_context`, but with it `apply` binds a signature on every call, which
    takes longer than a short op does.
    """

    def forward(ctx: Any, *args: Any) -> Any:
        output = function.forward(*args)
        function.setup_context(ctx, args, output)
        return output

    methods = {"forward": forward, "backward": function.backward, "jvp": function.jvp}
    members = {name: staticmethod(method) for name, method in methods.items()}
    eager: Any = type(function.__name__, (torch.autograd.Function,), members)
    return eager.apply
