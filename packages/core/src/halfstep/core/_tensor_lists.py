"""What the ops on whole lists of parameters share: shards, memory order, batches, masters."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core._backend import is_plain
from halfstep.core._chunks import chunk_elements

HALF_DTYPES = (torch.float16, torch.bfloat16)
# Testing for these exact types is the quick way to rule out a wrapper subclass.
ORDINARY_TYPES = (Tensor, torch.nn.Parameter)


def is_distributed(tensor: Tensor) -> bool:
    """Whether this is a DTensor, found out without the slow import of its module."""
    return type(tensor) not in ORDINARY_TYPES and hasattr(tensor, "device_mesh")


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, sharing its memory; any other tensor as it is."""
    return tensor._local_tensor if is_distributed(tensor) else tensor  # type: ignore[attr-defined]


def placed_like(grad: Tensor, param: Tensor) -> Tensor:
    """A gradient sharded as its parameter is: tensor parallelism can leave partial sums."""
    if is_distributed(param) and grad.placements != param.placements:  # type: ignore[attr-defined]
        grad = grad.redistribute(placements=param.placements)  # type: ignore[attr-defined]
    return grad


def widened(value: Any) -> Any:
    """A 16-bit tensor in fp32, and anything else as it is."""
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF_DTYPES else value


def in_memory(tensor: Tensor) -> Tensor:
    """The tensor as a kernel reads it: contiguous, and with a lazy sign applied."""
    return tensor.contiguous().resolve_neg()


def memory_order(tensor: Tensor) -> list[int]:
    """The permutation that makes a transposed or channels-last tensor contiguous."""
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def batches(*columns: Sequence[Tensor]) -> Iterator[tuple[list[int], list[list[Tensor]]]]:
    """Cut parallel lists of contiguous tensors into batches of at most one chunk of elements.

    Yields the index that each flat piece came from, and the pieces of every column. Large tensors
    are split, small ones gathered, and empty ones left out. An empty column stays empty.
    """
    limit = chunk_elements(columns[0][0].device)
    indices: list[int] = []
    pieces: list[list[Tensor]] = [[] for _ in columns]
    filled = 0
    for index, tensor in enumerate(columns[0]):
        size = tensor.numel()
        flat = [column[index].view(-1) if column else None for column in columns]
        for start in range(0, size, limit):
            length = min(limit, size - start)
            if filled + length > limit:
                yield indices, pieces
                indices, pieces, filled = [], [[] for _ in columns], 0
            indices.append(index)
            filled += length
            for collected, whole in zip(pieces, flat, strict=True):
                if whole is not None:
                    collected.append(whole if length == size else whole[start : start + length])
    if indices:
        yield indices, pieces


class Scratch:
    """One buffer that holds each batch of a list in turn, in another dtype."""

    def __init__(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> None:
        size = min(chunk_elements(tensors[0].device), sum(map(Tensor.numel, tensors)))
        self._buffer = torch.empty(size, dtype=dtype, device=tensors[0].device)
        self.in_use = self._buffer  # the latest copies, end to end

    def copy_of(self, pieces: list[Tensor]) -> list[Tensor]:
        sizes = [piece.numel() for piece in pieces]
        self.in_use = self._buffer[: sum(sizes)]
        copies = list(self.in_use.split_with_sizes(sizes))
        torch._foreach_copy_(copies, pieces)
        return copies


def refresh_master(master: Tensor, param: Tensor, rounded: Tensor | None = None) -> None:
    """Take over each weight that is no longer its master, rounded: it was loaded or edited.

    Values are compared because an edit through ``.data`` leaves no other trace.
    """
    if rounded is None:
        rounded = master.to(param.dtype)
    if not (param.is_cpu and is_plain(param) and _same_bits(rounded, param)):
        master.copy_(torch.where(rounded == param, master, param))


def _same_bits(first: Tensor, second: Tensor) -> bool:
    # torch.equal takes one element at a time, so it is given elements as wide as possible.
    if all(
        tensor.is_contiguous()
        and not tensor.is_neg()
        and (tensor.numel() | int(tensor.storage_offset())) % 4 == 0
        for tensor in (first, second)
    ):
        first, second = first.view(-1).view(torch.int64), second.view(-1).view(torch.int64)
    return torch.equal(first, second)
