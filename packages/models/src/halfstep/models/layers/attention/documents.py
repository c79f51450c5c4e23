"""Packed documents on a GPU's padded routes: those of like lengths are padded together.

One call on all of them would pad each short document to the longest.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from halfstep.core.tensors import moved
from halfstep.models.layers.attention.grid import extents
from halfstep.models.layers.attention.route import Gradients, Route, Saved, Settings
from halfstep.models.layers.attention.tiles import padded_length
from halfstep.models.layers.packing import Packing, Selection


class Bins:
    """The documents in several packings, and the rows in the order of those."""

    def __init__(self, packing: Packing, members: list[list[int]]) -> None:
        rows = torch.arange(packing.rows, device="cpu").split_with_sizes(packing.counts)
        parts = [torch.cat([rows[each] for each in some]) for some in members]
        order = torch.cat(parts)
        self._order = Selection(*moved(torch.stack([order, order.argsort()]), packing.device))
        self.packings = []
        for some, own in zip(members, parts, strict=True):
            counts, keys = ([of[each] for each in some] for of in (packing.counts, packing.keys))
            places = packing.shape, packing.device, packing.host_indices[own]
            self.packings.append(Packing(*places, counts, keys, None))

    @staticmethod
    def of(packing: Packing, settings: Settings) -> "Bins | None":
        """Longest first, each takes documents until half of it is empty. None if one takes all."""
        has_context = settings.source or settings.biased or settings.buckets
        if has_context or len(packing.counts) <= packing.shape[0]:
            return None
        lengths = [*map(padded_length, extents(packing, settings))]
        members: list[list[int]] = []
        spare = longest = 0  # how many more slots are used than empty
        for each in sorted(range(len(lengths)), key=lambda at: -lengths[at]):
            spare += 2 * lengths[each] - longest
            if spare < 0 or not members:
                members.append([])
                spare = longest = lengths[each]
            members[-1].append(each)
        return Bins(packing, members) if members[1:] else None

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        return self._order.take(rows).split_with_sizes([each.rows for each in self.packings])

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return self._order.put_back(torch.cat([*parts]))

    def map(self, functions: Sequence[Callable[[Tensor], Tensor]], rows: Tensor) -> Tensor:
        return self.join([f(part) for f, part in zip(functions, self.split(rows), strict=True)])


class BinnedRoute(Route):
    """A route for each bin. It saves qkv once, and takes the bins' rows from it again."""

    def __init__(self, bins: Bins, routes: Sequence[Route]) -> None:
        self._bins, self._routes = bins, routes

    def forward(self, qkv: Tensor, seed: Tensor | None, *context: Tensor) -> tuple[Tensor, Saved]:
        cases = zip(self._routes, self._bins.split(qkv), self._seeds(seed), strict=True)
        outputs, saved = zip(*(route.forward(part, its) for route, part, its in cases), strict=True)
        return self._bins.join(outputs), (qkv, *itertools.chain(*(each[1:] for each in saved)))

    def backward(
        self, saved: Saved, seed: Tensor | None, grad: Tensor, wants_output: bool
    ) -> Gradients:
        cases = (
            self._routes,
            self._saved(saved[0], saved),
            self._seeds(seed),
            self._bins.split(grad),
        )
        grads = [
            route.backward(own, its, part, False)[0]
            for route, own, its, part in zip(*cases, strict=True)
        ]
        return self._bins.join(grads), None

    def replay(self, qkv: Tensor, saved: Saved, seed: Tensor | None, *context: Tensor) -> Tensor:
        cases = zip(self._routes, self._saved(qkv, saved), self._seeds(seed), strict=True)
        return self._bins.join([route.replay(own[0], own, its) for route, own, its in cases])

    def _saved(self, qkv: Tensor, saved: Saved) -> list[Saved]:
        """For each route. They are of one class, so each saved as many."""
        count, parts = (len(saved) - 1) // len(self._routes), self._bins.split(qkv)
        return [(part, *saved[1 + at * count :][:count]) for at, part in enumerate(parts)]

    def _seeds(self, seed: Tensor | None) -> list[Tensor | None]:
        """A route changes the low bits for its own groups."""
        return [None if seed is None else seed ^ (at << 32) for at in range(len(self._routes))]
