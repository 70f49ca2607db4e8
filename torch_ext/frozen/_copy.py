"""A copy of a model that shares none of its modules and weights."""

import copy
import itertools
import weakref
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._holders import change_in, changed, global_members, held_by


def independent_copy(model: Module) -> Module:
    """deepcopy alone refuses computed tensors, and shares functions and weak references.

    An optimizer that the model holds becomes None.
    """
    copier = _Copier(model)
    result = copier.run(model)
    if shared := [each for each in held_by(result)[0] if id(each) in copier.members]:
        raise ValueError(
            f"model must be copied whole, but the copy still reaches the original's "
            f"{type(shared[0]).__name__} through an attribute or hook that deepcopy shares"
        )
    return result


class _Copier:
    def __init__(self, model: Module) -> None:
        members = itertools.chain(model.modules(), model.parameters(), model.buffers())
        self.members = {id(each) for each in members}
        self._found, holders = held_by(model)  # kept, so that no id is used again
        self._leading = set(pending := list(self.members))  # ids of all that leads to a member
        for each in pending:
            pending += (new := set(holders.get(each, ())) - self._leading)
            self._leading |= new
        self._referents = {
            id(reference): module
            for module in model.modules()
            for reference in weakref.getweakrefs(module)
        }
        self._memo: dict[int, Any] = {}
        for each in self._found:
            if id(each) in self._referents:
                self._memo[id(each)] = each  # until `_own` replaces it
            elif issubclass(type(each), torch.optim.Optimizer):
                self._memo[id(each)] = None
            elif issubclass(type(each), Tensor) and not each.is_leaf:
                self._memo[id(each)] = each.detach().clone()

    def run(self, model: Module) -> Module:
        memo, done = self._memo, 0
        result = copy.deepcopy(model, memo)
        while fresh := list(memo.items())[done:]:  # a function's copy may bring further ones
            done += len(fresh)
            for key, each in fresh:
                if key != id(memo):  # deepcopy's list of the originals
                    change_in(each, self._own)
        return result

    def _own(self, value: Any) -> Any:
        """The copy's version of something that deepcopy shared."""
        kind = type(value)
        if id(value) in self._referents:
            refer = weakref.proxy if kind in weakref.ProxyTypes else weakref.ref
            return refer(self._copied(self._referents[id(value)]))
        if kind is MethodType and id(value.__func__) in self._leading:
            return MethodType(self._own(value.__func__), value.__self__)
        if kind is BuiltinMethodType and id(value) in self._leading:
            return getattr(self._copied(value.__self__), value.__name__)
        if kind is FunctionType and id(value) in self._leading:
            return self._memo.get(id(value)) or self._function(value)
        return value

    def _copied(self, value: Any) -> Any:
        """What does not lead to the model stays shared, such as a list that a hook fills."""
        own = copy.deepcopy(value, self._memo) if id(value) in self._leading else value
        return changed(own, self._own)

    def _function(self, function: Any) -> Any:
        cells = function.__closure__ or ()
        for cell in cells:
            if id(cell) in self._leading and id(cell) not in self._memo:
                self._memo[id(cell)] = CellType(copy.deepcopy(cell.cell_contents, self._memo))
        members = {name: self._copied(each) for name, each in global_members(function).items()}
        result = self._memo[id(function)] = FunctionType(
            function.__code__,
            function.__globals__ | members if members else function.__globals__,
            function.__name__,
            closure=tuple(self._memo.get(id(cell), cell) for cell in cells),
        )
        result.__defaults__ = tuple(map(self._copied, function.__defaults__ or ()))
        result.__kwdefaults__ = self._values_copied(function.__kwdefaults__ or {})
        vars(result).update(self._values_copied(vars(function)))
        return result

    def _values_copied(self, named: dict[str, Any]) -> dict[str, Any]:
        return {name: self._copied(value) for name, value in named.items()}
