"""Finds tensors that share memory, such as two Parameters tied by ``b.data = a.data``."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.core.tensors import ORDINARY_TYPES, is_plain, local_shard

__all__ = ["cast_shared", "overlapping"]


def overlapping(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The indices of each set of tensors whose ranges of memory overlap, in order.

    A range runs from a tensor's first element to its last, so interleaved views count too.
    """
    ranges = []
    for index, tensor in enumerate(tensors):
        if type(tensor) not in ORDINARY_TYPES:
            tensor = local_shard(tensor)
            if not is_plain(tensor):
                continue
        if not tensor.is_sparse and (start := tensor.data_ptr()) and (size := extent(tensor)):
            ranges.append((start, start + size, index))

    sets: dict[int, list[int]] = {}  # by the index of the tensor that starts first
    first = reached = 0
    for start, end, index in sorted(ranges):
        if start < reached:
            sets.setdefault(first, [first]).append(index)
        else:
            first = index
        if end > reached:
            reached = end
    return [sorted(indices) for indices in sets.values()]


def extent(tensor: Tensor) -> int:
    """The bytes from a view's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def cast_shared(tensors: Sequence[Tensor], dtype: torch.dtype) -> dict[int, Tensor]:
    """Cast only the tensors that share memory, so that their casts do too. Keys are indices."""
    casts = {}
    for indices in overlapping(tensors):
        first = tensors[indices[0]].detach()
        storage = first.untyped_storage()
        views = {
            index: view
            for index in indices
            if (view := tensors[index]).untyped_storage() is storage and view.dtype == first.dtype
        }
        # Only their part of the storage, which may hold a whole model.
        start = min(view.storage_offset() for view in views.values())
        end = max(view.storage_offset() + extent(view) // view.itemsize for view in views.values())
        part = first.as_strided((end - start,), (1,), start).to(dtype, copy=True)
        for index, view in views.items():
            casts[index] = part.as_strided(view.shape, view.stride(), view.storage_offset() - start)
    return casts
