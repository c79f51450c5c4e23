"""Lays packed rows out as padded sequences, for the routes that run on torch's ops."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.tensors import moved
from halfstep.models.layers.attention.places import places_of
from halfstep.models.layers.attention.route import Settings, Window
from halfstep.models.layers.packing import Packing, Selection
from halfstep.models.ops.rows import bind_take_rows

_SHORT = 16  # sequences up to this length are not worth sorting into groups

Members = Sequence[tuple[int, list[int]]]


class Group(NamedTuple):
    """Sequences that are padded to one length."""

    sequences: int
    length: int
    is_key: Tensor | None  # [sequences, length]. None if all are keys


class Grid:
    """Groups of padded sequences, concatenated. Each row takes a slot, and the others are zeros.

    Where a window or a bias needs it, the distance between two slots is that between their rows'
    positions. Otherwise a sequence's rows take its first slots.

    Args:
        members: each group's padded length, which is at least its ``extents``, and its sequences.
        settings: of self-attention. None for a side of cross-attention.
        only_keys: whether the rows that are no keys go without a slot.

    Attributes:
        inputs: the slot of each row.
        outputs: the same, without the rows that see no key. So their output and gradient are zero,
            whatever a route computes in their slots.
    """

    def __init__(
        self,
        like: Tensor,
        packing: Packing,
        members: Members,
        settings: Settings | None = None,
        only_keys: bool = False,
    ) -> None:
        window, is_by_position = settings and settings.window, _is_by_position(packing, settings)
        starts, lengths, size = [0] * len(packing.counts), [0] * len(packing.counts), 0
        for length, sequences in members:
            for each in sequences:
                starts[each], lengths[each], size = size, length, size + length
        self.groups = [Group(len(some), length, None) for length, some in members]
        self.inputs = self.outputs = Selection()
        if len(members) == 1 and size == sum(packing.keys) == packing.rows:
            return

        device, firsts = packing.device, [places_of(packing).firsts] if is_by_position else []
        row = torch.arange(packing.rows, device=device)
        sequence = torch.bucketize(row, packing.spans[:, 0].contiguous(), right=True) - 1
        numbers = moved(torch.tensor([starts, lengths, *firsts], device="cpu"), device)
        start, extent, *least = numbers[:, sequence]
        first, _, keys = packing.spans[sequence].unbind(1)
        column = packing.positions - least[0] if is_by_position else row - first
        slots = start + column
        self._take_rows = bind_take_rows(like, slots)
        row_is_key, taken = row - first < keys, slots
        if only_keys:  # the others go to one slot past the end
            slots, taken = slots.where(row_is_key, size), slots.where(row_is_key, -1)
        if len(members) > 1 or size != packing.rows or is_by_position or only_keys:
            inverse = slots.new_full((size + 1,), -1).scatter_(0, slots, row)[:size]
            self.inputs = self.outputs = Selection(taken, inverse)
        is_key = slots.new_zeros(size + 1, dtype=torch.bool).scatter_(0, slots, row_is_key)[:size]
        for index, part in enumerate(self.per_group(is_key)):
            if min(packing.keys[each] for each in members[index][1]) < part.shape[1]:
                self.groups[index] = self.groups[index]._replace(is_key=part)

        if window and packing.counts != packing.keys and not _always_sees_a_key(packing, window):
            if is_by_position or packing.from_batch.taken is None:
                keys_before = F.pad(is_key.cumsum(0), (1, 0))
                begin = start + (column - window[0]).clamp(min=0)
                end = start + (column + window[1] + 1).minimum(extent)
                sees_none = keys_before[begin] == keys_before[end]
            else:
                sees_none = packing.positions < packing.positions[first]
            inverse = slots.new_full((size,), -1).scatter_(0, slots, row.masked_fill(sees_none, -1))
            self.outputs = Selection(slots.masked_fill(sees_none, -1), inverse)

    def split(self, rows: Tensor, selection: Selection) -> list[Tensor]:
        """Pad contiguous packed rows. Each group is [sequences, length, features]."""
        if selection.inverse is None or torch.is_grad_enabled():
            return self.per_group(selection.put_back(rows))
        return self.per_group(self._take_rows(rows, selection.inverse))

    def join(self, groups: Sequence[Tensor], selection: Selection) -> Tensor:
        """Pack the groups' rows again."""
        if groups[1:]:
            slots = torch.cat([group.flatten(0, 1) for group in groups])
        else:
            slots = groups[0].flatten(0, 1).contiguous()
        if selection.taken is None or torch.is_grad_enabled():
            return selection.take(slots)
        return self._take_rows(slots, selection.taken)

    def per_group(self, slots: Tensor) -> list[Tensor]:
        if not self.groups[1:]:
            return [torch.unflatten(slots, 0, self.groups[0][:2])]
        parts = slots.split_with_sizes([group.sequences * group.length for group in self.groups])
        return [part.unflatten(0, each[:2]) for part, each in zip(parts, self.groups, strict=True)]


def extents(packing: Packing, settings: Settings | None) -> list[int]:
    """How many slots each sequence needs."""
    return places_of(packing).extents if _is_by_position(packing, settings) else packing.counts


def starts_with_keys(packing: Packing, settings: Settings) -> bool:
    """Whether each sequence's first slot is a key."""
    return not (_is_by_position(packing, settings) and places_of(packing).has_early_padding)


def by_length(sorted_by: list[list[int]], *needed: list[int]) -> list[Members]:
    """Group the sequences by these lengths, in powers of two, and pad them to each ``needed``."""
    classes = collections.defaultdict(list)
    for sequence, lengths in enumerate(zip(*sorted_by, strict=True)):
        classes[tuple((max(n, _SHORT) - 1).bit_length() for n in lengths)].append(sequence)
    return [[(max(slots[n] for n in some), some) for some in classes.values()] for slots in needed]


def hiding(is_visible: Tensor, hidden: float, dtype: torch.dtype) -> Tensor:
    """What to add to the scores: 0 where they are visible."""
    return is_visible.new_full(is_visible.shape, hidden, dtype=dtype).masked_fill_(is_visible, 0)


def band(queries: range, keys: range, window: Window, device: torch.device) -> Tensor:
    """[queries, keys]: whether each of these slots is in the window of each of those."""
    ones = torch.ones(len(queries), len(keys), dtype=torch.bool, device=device)
    diagonal = queries.start - keys.start
    return ones.triu_(diagonal - window[0]).tril_(diagonal + window[1])


def _is_by_position(packing: Packing, settings: Settings | None) -> bool:
    if settings is None or packing.from_batch.taken is None:  # where the rows lie by position
        return False
    if settings.biased or settings.buckets:
        return not packing.is_gapless
    if not settings.window or settings.goes_by_rows(packing):
        return False
    # Under plain causality, padding on either side sees all keys or none.
    return not settings.is_causal(packing) or places_of(packing).has_inner_padding


def _always_sees_a_key(packing: Packing, window: Window) -> bool:
    """True if each window reaches back to its sequence's first row, and that is a key."""
    return window[0] >= packing.shape[1] - 1 and not places_of(packing).has_early_padding
