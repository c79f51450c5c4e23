"""Packed rows as one matrix for each head of each sequence, for batched products."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from halfstep.core.tensors import sum_dtype
from halfstep.models.layers.attention.grid import Grid
from halfstep.models.layers.attention.route import Settings
from halfstep.models.layers.packing import Selection
from halfstep.models.ops.rows import bind_take_rows


class Matrices:
    """A buffer that holds each group as [parts, sequences * heads, length, head size].

    One gather both pads and transposes: on short sequences, a copy costs as much as a product.

    Args:
        slots: ``grid.inputs`` or ``grid.outputs``.
        rows: how many packed rows there are.
        parts: how many of a query, a key and a value each row has.
        heads_first: whether the matrices are ordered by head, and then by sequence.
        dtype: of the buffer. By default it is that of sums.
    """

    def __init__(
        self,
        like: Tensor,
        settings: Settings,
        grid: Grid,
        slots: Selection,
        rows: int,
        parts: int,
        heads_first: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        heads, size, device = settings.heads, settings.head_size, like.device
        self._like, self._width = (
            like.new_empty((0, size), dtype=dtype or sum_dtype(like)),
            parts * heads * size,
        )
        self._shapes = [(parts, each.sequences * heads, each.length, size) for each in grid.groups]
        self._sizes = [math.prod(shape[:3]) for shape in self._shapes]
        sources = torch.arange(rows, device=device) if slots.inverse is None else slots.inverse
        in_row = torch.arange(parts * heads, device=device).view(parts, heads, 1, 1)
        pieces = [in_row.add(each, alpha=parts * heads) for each in grid.per_group(sources)]
        pieces = pieces if heads_first else [each.transpose(1, 2) for each in pieces]
        taken = torch.cat([each.reshape(-1) for each in pieces]).clamp_(min=-1)
        inverse = taken.new_full((rows * parts * heads + 1,), -1)  # empty slots go to the last
        inverse[taken] = torch.arange(len(taken), device=device)
        self._selection = Selection(taken, inverse[:-1])
        self._back = Selection(inverse[:-1], taken)
        self._take_rows = bind_take_rows(like, taken)

    def of(self, rows: Tensor) -> list[Tensor]:
        """The groups of these contiguous rows. Empty slots are zeros."""
        vectors = self._take(self._selection, rows.view(-1, self._like.shape[1]))
        return self.groups(vectors.to(self._like.dtype))

    def empty(self) -> Tensor:
        return self._like.new_empty(sum(self._sizes), self._like.shape[1])

    def groups(self, buffer: Tensor) -> list[Tensor]:
        if not self._shapes[1:]:
            return [buffer.view(self._shapes[0])]
        starts = itertools.accumulate(self._sizes, initial=0)
        places = zip(starts, self._sizes, self._shapes, strict=False)
        return [buffer[start : start + size].view(shape) for start, size, shape in places]

    def rows(self, buffer: Tensor, dtype: torch.dtype) -> Tensor:
        """The packed rows of a buffer. Those with no slot are zeros."""
        return self._take(self._back, buffer.to(dtype)).view(-1, self._width)

    def _take(self, selection: Any, vectors: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return selection.take(vectors)  # type: ignore[no-any-return]
        return self._take_rows(vectors, selection.taken)
