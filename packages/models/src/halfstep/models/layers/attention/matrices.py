"""Packed rows as one matrix for each head of each sequence, for batched products."""

import itertools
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

    With grouped queries there is a matrix for each key head. That of the queries, or of the
    outputs, has ``settings.group`` rows for each slot, so one product serves all those heads and
    sums the keys' gradients over them. The parts then differ in size, and come as a list.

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
        heads, size, device = settings.kv_heads, settings.head_size, like.device
        self._group, in_row = settings.group, settings.heads + (parts - 1) * heads
        self._like = like.new_empty((0, size), dtype=dtype or sum_dtype(like))
        self._shapes = [(parts, each.sequences * heads, each.length, size) for each in grid.groups]
        self._sizes = [in_row * each.sequences * each.length for each in grid.groups]
        self._width = in_row * size
        sources = torch.arange(rows, device=device) if slots.inverse is None else slots.inverse
        places = torch.arange(in_row, device=device)
        sides = (
            [places.view(parts, heads, 1, 1, 1)]
            if self._group == 1
            else [
                places[: settings.heads].view(1, heads, 1, 1, self._group),
                places[settings.heads :].view(parts - 1, heads, 1, 1, 1),
            ]
        )
        pairs = itertools.product(grid.per_group(sources[:, None]), sides)
        pieces = [side.add(each, alpha=in_row) for each, side in pairs]
        pieces = pieces if heads_first else [each.transpose(1, 2) for each in pieces]
        taken = torch.cat([each.reshape(-1) for each in pieces]).clamp_(min=-1)
        inverse = taken.new_full((rows * in_row + 1,), -1)  # empty slots go to the last
        inverse[taken] = torch.arange(len(taken), device=device)
        self._selection = Selection(taken, inverse[:-1])
        self._back = Selection(inverse[:-1], taken)
        self._take_rows = bind_take_rows(like, taken)

    def of(self, rows: Tensor) -> list[Any]:
        """The groups of these contiguous rows. Empty slots are zeros."""
        vectors = self._take(self._selection, rows.view(-1, self._like.shape[1]))
        return self.groups(vectors.to(self._like.dtype))

    def empty(self) -> Tensor:
        return self._like.new_empty(sum(self._sizes), self._like.shape[1])

    def groups(self, buffer: Tensor) -> list[Any]:
        if not self._shapes[1:]:
            return [self._parts(buffer, self._shapes[0])]
        starts = itertools.accumulate(self._sizes, initial=0)
        places = zip(starts, self._sizes, self._shapes, strict=False)
        return [self._parts(buffer[start : start + size], shape) for start, size, shape in places]

    def rows(self, buffer: Tensor, dtype: torch.dtype) -> Tensor:
        """The packed rows of a buffer. Those with no slot are zeros."""
        return self._take(self._back, buffer.to(dtype)).view(-1, self._width)

    def _parts(self, vectors: Tensor, shape: tuple[int, int, int, int]) -> Any:
        if self._group == 1:
            return vectors.view(shape)
        parts, matrices, length, size = shape
        end = matrices * length * self._group
        queries = vectors[:end].view(matrices, -1, size)
        others = vectors[end:].view(parts - 1, matrices, length, size)
        return [queries, *(others[part] for part in range(parts - 1))]

    def _take(self, selection: Any, vectors: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return selection.take(vectors)  # type: ignore[no-any-return]
        return self._take_rows(vectors, selection.taken)
