"""The table of a ``biased`` attention, from an embedding of buckets of distances."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.core.tensors import sum_dtype


def bias_table(
    embedding: Any, hidden: Tensor, bucket_of: Callable[..., Tensor], *settings: Any
) -> Tensor:
    """``bucket_of(distances, *settings)`` is the model's own function."""
    bias: Tensor = embedding(_buckets(bucket_of, hidden.shape[1], hidden.device, *settings))
    with outside_modes():
        return bias.T.contiguous().to(sum_dtype(hidden))


@functools.lru_cache(256)
def _buckets(
    bucket_of: Callable[..., Tensor], length: int, device: torch.device, *settings: Any
) -> Tensor:
    """The bucket of each distance from a query to a key, from the most negative."""
    with outside_modes(), torch.inference_mode(False):
        return bucket_of(torch.arange(1 - length, length, device=device), *settings)
