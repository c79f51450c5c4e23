"""What every backend is given and returns."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Operands(NamedTuple):
    """One checked call: norm(dropout(input) + residual) * weight + bias. Tensors are contiguous."""

    input: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    seed: Tensor | None  # one int64 on the input's device; None without dropout
    width: int  # elements per row, at least 1
    eps: float
    p: float
    centered: bool  # False for RMS norm

    @property
    def rows(self) -> int:
        return self.input.numel() // self.width

    @property
    def output_dtype(self) -> torch.dtype:
        if self.residual is None or self.residual.dtype == self.input.dtype:
            return self.input.dtype
        return torch.promote_types(self.input.dtype, self.residual.dtype)


class Gradients(NamedTuple):
    """In the order of ``Operands``."""

    input: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None

    @property
    def own_residual(self) -> Tensor | None:
        return None if self.residual is self.input else self.residual


def empty_output(operands: Operands) -> Tensor:
    if operands.residual is None:  # passing a dtype takes longer
        return torch.empty_like(operands.input)
    return torch.empty_like(operands.input, dtype=operands.output_dtype)


def empty_outputs(operands: Operands, stats_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The output, and the stats: the rows' means, then their reciprocal standard deviations."""
    return empty_output(operands), operands.input.new_empty(2, operands.rows, dtype=stats_dtype)


def empty_gradients(operands: Operands, wanted: Sequence[bool]) -> Gradients:
    """Allocate the gradients. Input and residual share one, unless dropout or dtypes differ."""
    input, residual, weight, bias = operands[:4]
    grad_input = torch.empty_like(input)
    if residual is not None:
        differs = operands.seed is not None or residual.dtype != input.dtype
        residual = torch.empty_like(residual) if differs else grad_input
    weight = torch.empty_like(weight) if weight is not None and wanted[2] else None
    bias = torch.empty_like(bias) if bias is not None and wanted[3] else None
    return Gradients(grad_input, residual, weight, bias)
