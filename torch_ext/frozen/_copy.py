"""A copy of a model that shares none of its modules and weights."""

import copy
import itertools
import weakref
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._globals import global_members
from torch_ext._holders import change_in, changed, held_by, memory_of


def independent_copy(model: Module) -> Module:
    """deepcopy alone refuses computed tensors, and shares functions and weak references.

    An optimizer that the model holds becomes None.
    """
    copier = _Copier(model)
    result = copier.run(model)
    originals = copier.members | _weak_references(model).keys()
    if shared := [each for each in held_by(result, through_code=True)[0] if id(each) in originals]:
        raise ValueError(
            f"model must be copied whole, but the copy still reaches the original's "
            f"{type(shared[0]).__name__}, through a global variable or something that deepcopy "
            "shares: make the model's code read it from an attribute of self"
        )
    return result


def _weak_references(model: Module) -> dict[int, Module]:
    return {id(each): module for module in model.modules() for each in weakref.getweakrefs(module)}


class _Copier:
    def __init__(self, model: Module) -> None:
        members = itertools.chain(model.modules(), model.parameters(), model.buffers())
        self._found, holders = held_by(model)  # kept, so that no id is used again
        owners = [each for each in model.parameters() if each.is_floating_point()]
        dtypes = {memory_of(each): each.dtype for each in owners}
        views = [
            x for x in self._found if type(x) is Tensor and dtypes.get(memory_of(x)) == x.dtype
        ]
        self.members = {id(each) for each in (*members, *views)}
        self._referents = _weak_references(model)
        # The ids of all that leads to a member.
        self._leading = set(pending := [*self.members, *self._referents])
        for each in pending:
            pending += (new := set(holders.get(each, ())) - self._leading)
            self._leading |= new
        self._memo: dict[int, Any] = {}
        for each in self._found:
            if id(each) in self._referents:
                self._memo[id(each)] = each  # until `_own` replaces it
            elif issubclass(type(each), torch.optim.Optimizer):
                self._memo[id(each)] = None
            elif issubclass(type(each), Tensor) and not each.is_leaf:
                self._memo[id(each)] = each.detach().clone()
        self._copy_views(views, owners)

    def _copy_views(self, views: list[Tensor], owners: list[torch.nn.Parameter]) -> None:
        """Keeps them views of their parameters, which deepcopy, `cpu` and `float` would not."""
        wholes = {}
        for memory, view in {memory_of(view): view for view in views}.items():
            whole = view.new_empty(0).set_(view.untyped_storage())
            wholes[memory] = whole.to("cpu", torch.float32, copy=True)

        def moved(x: Tensor) -> Tensor:
            return wholes[memory_of(x)].as_strided(x.shape, x.stride(), x.storage_offset())

        self._memo |= {id(view): moved(view) for view in views}
        for owner in owners:
            if memory_of(owner) in wholes:
                copy.deepcopy(owner, self._memo).data = moved(owner)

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
        if id(value) in self._referents and kind in (weakref.ref, *weakref.ProxyTypes):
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
