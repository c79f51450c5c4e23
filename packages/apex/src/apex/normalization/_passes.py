"""A norm's forward and backward as Apex has them: the caller keeps the row statistics."""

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
    is_mixed: bool = False  # whether the output has the weight's dtype, not the input's


@torch.no_grad()
def forward(input: Tensor, norm: Norm) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's mean and reciprocal standard deviation."""
    if norm.is_mixed and norm.weight is not None:
        plain = norm._replace(is_mixed=False)
        output, mean, invvar = forward(at_least_as_wide(input, norm.weight), plain)
        return output.to(norm.weight.dtype), mean, invvar
    output, stats = NORM.run(_operands(input, norm))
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
    if is_output or not norm.centered:
        mean = torch.zeros_like(invvar)
    if mean is None:
        raise ValueError("mean may be None only with memory_efficient=True")
    check_float("mean", mean, saved.device, (operands.rows,))
    stats = torch.stack([mean, invvar]).to(sum_dtype(*operands[:4]))
    wanted = (True, False, True, True)
    grads = NORM.run(operands, [stats], grad.to(operands.output_dtype), wanted)
    return grads[0].to(saved.dtype), grads[2], grads[3]


def at_least_as_wide(input: Tensor, weight: Tensor) -> Tensor:
    """Upcast the input to at least the weight's dtype, since the output has the input's."""
    if not input.is_floating_point():
        return input  # for the norm to refuse
    return input.to(torch.promote_types(input.dtype, weight.dtype))


def _operands(input: Tensor, norm: Norm) -> Operands:
    operands = checked_operands(input, *norm[:5])
    if not operands.width:
        raise ValueError(f"normalized_shape {norm.shape} has no elements")
    return operands


def _centered_input(operands: Operands, invvar: Tensor) -> Tensor:
    """Recover a norm's input from its output, ``operands.input``, where the weight is not 0."""
    rows = operands.input.view(-1, operands.width).to(sum_dtype(*operands[:4]))
    if operands.bias is not None:
        rows = rows - operands.bias.view(-1)
    if operands.weight is not None:
        weight = operands.weight.view(-1)
        rows = rows / weight.where(weight != 0, math.inf)
    return (rows / invvar[:, None]).view(operands.input.shape)
