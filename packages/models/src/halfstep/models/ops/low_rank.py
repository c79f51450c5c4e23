"""The products of a low-rank adapter, on some columns of a contiguous matrix, outside autograd.

A weight is [rank, width], and ``low`` is [rows, rank]. Dropout is on the wide side.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep import backend_for
from halfstep.core.cpu import half_matmul
from halfstep.core.dropout import keep_rule
from halfstep.core.tensors import HALF_DTYPES
from halfstep.models.ops import LIBRARY
from halfstep.models.ops.add import plan_add
from halfstep.models.ops.masks import masks_for
from halfstep.models.ops.product import Products, products_for

__all__ = ["LowRank", "low_rank_for"]

_ROWS_A_PART, _MOST_PARTS = 128, 16  # of a gradient's sum, which the threads share


class LowRank:
    """torch's products, for matrices like ``like``. Autocast must not change their ``dtype``."""

    def __init__(self, like: Tensor, columns: slice, p: float, dtype: torch.dtype) -> None:
        self.dtype, self._start, self._width = dtype, columns.start, columns.stop - columns.start
        self._is_whole, self._is_cast = self._width == like.shape[1], like.dtype != dtype
        self._products = Products(dtype, False) if like.is_cpu else products_for(like.to(dtype))
        with torch.inference_mode(False):
            self._unread = like.new_zeros((), dtype=dtype)
        self._drop: Any = None
        self._drop_and_add: Any = None
        if p:
            self._drop = plan_add(like, None, dtype, p, masks_for(like))
            self._drop_and_add = plan_add(like.to(dtype), like, like.dtype, p, masks_for(like))

    def weights(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Each adapter's [rank, inputs] and [outputs, rank] matrices, as the products take them."""
        weights = [*parameters]
        if weights[0].dtype is not self.dtype:
            weights = [torch.empty_like(each, dtype=self.dtype) for each in parameters]
            torch._foreach_copy_(weights, [*parameters])
        return weights

    def project(
        self, matrix: Tensor, seed: Any, weight: Tensor, scale: float, is_up: bool
    ) -> Tensor:
        """``scale * dropout(columns) @ weight.T``. If it ``is_up``, it is stored transposed."""
        wide, weight = self._wide(matrix, seed), weight if is_up else weight.T
        if scale == 1:
            return torch.mm(wide, weight)
        return torch.addmm(self._unread, wide, weight, beta=0, alpha=scale)

    def add(self, matrix: Tensor, seed: Any, weight: Tensor, low: Tensor, is_up: bool) -> Tensor:
        """The matrix with ``dropout(low @ weight)`` added to the columns, maybe in place."""
        weight = weight.T if is_up else weight
        if self._drop:
            return self._drop_and_add(torch.mm(low, weight), matrix, seed)  # type: ignore[no-any-return]
        columns = matrix if self._is_whole else matrix.narrow(1, self._start, self._width)
        if self._is_cast:
            columns.add_(torch.mm(low, weight))
        else:
            columns.addmm_(low, weight)
        return matrix

    def gradient(
        self, matrix: Tensor, seed: Any, low: Tensor, dtype: torch.dtype, is_up: bool
    ) -> Tensor:
        """``low.T @ dropout(columns)``, laid out as the parameter, which has this ``dtype``."""
        wide, product = self._wide(matrix, seed), self._products.weight_gradient
        return product(wide, low, dtype) if is_up else product(low, wide, dtype)

    def _wide(self, matrix: Tensor, seed: Any) -> Tensor:
        if self._drop:
            return self._drop(matrix, None, seed)  # type: ignore[no-any-return]
        columns = matrix if self._is_whole else matrix.narrow(1, self._start, self._width)
        return columns.to(self.dtype) if self._is_cast else columns


class _SimdLowRank(LowRank):
    """A general product would spend most of its time copying the wide side into panels."""

    def __init__(self, like: Tensor, columns: slice, p: float) -> None:
        self.dtype, self._width = torch.float32, columns.stop - columns.start
        self._place, self._rule = (like.shape[1], columns.start, self._width), keep_rule(p)

    def project(
        self, matrix: Tensor, seed: Any, weight: Tensor, scale: float, is_up: bool
    ) -> Tensor:
        weight = weight.T.contiguous() if is_up else weight
        low = weight.new_empty(len(matrix), len(weight))
        LIBRARY.call(
            "low_rank_project", matrix, *self._place, seed, *self._rule, weight, scale, low
        )
        return low

    def add(self, matrix: Tensor, seed: Any, weight: Tensor, low: Tensor, is_up: bool) -> Tensor:
        weight = weight.T.contiguous() if is_up else weight
        LIBRARY.call("low_rank_add", matrix, *self._place, seed, *self._rule, weight, low)
        return matrix

    def gradient(
        self, matrix: Tensor, seed: Any, low: Tensor, dtype: torch.dtype, is_up: bool
    ) -> Tensor:
        parts = min(-(-len(matrix) // _ROWS_A_PART), _MOST_PARTS)
        sums = low.new_zeros(parts, low.shape[1], self._width)
        LIBRARY.call("low_rank_gradient", matrix, *self._place, seed, *self._rule, low, sums)
        return sums.sum(0).T.contiguous() if is_up else sums.sum(0)


def low_rank_for(like: Tensor, columns: slice, p: float, dtype: torch.dtype) -> LowRank:
    """For products in ``dtype``, or in fp32 where that is quicker. Dropout needs whole rows."""
    if like.is_cpu and torch.float64 not in (dtype, like.dtype):
        if backend_for(like) == "simd":
            return _SimdLowRank(like, columns, p)
        if dtype in HALF_DTYPES and not half_matmul.has_matrix_hardware(dtype):
            dtype = torch.float32
    return LowRank(like, columns, p, dtype)
