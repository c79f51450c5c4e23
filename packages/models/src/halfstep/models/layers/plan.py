"""Plans which rows of a padded batch are computed, and their order in the packed batch.

The plan is made on the CPU from one copy of the mask, so it takes one host sync and no kernel.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.models.layers.packing import Packing
from halfstep.models.layers.refusal import CannotFuse

IGNORED = -100  # the label that losses leave out
# Keeping the weights, for padding that is computed later, costs about this share of a step.
_LEAST_SAVING = 1 / 16


class Reads(NamedTuple):
    """The rows of the last layer that the caller reads."""

    tokens: bool = False  # the real tokens
    padding: bool = False
    first: bool = False  # each sequence's first, masked or not
    labels: Tensor | None = None  # those that have a label, masked or not
    padding_later: bool = False  # whether the padding can be computed when it is read
    masks_padding: bool = False  # whether the caller is known to use only the rows above


EVERYTHING = Reads(tokens=True, padding=True)


def plan(
    mask: Tensor | None,
    reads: Reads,
    shape: tuple[int, int],
    device: torch.device,
    multiple: int,
    causal: bool = False,
    padding_sees_all: bool = False,
) -> Packing:
    """Plan a batch. Raises CannotFuse for a mask whose meaning depends on the library's version.

    If there is enough unread padding, some is kept to make the row count a ``multiple``. If
    attention is ``causal``, the tokens after a sequence's last read row are left out too. If
    ``padding_sees_all``, a sequence is computed whole as soon as any of its padding is read.
    """
    size = shape[0] * shape[1]
    is_real, has_label = _on_host(mask, reads.labels, shape)
    keys = counts = _counts(is_real)
    if not min(keys):
        raise CannotFuse("a sequence has no real token")
    is_read = _read_rows(is_real, has_label, reads)
    is_computed = is_read | (is_real & _is_seen(is_read, is_real) if causal else is_real)
    if padding_sees_all:
        is_computed |= (is_read > is_real).any(1, keepdim=True)
        if reads.tokens:  # such a caller keeps nothing for computing unread rows later
            is_read = is_computed.clone()
    read_count = int(is_read.count_nonzero())
    skipped = size - int(is_computed.count_nonzero())
    skips = not reads.padding_later or skipped >= _LEAST_SAVING * size
    if not skips:
        is_computed, skipped = torch.ones_like(is_real), 0
    elif 0 < (missing := (skipped - size) % multiple) <= skipped:
        # By columns, so that the shortest sequences grow: the longest sets attention's cost.
        columns, sequences = (~is_computed).T.nonzero()[:missing].T
        is_computed[sequences, columns], skipped = True, skipped - missing

    sources = read = all_real = None
    if causal and skipped:
        all_real, is_real = is_real, is_real & is_computed
        keys = counts = _counts(is_real)
    if has_padding := size - skipped > sum(keys):
        counts = _counts(is_computed)
    if has_padding and (is_real[:, 1:] > is_real[:, :-1]).count_nonzero():
        # Padding comes before a real token somewhere, and must move behind it.
        sequences, _, columns = torch.stack([is_real, is_computed > is_real], 1).nonzero().T
        sources = sequences * shape[1] + columns
    elif skipped:
        sources = _places(is_computed)
    if size - skipped - read_count >= (1 if skips else _LEAST_SAVING * size):
        is_first = reads.first and read_count == shape[0]  # which needs no search
        read = torch.arange(0, size, shape[1], device="cpu") if is_first else _places(is_read)
    return Packing(shape, device, sources, counts, keys, read, all_real)


def plan_documents(is_start: Tensor, reads: Reads, device: torch.device, causal: bool) -> Packing:
    """The same for documents that share rows, and have no padding.

    ``is_start`` is [sequences, length] on the CPU, and marks each one's first token.
    """
    shape, size = (is_start.shape[0], is_start.shape[1]), is_start.numel()
    is_real, has_label = _on_host(None, reads.labels, shape)
    is_read, documents = _read_rows(is_real, has_label, reads), is_start.view(-1).cumsum(0) - 1
    read = _places(is_read)
    last = read.new_full((int(documents[-1]) + 1,), -1)
    last.scatter_reduce_(0, documents[read], read, "amax")
    sources = _places(torch.arange(size, device="cpu") <= last[documents])
    least = _LEAST_SAVING * size if reads.padding_later else 1
    if not (skips := causal and size - len(sources) >= least):
        sources = torch.arange(size, device="cpu")
    counts = documents[sources].unique_consecutive(return_counts=True)[1].tolist()
    narrows = len(sources) - len(read) >= (1 if skips else least)
    given = sources if skips else None, counts, counts, read if narrows else None
    return Packing(shape, device, *given, documents=documents)


def _is_seen(is_read: Tensor, is_real: Tensor) -> Tensor:
    """The columns up to each sequence's last read row, and at least up to its first real token."""
    reads_so_far = is_read.cumsum(1)
    return (reads_so_far < reads_so_far[:, -1:]) | (is_real.cumsum(1) <= 1)


def _counts(flags: Tensor) -> list[int]:
    return flags.view(torch.uint8).sum(1, dtype=torch.int32).tolist()


def _places(flags: Tensor) -> Tensor:
    return flags.view(-1).nonzero().view(-1)


def _read_rows(is_real: Tensor, has_label: Tensor | None, reads: Reads) -> Tensor:
    is_read = is_real.clone() if reads.tokens else torch.zeros_like(is_real)
    if reads.padding:
        is_read |= ~is_real
    if has_label is not None:
        is_read |= has_label
    if reads.first or not is_read.count_nonzero():  # no layer runs on no rows
        is_read.select(1, 0).fill_(True)
    return is_read


def _on_host(
    mask: Tensor | None, labels: Tensor | None, shape: tuple[int, int]
) -> tuple[Tensor, Tensor | None]:
    """Which tokens are real, and which have a label: contiguous, and on the CPU."""
    if mask is not None and labels is not None and not mask.is_cpu:  # one transfer
        mask, labels = torch.stack([mask, labels.reshape(shape)]).cpu()
    has_label = None if labels is None else labels.cpu().reshape(shape) != IGNORED
    if mask is None:
        return torch.ones(shape, dtype=torch.bool, device="cpu"), has_label
    mask = mask.cpu()
    is_real = mask.bool().contiguous()
    if mask.is_floating_point():
        is_binary = torch.equal(mask, is_real)
    else:  # several times as quick
        is_binary = {bound.item() for bound in mask.aminmax()} <= {0, 1}
    if not is_binary:
        raise CannotFuse("the mask has other values than 0 and 1")
    return is_real, has_label
