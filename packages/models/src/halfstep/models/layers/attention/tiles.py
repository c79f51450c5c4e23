"""The padded operands of torch's attention on a GPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.models.layers.attention import distances
from halfstep.models.layers.attention.grid import Grid, band, extents, hiding, starts_with_keys
from halfstep.models.layers.attention.route import Settings, Window
from halfstep.models.layers.packing import Packing

_STEP = 64  # the kernels work on this many queries at once
_ALIGNMENT = 8  # of a bias's rows, in elements


def padded_length(length: int) -> int:
    """One of a few lengths, since cuDNN plans each new shape: 8 up to 512, then 4 a doubling."""
    return _round_up(length, max(_STEP, 2 ** (length - 1).bit_length() // 8))


class Tiles:
    """Queries, keys and values as [tiles, heads, slots, head size].

    A tile is a padded sequence. Under a window that is much shorter, it is a block of queries with
    the keys around them, so that the cost is linear in the length. With grouped queries, the keys
    and values have fewer heads.

    Attributes:
        mask: what to add to the scores, [tiles, heads, queries, keys]. None if it would hide
            nothing, or no more than ``is_causal`` does. With ``is_causal`` it may show later keys.
        is_causal: whether a kernel may skip the keys after a query. Never with a bias, whose
            gradient the kernel would leave unwritten there.
    """

    def __init__(self, like: Tensor, packing: Packing, settings: Settings) -> None:
        self._heads, window, source = settings.heads, settings.window, settings.source
        self._size, self._parts = settings.head_size, [self._heads, *[settings.kv_heads] * 2]
        length = self._queries = padded_length(max(extents(packing, settings)))
        self._margins = 0, 0  # the keys of a tile before its first query, and after its last
        if window and not settings.is_causal(packing):
            before, after = (_round_up(side, _ALIGNMENT) for side in window)
            queries = _round_up((before + after) // 2 or 1, _STEP)
            if before + queries + after < length:
                self._queries, self._margins = queries, (before, after)
        self._length = _round_up(length, self._queries)
        self._keys = self._queries + sum(self._margins)
        sequences = [*range(len(packing.counts))]
        self._has_blocks = self._queries < length
        self._count = len(sequences) * self._length // self._queries
        self._grid = self._key_grid = Grid(like, packing, [(self._length, sequences)], settings)
        if source:
            self._keys = padded_length(max(source.keys))
            self._key_grid = Grid(like, source, [(self._keys, sequences)], only_keys=True)
        # How many distances a tile has beyond a bias table's, on each side. Negative for fewer.
        self._beyond = [self._queries + margin - packing.shape[1] for margin in self._margins]
        self.is_causal = settings.is_causal(packing) and not settings.biased
        needs_mask = not (self.is_causal and settings.is_triangular(packing))
        if self.is_causal and starts_with_keys(packing, settings):
            window = None  # every query sees a key, so one row of the mask serves them all
        self.mask = self._mask(like, window) if needs_mask else None

    @staticmethod
    def most(packing: Packing, settings: Settings) -> int:
        """An upper bound on the number of tiles."""
        blocks = padded_length(max(extents(packing, settings))) // _STEP if settings.window else 1
        return len(packing.counts) * blocks

    def split(self, qkv: Tensor, source: Tensor | None = None) -> list[Tensor]:
        (padded,) = self._grid.split(qkv, self._grid.inputs)
        if source is not None:
            (of_source,) = self._key_grid.split(source, self._key_grid.inputs)
            return [self._by_head(padded), *self._by_head(of_source).chunk(2, 1)]
        if not self._has_blocks:  # each tile is a sequence
            return [*self._by_head(padded).split_with_sizes(self._parts, 1)]
        query, *others = padded.split_with_sizes([heads * self._size for heads in self._parts], 2)
        return [*map(self._by_head, (self._blocks(query), *map(self._with_margins, others)))]

    def join_gradients(self, grads: Sequence[Tensor]) -> list[Tensor]:
        """The backward of ``split``."""
        if (key_grid := self._key_grid) is not self._grid:
            of_source = torch.cat([grad.transpose(1, 2) for grad in grads[1:]], 2).flatten(2)
            return [self.join(grads[0]), key_grid.join([of_source], key_grid.inputs)]
        parts = [grad.transpose(1, 2) for grad in grads]
        if self._has_blocks:
            query, *others = (part.flatten(2) for part in parts)
            parts = [
                query.reshape(-1, self._length, query.shape[2]),
                *map(self._add_margins, others),
            ]
        return [self._grid.join([torch.cat(parts, 2).flatten(2)], self._grid.inputs)]

    def join(self, output: Tensor) -> Tensor:
        """The packed rows of attention's output."""
        return self._grid.join([output.transpose(1, 2).flatten(2)], self._grid.outputs)

    def spread(self, rows: Tensor) -> Tensor:
        """The inverse of ``join``, and its backward."""
        (padded,) = self._grid.split(rows, self._grid.outputs)
        return self._by_head(self._blocks(padded))

    def bias(self, table: Tensor) -> Tensor:
        """[heads, queries, keys]: what the table adds to the scores of each tile."""
        return distances.spread(F.pad(table, self._beyond), self._keys).contiguous()

    def masked_bias(self, table: Tensor, dtype: torch.dtype) -> Tensor:
        """``mask + bias``, as a kernel takes it."""
        bias = self.bias(table.detach().to(dtype))[None]
        if self.mask is None:
            return bias.expand(self._count, -1, -1, -1)
        return torch.add(bias, self.mask, out=bias.new_empty(self.mask.shape))

    def table_gradient(self, grad_scores: Tensor) -> Tensor:
        """The backward of ``masked_bias``, summed in fp32."""
        sums = distances.sum_diagonals(grad_scores.sum(0, dtype=torch.float32))
        return F.pad(sums, [-side for side in self._beyond])

    def _mask(self, like: Tensor, window: Window | None) -> Tensor | None:
        visible = self._key_grid.groups[0].is_key
        if window:
            if visible is None:
                visible = like.new_ones(self._grid.groups[0][:2], dtype=torch.bool)
            keys = range(-self._margins[0], self._queries + self._margins[1])
            visible = self._with_margins(visible[..., None]).mT
            visible = visible & band(range(self._queries), keys, window, like.device)
            # Kernels differ on a query with no key. This one's output is never read.
            visible |= ~visible.any(-1, keepdim=True)
        if visible is None:
            return None
        visible = visible.view(self._count, 1, -1, self._keys)
        return hiding(visible, -torch.inf, like.dtype).expand(-1, self._heads, self._queries, -1)

    def _by_head(self, tiles: Tensor) -> Tensor:
        return torch.unflatten(tiles, 2, (-1, self._size)).transpose(1, 2)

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
