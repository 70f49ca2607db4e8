"""The parts of torch.nn.RNNBase, private ones too, that training recipes and libraries use."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_ext.cells.cell import Cell


class _FlatWeights(list[Any]):
    """torch.nn runs what a recipe puts into this list, so here that goes to the attribute."""

    def __init__(self, layer: Any) -> None:
        super().__init__(getattr(layer, name, None) for name in layer._flat_weights_names)
        self._layer = layer

    def __setitem__(self, index: Any, weight: Any) -> None:
        weights = self._layer._flat_weights[:]
        weights[index] = weight
        self._layer._flat_weights = weights
        super().__setitem__(slice(None), weights)


class RecipeAttributes:
    """The lists are views of the parameters' names, so unlike torch.nn's they cannot go stale."""

    _cell: ClassVar[Cell]
    bidirectional: bool
    _layer_names: Sequence[Sequence[str | None]]

    # These read nothing but the settings and `_flat_weights`.
    check_input = torch.nn.RNNBase.check_input
    check_hidden_size = torch.nn.RNNBase.check_hidden_size
    get_expected_hidden_size = torch.nn.RNNBase.get_expected_hidden_size
    check_forward_args: Any = torch.nn.RNNBase.check_forward_args
    permute_hidden: Any = torch.nn.RNNBase.permute_hidden

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer and direction."""
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    @property
    def _all_weights(self) -> list[list[str]]:
        return [
            [name for name in own.values() if name]
            for names in self._layer_names
            for own in self._cell.by_stem(names, 2 if self.bidirectional else 1)
        ]

    @property
    def _flat_weights_names(self) -> list[str]:
        return [name for names in self._all_weights for name in names]

    @property
    def _flat_weights(self) -> list[Any]:
        return _FlatWeights(self)

    @_flat_weights.setter
    def _flat_weights(self, weights: Sequence[Any]) -> None:
        for name, weight in zip(self._flat_weights_names, weights, strict=True):
            if getattr(self, name, None) is not weight:
                setattr(self, name, weight)

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read the parameters wherever they are."""

    _init_flat_weights = _update_flat_weights = flatten_parameters
