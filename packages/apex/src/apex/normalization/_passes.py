"""The two passes of halfstep's norms, with the row statistics in the caller's hands."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.core.checks import check_float
from halfstep.core.tensors import sum_dtype
from halfstep.normalization.op import NORM, Operands, Shape, checked_operands


class Norm(NamedTuple):
    """Everything about a norm except its input."""

    shape: Shape
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centered: bool = True  # False for RMS norm


@torch.no_grad()
def forward(input: Tensor, norm: Norm) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's mean and reciprocal deviation."""
    output, stats = NORM.run_forward(_operands(input, norm))
    return output, stats[0], stats[1]


@torch.no_grad()
def backward(
    grad: Tensor, mean: Tensor | None, invvar: Tensor, saved: Tensor, norm: Norm, is_output: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of input, weight and bias. ``saved`` is forward's input, or its output."""
    operands = _operands(saved, norm)
    check_float("dout", grad, saved.device, saved.shape)
    check_float("invvar", invvar, saved.device, (operands.rows,))
    if is_output:
        operands = operands._replace(input=_centered_input(operands, invvar))
        mean = torch.zeros_like(invvar)
    if mean is None:
        raise ValueError("mean may be None only with memory_efficient=True")
    check_float("mean", mean, saved.device, (operands.rows,))
    stats = torch.stack([mean, invvar]).to(sum_dtype(*operands[:4]))
    wanted = (True, False, True, True)
    grads = NORM.run_backward(operands, [stats], grad.to(operands.output_dtype), wanted)
    return grads[0].to(saved.dtype), grads[2], grads[3]


def _operands(input: Tensor, norm: Norm) -> Operands:
    operands = checked_operands(input, *norm)
    if not operands.width:
        raise ValueError(f"normalized_shape {norm.shape} has no elements")
    return operands


def _centered_input(operands: Operands, invvar: Tensor) -> Tensor:
    """Undo the norm whose output ``operands.input`` is. Under a zero weight nothing is left."""
    rows = operands.input.view(-1, operands.width).to(sum_dtype(*operands[:4]))
    if operands.bias is not None:
        rows = rows - operands.bias.view(-1)
    if operands.weight is not None:
        weight = operands.weight.view(-1)
        rows = rows / weight.where(weight != 0, math.inf)
    return (rows / invvar[:, None]).view(operands.input.shape)
