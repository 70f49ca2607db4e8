"""torch's other operations in terms of those that a tape holds.

A rule takes the tape and the operation's arguments, and may return NotImplemented to leave the call
as it is. Rules run below autograd, so an operation's backward is an operation with its own rule.
"""

from torch_ext.program.rules import activations, arithmetic, indexing, noise, reductions
from torch_ext.program.rules.table import RULES

__all__ = ["RULES", "activations", "arithmetic", "indexing", "noise", "reductions"]
