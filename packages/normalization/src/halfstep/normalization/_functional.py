"""The public functions: they check their arguments and call the op."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.amp_modes import outside_function_mode
from halfstep.core.checks import check_float, check_number
from halfstep.core.op import is_exporting
from halfstep.normalization._operands import Operands
from halfstep.normalization.op import NORM, checked_operands

_FP32_EPSILON = torch.finfo(torch.float32).eps


@outside_function_mode
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Compute ``(input - mean) / sqrt(variance + eps) * weight + bias`` over the last dimensions.

    The tensors may have any mix of dtypes. Sums are taken in at least fp32, and the output has the
    input's dtype, under autocast too::

        hidden = layer_norm(hidden, 768, weight, bias)
    """
    return _norm(checked_operands(input, normalized_shape, weight, bias, eps, True))


@outside_function_mode
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Compute ``input / sqrt(mean(input ** 2) + eps) * weight`` over the last dimensions.

    Dtypes are as for :func:`layer_norm`. The default ``eps`` is fp32's epsilon.
    """
    eps = _FP32_EPSILON if eps is None else eps
    return _norm(checked_operands(input, normalized_shape, weight, None, eps, False))


@outside_function_mode
def dropout_add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    p: float = 0.0,
    training: bool = True,
) -> Tensor:
    """Compute ``layer_norm(dropout(input, p, training) + residual, ...)`` in one pass.

    The sum is never rounded, and the output has the promoted dtype of ``input`` and ``residual``.
    The mask is not stored: backward draws it again from a seed that came from torch's generator::

        hidden = dropout_add_layer_norm(dense(x), hidden, 768, weight, bias, p=0.1)
    """
    check_float("input", input)
    check_float("residual", residual, input.device, input.shape)
    check_number("p", p, 0, 1)
    p = p if training else 0.0
    if p and is_exporting():  # ONNX lacks the integer ops that draw our own mask
        input, p = F.dropout(input, p), 0.0
    return _norm(checked_operands(input, normalized_shape, weight, bias, eps, True, residual, p))


def _norm(operands: Operands) -> Tensor:
    if operands.width:
        return NORM(operands)
    # There is nothing to normalise. The sum keeps every tensor in the graph.
    input, residual, *affine = operands[:4]
    source = input if residual is None else input + residual
    return source + sum(t.sum().to(source.dtype) for t in affine if t is not None)
