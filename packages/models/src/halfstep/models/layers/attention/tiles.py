"""The padded operands of torch's attention on a GPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.models.layers.attention.grid import Grid, band, extents
from halfstep.models.layers.attention.route import Settings
from halfstep.models.layers.packing import Packing

_STEP = 64  # the kernels work on this many queries at once
_ALIGNMENT = 8  # of a bias's rows, in elements


def padded_length(length: int) -> int:
    """One of a few lengths, since cuDNN plans each new shape: 8 up to 512, then 4 a doubling."""
    return _round_up(length, max(_STEP, 2 ** (length - 1).bit_length() // 8))


class Tiles:
    """Queries, keys and values as [tiles, heads, slots, head size].

    A tile is a padded sequence. Under a window that is much shorter, it is a block of queries with
    the keys around them, so that the cost is linear in the length.

    Attributes:
        bias: what to add to the scores, [tiles, heads, queries, keys]. None if it hides nothing.
    """

    def __init__(self, like: Tensor, packing: Packing, settings: Settings) -> None:
        self._heads, window = settings.heads, settings.window
        length = self._queries = padded_length(max(extents(packing, settings)))
        self._margins = 0, 0  # the keys of a tile before its first query, and after its last
        if window:
            before, after = (_round_up(side, _ALIGNMENT) for side in window)
            queries = _round_up((before + after) // 2 or 1, _STEP)
            if before + queries + after < length:
                self._queries, self._margins = queries, (before, after)
        self._length, self._keys = (
            _round_up(length, self._queries),
            self._queries + sum(self._margins),
        )
        sequences = len(packing.counts)
        self._has_blocks = self._queries < length
        self._count = sequences * self._length // self._queries
        self._grid = Grid(like, packing, [(self._length, [*range(sequences)])], settings)

        self.bias, visible = None, self._grid.groups[0].is_key
        if window:
            if visible is None:
                visible = like.new_ones((sequences, self._length), dtype=torch.bool)
            keys = range(-self._margins[0], self._queries + self._margins[1])
            visible = self._with_margins(visible[..., None]).mT
            visible = visible & band(range(self._queries), keys, window, like.device)
            # Kernels differ on a query with no key. This one's output is never read.
            visible |= ~visible.any(-1, keepdim=True)
        if visible is not None:
            visible = visible.view(self._count, 1, -1, self._keys)
            bias = like.new_full(visible.shape, -torch.inf).masked_fill_(visible, 0)
            self.bias = bias.expand(-1, self._heads, self._queries, -1)

    @staticmethod
    def most(packing: Packing, settings: Settings) -> int:
        """An upper bound on the number of tiles."""
        blocks = padded_length(packing.shape[1]) // _STEP if settings.window else 1
        return len(packing.counts) * blocks

    def split(self, qkv: Tensor) -> list[Tensor]:
        (padded,) = self._grid.split(qkv, self._grid.inputs)
        if not self._has_blocks:  # each tile is a sequence
            return [*torch.unflatten(padded, 2, (3, self._heads, -1)).transpose(1, 3).unbind(2)]
        query, *others = padded.chunk(3, 2)
        return [*map(self._by_head, (self._blocks(query), *map(self._with_margins, others)))]

    def join_gradients(self, grads: Sequence[Tensor]) -> Tensor:
        """The backward of ``split``."""
        parts = [grad.transpose(1, 2) for grad in grads]
        if self._has_blocks:
            query, *others = (part.flatten(2) for part in parts)
            parts = [
                query.reshape(-1, self._length, query.shape[2]),
                *map(self._add_margins, others),
            ]
        return self._grid.join([torch.cat(parts, 2).flatten(2)], self._grid.inputs)

    def join(self, output: Tensor) -> Tensor:
        """The packed rows of attention's output."""
        return self._grid.join([output.transpose(1, 2).flatten(2)], self._grid.outputs)

    def spread(self, rows: Tensor) -> Tensor:
        """The inverse of ``join``, and its backward."""
        (padded,) = self._grid.split(rows, self._grid.outputs)
        return self._by_head(self._blocks(padded))

    def _by_head(self, tiles: Tensor) -> Tensor:
        return torch.unflatten(tiles, 2, (self._heads, -1)).transpose(1, 2)

    def _blocks(self, padded: Tensor) -> Tensor:
        return padded.view(self._count, self._queries, padded.shape[2])

    def _with_margins(self, padded: Tensor) -> Tensor:
        """From [sequences, length, features] to [tiles, keys, features]."""
        overlapping = F.pad(padded, (0, 0, *self._margins)).unfold(1, self._keys, self._queries)
        return overlapping.mT.contiguous().flatten(0, 1)

    def _add_margins(self, grad: Tensor) -> Tensor:
        """The backward of ``_with_margins``."""
        sequences, width = self._count * self._queries // self._length, grad.shape[2]
        shape = sequences, self._length + sum(self._margins), width
        overlapping = grad.unflatten(0, (sequences, -1)).mT
        summed: Tensor = torch.ops.aten.unfold_backward(
            overlapping, shape, 1, self._keys, self._queries
        )
        return summed.narrow(1, self._margins[0], self._length)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
