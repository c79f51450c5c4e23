"""Sums the gradient of a 16-bit table in fp32, when many lookups read one of its rows.

torch adds them up in 16 bits, where a sum stops growing after a few hundred terms. A hook hands it
each row's whole sum at one of the lookups, and zeros at the others. The graph stays as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.core.tensors import HALF_DTYPES

Function = Callable[..., Tensor]


def _embedding(func: Function, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _with_fp32_sums(func(input, weight, *args, **kwargs), weight, input)


def _index(func: Function, table: Tensor, index: Any) -> Tensor:
    return _with_fp32_sums(func(table, index), table, index)


def _index_select(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    rows = func(input, *args, **kwargs)
    given = dict(zip(("dim", "index"), args, strict=False)) | kwargs
    return _with_fp32_sums(rows, input, given["index"]) if given["dim"] == 0 else rows


def _with_fp32_sums(rows: Tensor, table: Tensor, index: Any) -> Tensor:
    if (
        type(table) is nn.Parameter
        and table.dtype in HALF_DTYPES
        and type(index) is Tensor
        and index.dtype in (torch.int64, torch.int32)
        and not torch.compiler.is_compiling()  # compiled code sums in fp32 by itself
        and index.numel() > 1
        and not index.is_nested
        and (node := rows.grad_fn) is not None
    ):
        node.register_prehook(functools.partial(_sum_repeats, index, len(table)))
    return rows


def _sum_repeats(index: Tensor, table_rows: int, grads: tuple[Any, ...]) -> tuple[Tensor] | None:
    (grad,) = grads
    if grad is None or not grad.numel():
        return None
    index = index.reshape(-1).to(grad.device, torch.int64) % table_rows
    places = torch.arange(len(index), device=index.device)
    chosen = places.new_zeros(table_rows).scatter(0, index, places)[index]
    wide = grad.reshape(len(index), -1).float()
    # Unlike index_add, this repeats bit for bit on a GPU.
    sums = torch.ops.aten.embedding_dense_backward(wide, chosen, len(index), -1, False)
    return (sums.to(grad.dtype).view(grad.shape),)


LOOKUPS: dict[Any, Function] = {
    F.embedding: _embedding,
    Tensor.__getitem__: _index,
    Tensor.index_select: _index_select,
    torch.index_select: _index_select,
}
