"""The PyTorch backend: torch's fp32 kernels over chunks of rows."""

import torch
from torch import Tensor

from halfstep.core._chunks import row_chunks, sum_dtype
from halfstep.normalization import _dropout
from halfstep.normalization._operands import Gradients, Operands, empty_gradients, empty_outputs


def forward(operands: Operands) -> tuple[Tensor, Tensor]:
    dtype = sum_dtype(*operands[:4])
    width, eps = operands.width, operands.eps
    output, stats = empty_outputs(operands, dtype)
    outputs = output.view(-1, width)
    mean, rstd = stats.unsqueeze(-1)
    weight, bias = _vector(operands.weight, dtype), _vector(operands.bias, dtype)
    for rows in row_chunks(outputs):
        x, _ = _source(operands, rows, dtype)
        if operands.centered:
            y, mean[rows], rstd[rows] = torch.native_layer_norm(x, (width,), weight, bias, eps)
        else:
            mean[rows] = 0
            rstd[rows] = x.square().mean(1, keepdim=True).add_(eps).rsqrt_()
            y = x * rstd[rows]
            if weight is not None:
                y *= weight
        outputs[rows] = y
    return output, stats


def backward(
    operands: Operands, stats: Tensor, grad: Tensor, weight_grad: bool, bias_grad: bool
) -> Gradients:
    dtype, width = stats.dtype, operands.width
    result = empty_gradients(operands, weight_grad, bias_grad)
    grads = grad.view(-1, width)
    mean, rstd = stats.unsqueeze(-1)
    weight = _vector(operands.weight, dtype)
    weight_sum, bias_sum = stats.new_zeros(2, width)
    for rows in row_chunks(grads):
        x, factor = _source(operands, rows, dtype)
        g = grads[rows].to(dtype)
        if operands.centered:
            # Centring first spares torch's formula its cancellation on rows far from zero.
            dx, weight_terms, _ = torch.ops.aten.native_layer_norm_backward.default(
                g,
                x - mean[rows],
                (width,),
                torch.zeros_like(mean[rows]),
                rstd[rows],
                weight,
                None,
                (True, result.weight is not None, False),
            )
        else:
            dx, weight_terms = _rms_backward(g, x, rstd[rows], weight)
        if result.weight is not None:
            weight_sum += weight_terms
        if result.bias is not None:
            bias_sum += g.sum(0)
        if result.residual is not None:
            result.residual.view(-1, width)[rows] = dx
        result.input.view(-1, width)[rows] = dx if factor is None else dx.mul_(factor)
    if result.weight is not None:
        result.weight.view(-1).copy_(weight_sum)
    if result.bias is not None:
        result.bias.view(-1).copy_(bias_sum)
    return result


def _rms_backward(
    g: Tensor, x: Tensor, rstd: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    normalised = x * rstd
    terms = g * normalised
    weight_terms = terms.sum(0)
    if weight is not None:
        g = g * weight
        terms *= weight
    slope = terms.mean(1, keepdim=True)
    return torch.addcmul(g, normalised, slope, value=-1).mul_(rstd), weight_terms


def _source(operands: Operands, rows: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """dropout(input) + residual, which may be the caller's memory, and dropout's factor."""
    width = operands.width
    x = operands.input.view(-1, width)[rows].to(dtype)
    if operands.residual is None:
        return x, None
    total = operands.residual.view(-1, width)[rows].to(dtype, copy=True)
    if operands.seed is None:
        return total.add_(x), None
    kept = _dropout.kept(operands.seed, operands.p, rows, width)
    factor = kept.view(torch.uint8).to(dtype).mul_(_dropout.keep_scale(operands.p))
    return total.addcmul_(x, factor), factor


def _vector(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.view(-1).to(dtype)
