"""The PyTorch backend: torch's fp32 kernels over chunks of rows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.core.chunks import row_chunks
from halfstep.core.dropout import keep_rule, kept
from halfstep.core.tensors import sum_dtype
from halfstep.normalization._operands import Gradients, Operands, empty_gradients, empty_outputs

_LARGE_MEAN = 4  # a mean this far from zero costs two bits


def forward(operands: Operands) -> tuple[Tensor, Tensor]:
    dtype = sum_dtype(*operands[:4])
    width, eps = operands.width, operands.eps
    weight, bias = _vector(operands.weight, dtype), _vector(operands.bias, dtype)
    if _torch_widens(operands):
        x = operands.input.view(-1, width)
        y, *moments = _layer_norm(x, weight, bias, eps)
        return _reshaped(y, operands.input), torch.stack(moments).view(2, -1)

    output, stats = empty_outputs(operands, dtype)
    outputs = output.view(-1, width)
    mean, rstd = stats.unsqueeze(-1)
    for rows, x, _, spare in _chunks(operands, dtype):
        if operands.centered:
            x, mean[rows], rstd[rows] = _layer_norm(x, weight, bias, eps)
        else:
            mean[rows] = 0
            rstd[rows] = torch.square(x, out=spare).mean(1, keepdim=True).add_(eps).rsqrt_()
            x *= rstd[rows]
            if weight is not None:
                x *= weight
        outputs[rows] = x
    return output, stats


infer = forward


def _layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """torch's layer norm, corrected for rows with a large mean, on which it loses precision."""
    if x.device.type != "cpu":  # on a GPU, looking for such rows would make the host wait
        return _shifted_layer_norm(x, weight, bias, eps)
    y, mean, rstd = torch.native_layer_norm(x, x.shape[1:], weight, bias, eps)
    if len(rows := _rows_with_large_mean(mean, rstd)):
        redone, mean[rows], rstd[rows] = _shifted_layer_norm(x[rows], weight, bias, eps)
        y[rows] = redone.to(y.dtype)
    return y, mean, rstd


def _shifted_layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Subtract each row's first element first: that moves it near zero, and changes no result."""
    first = x[:, :1].to(sum_dtype(x))
    y, rest, rstd = torch.native_layer_norm(x - first, x.shape[1:], weight, bias, eps)
    return y, first + rest, rstd


def _rows_with_large_mean(mean: Tensor, rstd: Tensor) -> Tensor:
    return ((mean * rstd).abs_() > _LARGE_MEAN).nonzero()[:, 0]


def backward(operands: Operands, saved: Any, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
    (stats,) = saved
    dtype, width = stats.dtype, operands.width
    grads = grad.view(-1, width)
    mean, rstd = stats.unsqueeze(-1)
    weight = _vector(operands.weight, dtype)
    # torch's 16-bit kernel is right for the input, but sums the weight's gradient in 16 bits.
    direct = _torch_widens(operands) and not len(_rows_with_large_mean(mean, rstd))
    result = empty_gradients(operands, wanted)
    weight_grad, bias_grad = result.weight is not None, result.bias is not None
    if direct:
        arguments = (grads, operands.input.view(-1, width), (width,), mean, rstd)
        dx = _layer_backward(*arguments, weight, None, (True, False, False))[0]
        result = result._replace(input=_reshaped(dx, operands.input))
        if not (weight_grad or bias_grad):
            return result

    weight_sum, bias_sum = stats.new_zeros(2, width)
    for rows, x, factor, spare in _chunks(operands, dtype):
        g = spare.copy_(grads[rows])
        if bias_grad:
            bias_sum += g.sum(0)
        if operands.centered:
            # Subtract the mean first, or torch's formula loses precision on rows with a large mean.
            arguments = (g, x.sub_(mean[rows]), (width,), torch.zeros_like(mean[rows]), rstd[rows])
            dx, terms, _ = _layer_backward(
                *arguments, weight, None, (not direct, weight_grad, False)
            )
        else:
            dx, terms = _rms_backward(g, x, rstd[rows], weight)
        if weight_grad:
            weight_sum += terms
        if result.own_residual is not None:
            result.own_residual.view(-1, width)[rows] = dx
        if not direct:
            result.input.view(-1, width)[rows] = dx if factor is None else dx.mul_(factor)
    if result.weight is not None:
        result.weight.view(-1).copy_(weight_sum)
    if result.bias is not None:
        result.bias.view(-1).copy_(bias_sum)
    return result


_layer_backward = torch.ops.aten.native_layer_norm_backward.default


def _rms_backward(
    g: Tensor, x: Tensor, rstd: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    terms = g * x.mul_(rstd)
    weight_terms = terms.sum(0)
    if weight is not None:
        g *= weight
        terms *= weight
    return g.sub_(x.mul_(terms.mean(1, keepdim=True))).mul_(rstd), weight_terms


class _Chunk(NamedTuple):
    """A chunk of rows. Its tensors are scratch memory, which the next chunk overwrites."""

    rows: slice
    source: Tensor  # dropout(input) + residual
    factor: Tensor | None  # what dropout multiplies by
    spare: Tensor


def _chunks(operands: Operands, dtype: torch.dtype) -> Iterator[_Chunk]:
    input, residual, _, _, seed, width, _, p, _ = operands
    inputs = input.view(-1, width)
    if not (chunks := row_chunks(inputs)):
        return
    scratch = inputs.new_empty((2 + (seed is not None), chunks[0].stop, width), dtype=dtype)
    for rows in chunks:
        source, spare, *room = scratch[:, : rows.stop - rows.start]
        source.copy_(inputs[rows])
        factor = None
        if seed is not None:
            factor = room[0].copy_(kept(seed, p, rows, width))
            source *= factor.mul_(keep_rule(p)[1])
        if residual is not None:
            source += spare.copy_(residual.view(-1, width)[rows])
        yield _Chunk(rows, source, factor, spare)


def _torch_widens(operands: Operands) -> bool:
    """Whether torch's CPU layer norm can take these 16-bit rows, and upcast them itself."""
    input = operands.input
    plain = operands.centered and operands.residual is None and operands.weight is not None
    narrow = input.itemsize == 2 and sum_dtype(*operands[:4]) == torch.float32
    return plain and narrow and input.is_cpu and input.numel() > 0


def _reshaped(matrix: Tensor, like: Tensor) -> Tensor:
    """Reshape without a view: autograd forbids modifying a view that a Function returns."""
    return matrix.resize_(like.shape)


def _vector(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.view(-1).to(dtype)
