"""Where each sequence's keys and computed padding lie in the padded batch, found on the host."""

from typing import NamedTuple

import torch

from halfstep.models.layers.packing import Packing


class Places(NamedTuple):
    firsts: list[int]  # each sequence's least position
    extents: list[int]  # how many positions it spans
    has_adjacent_keys: bool  # in every sequence
    # Whether some computed padding lies before its sequence's first key, after it, and between two.
    has_early_padding: bool
    has_late_padding: bool
    has_inner_padding: bool


def places_of(packing: Packing) -> Places:
    if Places not in packing.attention_plans:
        packing.attention_plans[Places] = _find(packing)
    return packing.attention_plans[Places]  # type: ignore[no-any-return]


def _find(packing: Packing) -> Places:
    counts, keys = torch.tensor([packing.counts, packing.keys], device="cpu")
    positions, starts = packing.host_indices % packing.shape[1], counts.cumsum(0) - counts
    first_key, last_key = positions[starts], positions[starts + keys - 1]
    sequence = torch.repeat_interleave(counts)
    least = first_key.scatter_reduce(0, sequence, positions, "amin")
    most = last_key.scatter_reduce(0, sequence, positions, "amax")
    is_among_keys = (first_key[sequence] <= positions) & (positions <= last_key[sequence])
    has_inner = int(is_among_keys.count_nonzero()) > sum(packing.keys)
    return Places(
        least.tolist(),
        (most - least + 1).tolist(),
        torch.equal(last_key - first_key + 1, keys),
        not torch.equal(least, first_key),
        has_inner or not torch.equal(most, last_key),
        has_inner,
    )
