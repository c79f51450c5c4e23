"""Pairs fairseq's fp32 masters with the model's 16-bit weights, for an Adam pass over both."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep.optimizers.formula import Columns


class Masters:
    """One master for each weight, or a single flat one that holds all the weights in order."""

    def __init__(self, params: list[Tensor], weights: list[Tensor], is_flat: bool) -> None:
        self.params, self.weights, self._is_flat = params, weights, is_flat
        self.grads: Sequence[Tensor] = ()
        self._pieces: dict[int, tuple[int, list[Tensor]]] = {}  # by column: an address, and views

    def are_all_of(self, adam: Optimizer) -> bool:
        """Whether they are still Adam's one group, and no weight has been frozen since."""
        first, *others = adam.param_groups
        is_same = not others and [*map(id, first["params"])] == [*map(id, self.params)]
        return is_same and all(weight.requires_grad for weight in self.weights)

    def collect_grads(self) -> None:
        """Take the weights' gradients for this step. fairseq counts a missing one as zero."""
        self.grads = [torch.zeros_like(w) if (g := w.grad) is None else g for w in self.weights]

    def operands(self, pick: Callable[[Any], Any], moments: list[list[Any]]) -> Columns:
        """The columns for the masters that ``pick`` selects, given their moments."""
        if not self._is_flat:
            return Columns(pick(self.params), pick(self.grads), moments, pick(self.weights), ())
        flats = enumerate([self.params, *moments])
        masters, *states = (self._split(column, flat) for column, (flat,) in flats)
        return Columns(masters, self.grads, states, self.weights, ())

    def _split(self, column: int, flat: Tensor | None) -> list[Tensor]:
        """Views shaped like the weights. They keep the memory alive, so an address names it."""
        if flat is None:  # before the first step
            return []
        address, views = self._pieces.get(column, (None, []))
        if address != flat.data_ptr():
            pieces = flat.detach().split([weight.numel() for weight in self.weights])
            views = list(map(Tensor.view_as, pieces, self.weights))
            self._pieces[column] = flat.data_ptr(), views
        return views
