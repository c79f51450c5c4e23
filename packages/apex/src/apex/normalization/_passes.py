"""The two passes of halfstep's norms, with the row statistics in the caller's hands."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.core.checks import check_float, check_number
from halfstep.core.tensors import in_memory, sum_dtype
from halfstep.normalization._backends import BACKENDS, choose
from halfstep.normalization._functional import _check_shape
from halfstep.normalization._operands import Operands

Shape = int | Sequence[int]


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
    operands = _operands(input, norm)
    backend = choose(operands)
    output, stats = BACKENDS.run(backend, lambda module: module.forward(operands))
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
    arguments = (operands, stats, in_memory(grad.to(operands.output_dtype)), True, True)
    result = BACKENDS.run(choose(operands), lambda module: module.backward(*arguments))
    return result.input.to(saved.dtype), result.weight, result.bias


def _operands(input: Tensor, norm: Norm) -> Operands:
    check_float("input", input)
    shape = _check_shape(norm.shape, input)
    check_number("eps", norm.eps, 0)
    if 0 in shape:
        raise ValueError(f"normalized_shape {tuple(shape)} has no elements")
    for name, tensor in (("weight", norm.weight), ("bias", norm.bias)):
        if tensor is not None:
            check_float(name, tensor, input.device, shape)
    weight, bias = (None if t is None else in_memory(t) for t in (norm.weight, norm.bias))
    width = math.prod(shape)
    return Operands(in_memory(input), None, weight, bias, None, width, norm.eps, 0.0, norm.centered)


def _centered_input(operands: Operands, invvar: Tensor) -> Tensor:
    """Undo the norm whose output ``operands.input`` is. Under a zero weight nothing is left."""
    rows = operands.input.view(-1, operands.width).to(sum_dtype(*operands[:4]))
    if operands.bias is not None:
        rows = rows - operands.bias.view(-1)
    if operands.weight is not None:
        weight = operands.weight.view(-1)
        rows = rows / weight.where(weight != 0, math.inf)
    return (rows / invvar[:, None]).view(operands.input.shape)
