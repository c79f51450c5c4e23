"""What every backend is given and returns."""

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
        if self.residual is None:
            return self.input.dtype
        return torch.promote_types(self.input.dtype, self.residual.dtype)

    @property
    def residual_has_own_grad(self) -> bool:
        """Otherwise the input's gradient is the residual's too."""
        return self.residual is not None and (
            self.seed is not None or self.residual.dtype != self.input.dtype
        )


class Gradients(NamedTuple):
    """In the order of ``Operands``."""

    input: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def empty_outputs(operands: Operands, stats_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The output, and the stats: the rows' means, then their reciprocal deviations."""
    input = operands.input
    return (
        torch.empty_like(input, dtype=operands.output_dtype),
        input.new_empty((2, operands.rows), dtype=stats_dtype),
    )


def empty_gradients(operands: Operands, weight_grad: bool, bias_grad: bool) -> Gradients:
    def like(tensor: Tensor | None, wanted: bool) -> Tensor | None:
        return torch.empty_like(tensor) if wanted and tensor is not None else None

    return Gradients(
        torch.empty_like(operands.input),
        like(operands.residual, operands.residual_has_own_grad),
        like(operands.weight, weight_grad),
        like(operands.bias, bias_grad),
    )
