"""A bias that depends on the distance alone: from its table to a matrix, and back."""

import torch.nn.functional as F
from torch import Tensor


def entries(table: Tensor, queries: range, keys: range) -> Tensor:
    """The part of a table that these positions use, as a view. Its middle is distance 0."""
    first = table.shape[1] // 2 + keys.start - queries[-1]
    return table.narrow(1, first, len(queries) + len(keys) - 1)


def spread(entries: Tensor, keys: int) -> Tensor:
    """[heads, queries, keys], with an entry on each diagonal."""
    return entries.unfold(1, keys, 1).flip(1)


def sum_diagonals(grad: Tensor) -> Tensor:
    """The backward of ``spread``. Each sum has a fixed order, also on a GPU."""
    _, queries, keys = grad.shape
    width = queries + keys - 1
    # Each row is read from one place further on, so a diagonal becomes a column.
    padded = F.pad(grad, (queries - 1, 0, 0, 1)).reshape(-1, (queries + 1) * width)
    return padded.unfold(1, width, width + 1).sum(1)
