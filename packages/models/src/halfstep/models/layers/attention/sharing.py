"""Grouped queries for torch's kernels that need a key and a value for every head.

The copies live for one call, and are never saved.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.core.tensors import sum_dtype


def repeated(inputs: Sequence[Tensor], group: int) -> Sequence[Tensor]:
    """Queries, keys and values, each [sequences, heads, slots, head size], with as many heads."""
    if group == 1:
        return inputs
    return inputs[0], *(each.repeat_interleave(group, 1) for each in inputs[1:])


def summed(grads: Sequence[Tensor], group: int) -> Sequence[Tensor]:
    """The backward of ``repeated``, with sums in fp32."""
    if group == 1:
        return grads
    by_group = (torch.unflatten(each, 1, (-1, group)) for each in grads[1:])
    return grads[0], *(each.sum(2, dtype=sum_dtype(each)).to(each.dtype) for each in by_group)
