"""Apex's helpers for sending many tensors as one."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["flatten", "unflatten"]


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate into 1-D. As in Apex, a single contiguous tensor is viewed, not copied."""
    pieces = [tensor.contiguous().view(-1) for tensor in tensors]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of ``flat``'s leading elements, with the shapes of ``tensors``."""
    sizes = [tensor.numel() for tensor in tensors]
    if flat.dim() != 1 or sum(sizes) > len(flat):
        raise ValueError(f"flat has shape {tuple(flat.shape)}, but needs {(sum(sizes),)}")
    starts = itertools.accumulate(sizes, initial=0)
    return [
        flat.narrow(0, at, t.numel()).view(t.shape) for at, t in zip(starts, tensors, strict=False)
    ]
