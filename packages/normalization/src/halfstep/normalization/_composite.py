"""The norms in torch's differentiable ops, for what a custom Function cannot serve."""

import torch.nn.functional as F
from torch import Tensor

from halfstep.core.tensors import sum_dtype
from halfstep.normalization import _dropout
from halfstep.normalization._operands import Operands


def norm(operands: Operands) -> Tensor:
    input, residual, weight, bias, seed, width, eps, p, centered = operands
    dtype = sum_dtype(input, residual, weight, bias)
    x = input.to(dtype)
    if seed is not None:
        kept = _dropout.kept(seed, p, slice(0, operands.rows), width)
        x = x * kept.reshape(x.shape) * _dropout.keep_scale(p)
    if residual is not None:
        x = x + residual.to(dtype)

    # Leading dimensions stay as they are: a DTensor may be sharded along them.
    first = x.dim() - 1
    while x.shape[first:].numel() != width:
        first -= 1
    x = x.flatten(first)
    weight, bias = (None if t is None else t.flatten().to(dtype) for t in (weight, bias))
    if centered:
        # The norm ignores a shift, and torch's kernels lose digits on rows far from zero.
        y = F.layer_norm(x - x.detach()[..., :1], (width,), weight, bias, eps)
    else:
        y = F.rms_norm(x, (width,), weight, eps)
    return y.reshape(input.shape).to(operands.output_dtype)
