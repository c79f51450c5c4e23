"""A batch without its padding, and the ways between its rows and the padded batch's."""

import array
import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.core.tensors import moved
from halfstep.models.ops.masks import Kept
from halfstep.models.ops.rows import take_rows


class Selection(NamedTuple):
    """Row indices to gather, and their inverse. With no indices it is the identity."""

    taken: Tensor | None = None
    inverse: Tensor | None = None

    def take(self, rows: Tensor) -> Tensor:
        if self.taken is None or self.inverse is None:
            return rows
        return take_rows(rows, self.taken, self.inverse)

    def put_back(self, rows: Tensor) -> Tensor:
        """The inverse of ``take``. Rows that were not taken are zeros."""
        return Selection(self.inverse, self.taken).take(rows)


def _with_inverse(taken: Tensor | None, total: int) -> Selection:
    """From row indices on the CPU, out of ``total`` rows. None takes all rows."""
    if taken is None:
        return Selection()
    rows = torch.arange(taken.numel(), device="cpu")
    return Selection(taken, taken.new_full((total,), -1).scatter_(0, taken, rows))


def _moved(
    some: list[Selection], device: torch.device, *more: Tensor
) -> tuple[list[Selection], Sequence[Tensor]]:
    """Copy selections, and more vectors, from the CPU to the device in one transfer."""
    vectors = [*more, *(vector for each in some for vector in each if vector is not None)]
    if device.type == "cpu":
        return some, more
    pieces = iter(moved(torch.cat(vectors), device).split_with_sizes([v.numel() for v in vectors]))
    copies = [next(pieces) for _ in more]
    return [s if s.taken is None else Selection(next(pieces), next(pieces)) for s in some], copies


class Packing:
    """A packed batch: concatenated sequences, each its real tokens, then any computed padding.

    Args:
        shape: the padded batch's (sequences, length).
        sources: [rows], on the CPU: each packed row's place in the flattened batch. None if the
            packed rows are the batch's own, in order.
        counts: each sequence's rows.
        keys: how many of those are real tokens.
        read: on the CPU, the places of the rows that the last layer is needed on. None for all.
        is_real: [sequences, length], on the CPU. It is needed only if real tokens are left out.
        documents: if several sequences share a row of the batch: on the CPU, the number of the
            sequence that each place in the flattened batch belongs to.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        device: torch.device,
        sources: Tensor | None,
        counts: list[int],
        keys: list[int],
        read: Tensor | None,
        is_real: Tensor | None = None,
        documents: Tensor | None = None,
    ) -> None:
        self.shape, self.device, self.counts, self.keys = shape, device, counts, keys
        self._sources, self._is_real, self._documents = sources, is_real, documents
        self._starts = [*itertools.accumulate(counts, initial=0)]
        self.size, self.rows = shape[0] * shape[1], self._starts[-1]
        self.max_seqlen = max(counts)
        self.skips_padding, self.reads_all = self.rows < self.size, read is None
        some = [_with_inverse(sources, self.size)]
        if read is not None:
            self._read_rows = read if some[0].inverse is None else some[0].inverse[read]
            some += _with_inverse(self._read_rows, self.rows), _with_inverse(read, self.size)
        numbers = array.array("q", itertools.chain(*zip(self._starts, counts, keys, strict=False)))
        spans = torch.frombuffer(numbers, dtype=torch.int64)
        (self.from_batch, *others), (spans,) = _moved(some, device, spans)
        self.read_from_packed, self.read_from_batch = others or (Selection(), self.from_batch)
        self.spans = spans.view(-1, 3)  # each sequence's first row, rows and keys

    @functools.cached_property
    def indices(self) -> Tensor:
        """[rows]: each row's place in the flattened batch."""
        taken = self.from_batch.taken
        return torch.arange(self.size, device=self.device) if taken is None else taken

    @functools.cached_property
    def positions(self) -> Tensor:
        """[rows]: each row's column in the padded batch."""
        return self.indices % self.shape[1]

    @functools.cached_property
    def cu_seqlens(self) -> Tensor:
        """int32 [sequences + 1]: where each sequence starts, and where the last one ends."""
        return moved(torch.tensor(self._starts, dtype=torch.int32, device="cpu"), self.device)

    @functools.cached_property
    def attention_plans(self) -> dict[Hashable, Any]:
        """What each kind of attention has decided for this batch."""
        return {}

    @functools.cached_property
    def host_indices(self) -> Tensor:
        return torch.arange(self.size, device="cpu") if self._sources is None else self._sources

    @functools.cached_property
    def is_gapless(self) -> bool:
        """Whether every row is a key, and each sequence's positions are consecutive."""
        if self.counts != self.keys:
            return False
        starts, indices = torch.tensor(self._starts, device="cpu"), self.host_indices
        return (indices[starts[1:] - 1] - indices[starts[:-1]] + 1).tolist() == self.counts

    def rest(self, with_padding: bool) -> "Rest":
        """Plan the rows that this packing does not read, and if asked those that it skips."""
        indices, length = self.host_indices, self.shape[1]
        is_skipped = indices.new_full((self.size,), with_padding, dtype=torch.bool)
        skipped = is_skipped.index_fill_(0, indices, False).nonzero()[:, 0]
        # Sorted stably by this, each sequence's real tokens come first, in order.
        groups, keys = torch.arange(self.size, device="cpu") // length, self.keys
        counts = [length] * len(self.counts) if len(skipped) else self.counts
        if self._documents is not None:
            groups = self._documents
            keys = counts = groups.bincount().tolist() if len(skipped) else counts
        elif with_padding and self._is_real is not None:
            groups, keys = 2 * groups + ~self._is_real.view(-1), self._is_real.sum(1).tolist()
            skipped = skipped[groups[skipped].argsort(stable=True)]
        joined = torch.cat([indices, skipped])
        order = groups[joined].argsort(stable=True)
        read = torch.arange(self.rows, device="cpu") if self.reads_all else self._read_rows
        is_unread = torch.ones_like(order, dtype=torch.bool).index_fill_(0, read, False)
        sources, unread = joined[order], is_unread[order].nonzero()[:, 0]
        pairs = [
            (order, len(order)),
            ((order >= self.rows).nonzero()[:, 0], len(order)),
            (skipped, self.size),
            (torch.cat([indices[read], sources[unread]]), self.size),
        ]
        packing = Packing(self.shape, self.device, sources, counts, keys, sources[unread])
        selections, _ = _moved([_with_inverse(*pair) for pair in pairs], self.device)
        return Rest(packing, *selections)


class Rest(NamedTuple):
    """How to compute the rows that a forward left out: the skipped ones, and the unread ones."""

    packing: Packing  # with the skipped rows too. It reads what the forward did not
    merged: Selection  # its rows, out of the forward's packed rows followed by the skipped ones
    skipped_from_packed: Selection
    skipped_from_batch: Selection
    from_batch: Selection  # the rows that the forward read, followed by those that it did not


class Buckets(NamedTuple):
    """Which row of the relative-position embeddings each distance from a query to a key takes."""

    # int64 [2 * padded length - 1], from the most negative distance. Equal entries are adjacent.
    of_distance: Tensor
    size: int  # how many rows there are


class Batch(NamedTuple):
    """What the layers know of a batch, beside its rows."""

    packing: Packing
    # Rotary positions by name: the cosines and the sines, each [1 or sequences, length, head size].
    rotary: Mapping[str, tuple[Tensor, Tensor]] = {}
    # What dropout draws. The runner fixes it, since the backend may change before a replay.
    masks: Kept | None = None
    source: Packing | None = None
    buckets: Buckets | None = None  # for disentangled attention
