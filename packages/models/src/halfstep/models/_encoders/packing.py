"""Plans which rows of a padded batch are computed, and where they lie once they are packed.

The plan is made in Python from one copy of the mask, so it takes one host sync and no launch.
"""

import array
import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.core.tensors import moved
from halfstep.models._bypass import Obstacle
from halfstep.models._ops.rows import take_rows

IGNORED = -100  # the label that transformers' losses leave out
# On a GPU, moving rows around attention in every layer costs about this share of a step.
_LEAST_SAVING = 1 / 16


class Reads(NamedTuple):
    """The rows of the last layer that somebody reads."""

    tokens: bool = False  # the real tokens
    padding: bool = False
    first: bool = False  # each sequence's first, masked or not
    labels: Tensor | None = None  # those that have a label, masked or not


EVERYTHING = Reads(tokens=True, padding=True)


class Selection(NamedTuple):
    """Some rows of a matrix, in some order. With no indices it is all of them, as they lie."""

    taken: Tensor | None = None
    inverse: Tensor | None = None

    def take(self, rows: Tensor) -> Tensor:
        if self.taken is None or self.inverse is None:
            return rows
        return take_rows(rows, self.taken, self.inverse)

    def put_back(self, rows: Tensor) -> Tensor:
        """The rows that were not taken are zeros."""
        return Selection(self.inverse, self.taken).take(rows)


class Grid(NamedTuple):
    """For torch's attention, which takes lines as long as the longest sequence."""

    lines: int
    packed: Selection
    mask: Tensor | None  # which keys each query sees. None if it sees its whole line


@dataclasses.dataclass
class Packing:
    """Sequences lie end to end. Each has its real tokens, then any padding that is computed."""

    shape: tuple[int, int]  # of the batch
    device: torch.device
    places: Sequence[int]  # where each packed row is in the flattened batch
    counts: list[int]  # each sequence's rows
    keys: list[int]  # and how many of those are real tokens
    read: Sequence[int]  # the packed rows that the last layer is needed on

    def __post_init__(self) -> None:
        self.longest, size = max(self.counts), self.shape[0] * self.shape[1]
        self.skips_padding = len(self.places) < size
        self.reads_all = len(self.read) == len(self.places)
        starts = itertools.accumulate(self.counts, initial=0)
        spans = list(itertools.chain(*zip(starts, self.counts, self.keys, strict=False)))
        pairs = [(self.places, size)]
        if not self.reads_all:
            read_places = [self.places[row] for row in self.read]
            pairs += [(self.read, len(self.places)), (read_places, size)]
        selections, self.spans = _selections(pairs, spans, self.device)
        self.spans = self.spans.view(-1, 3)
        self.from_batch = selections[0]
        self.read_from_packed, self.read_from_batch = selections[1:] or (Selection(), selections[0])

    @functools.cached_property
    def grid(self) -> Grid:
        """A line for each sequence."""
        mask = None
        if min(self.keys) < self.longest:
            columns = torch.arange(self.longest, device=self.device)
            mask = (columns < self.spans[:, 2:])[:, None, None]
        lines = len(self.counts)
        return Grid(lines, self._in_grid(range(0, lines * self.longest, self.longest), lines), mask)

    @functools.cached_property
    def shared_grid(self) -> Grid:
        """Short sequences share lines, which saves work. A NaN in one reaches its neighbours."""
        starts, lines = _shared_lines(self.counts, self.longest)
        if lines == len(self.counts):
            return self.grid
        queries, keys = [-1] * (lines * self.longest), [-1] * (lines * self.longest)
        for sequence, start in enumerate(starts):
            for owners, count in (queries, self.counts[sequence]), (keys, self.keys[sequence]):
                owners[start : start + count] = [sequence] * count
        query, key = torch.tensor([queries, keys], device=self.device).view(2, lines, 1, 1, -1)
        return Grid(lines, self._in_grid(starts, lines), (query.mT == key) | (query.mT < 0))

    def _in_grid(self, starts: Sequence[int], lines: int) -> Selection:
        rows = (range(start, start + n) for start, n in zip(starts, self.counts, strict=True))
        return self._selection(list(itertools.chain(*rows)), lines * self.longest)

    def read_then_others(self) -> tuple[Selection, Selection]:
        """All packed rows, with the read ones first: out of the packed rows, and of the batch."""
        rows = [*self.read, *sorted(set(range(len(self.places))).difference(self.read))]
        places = [self.places[row] for row in rows]
        size = self.shape[0] * self.shape[1]
        return self._selection(rows, len(rows)), self._selection(places, size)

    def _selection(self, taken: Sequence[int], size: int) -> Selection:
        return _selections([(taken, size)], [0], self.device)[0][0]


def plan(
    mask: Tensor | None, reads: Reads, shape: tuple[int, int], device: torch.device, multiple: int
) -> Packing:
    """Raises an Obstacle for a mask that the library's own versions disagree about.

    Padding that nobody reads fills the rows up to a ``multiple``, if there is enough of it.
    """
    (sequences, length), size = shape, shape[0] * shape[1]
    is_real, has_label = _on_host(mask, reads.labels, size)
    wanted = [(reads.padding, reads.tokens)[real] for real in is_real]
    if has_label is not None:
        wanted = list(map(operator.or_, wanted, has_label))
    if reads.first or not any(wanted):
        wanted[::length] = [True] * sequences
    is_computed = list(map(operator.or_, wanted, is_real))
    skipped = size - sum(is_computed)
    skips = device.type == "cpu" or skipped >= _LEAST_SAVING * size
    if not skips:
        is_computed = [True] * size
    elif (missing := (skipped - size) % multiple) <= skipped:
        # By columns, so that the shortest sequences grow: the longest sets attention's cost.
        by_column = (at for column in range(length) for at in range(column, size, length))
        for at in itertools.islice((at for at in by_column if not is_computed[at]), missing):
            is_computed[at] = True

    places: list[int] = []
    counts, keys = [], []
    for start in range(0, size, length):
        row, before = range(start, start + length), len(places)
        places += itertools.compress(row, is_real[start : start + length])
        keys.append(len(places) - before)
        if keys[-1] < length:
            places += [at for at in row if is_computed[at] and not is_real[at]]
        counts.append(len(places) - before)
    if not min(keys):
        raise Obstacle("a sequence has no real token")
    read = [row for row, place in enumerate(places) if wanted[place]]
    if not skips and len(read) > (1 - _LEAST_SAVING) * size:
        read = list(range(size))
    return Packing(shape, device, places, counts, keys, read)


def _shared_lines(counts: list[int], width: int) -> tuple[list[int], int]:
    """Where each sequence starts, and the lines. Each takes the longest left, then the shortest."""
    waiting = collections.deque(sorted(range(len(counts)), key=counts.__getitem__))
    starts, lines = [0] * len(counts), 0
    while waiting:
        used = 0
        while waiting and used + counts[waiting[0]] <= width:
            sequence = waiting.popleft() if used else waiting.pop()
            starts[sequence] = lines * width + used
            used += counts[sequence]
        lines += 1
    return starts, lines


def _on_host(
    mask: Tensor | None, labels: Tensor | None, size: int
) -> tuple[list[bool], list[bool] | None]:
    given = [tensor.reshape(-1) for tensor in (mask, labels) if tensor is not None]
    if len(given) == 2:  # one transfer
        given = [torch.cat(given)]
    values = given[0].tolist() if given else []
    if mask is not None and not set(values[:size]) <= {0, 1}:
        raise Obstacle("the mask has other values than 0 and 1")
    is_real = [True] * size if mask is None else list(map(bool, values[:size]))
    return is_real, None if labels is None else [label != IGNORED for label in values[-size:]]


def _selections(
    pairs: list[tuple[Sequence[int], int]], more: list[int], device: torch.device
) -> tuple[list[Selection], Tensor]:
    """A selection for each list of rows out of so many, and ``more`` numbers, in one transfer."""
    lists: list[Sequence[int]] = []
    for taken, size in pairs:
        if taken == list(range(size)):
            lists += [], []
            continue
        inverse = [-1] * size
        for row, source in enumerate(taken):
            inverse[source] = row
        lists += taken, inverse
    numbers = torch.frombuffer(array.array("q", itertools.chain(*lists, more)), dtype=torch.int64)
    *parts, last = moved(numbers, device).split([*map(len, lists), len(more)])
    halves = zip(parts[::2], parts[1::2], strict=True)
    return [Selection(*half) if len(half[1]) else Selection() for half in halves], last
