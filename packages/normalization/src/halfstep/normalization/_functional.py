"""The public functions: they check their arguments and hand over."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.core.amp_modes import outside_function_mode
from halfstep.core.checks import check_float, check_number
from halfstep.core.tensors import in_memory
from halfstep.normalization import _autograd
from halfstep.normalization._dropout import draw_seed
from halfstep.normalization._operands import Operands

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
    return _norm(input, None, normalized_shape, weight, bias, eps, 0.0, True)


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
    return _norm(input, None, normalized_shape, weight, None, eps, 0.0, False)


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
    return _norm(input, residual, normalized_shape, weight, bias, eps, p if training else 0.0, True)


def _norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    p: float,
    centered: bool,
) -> Tensor:
    check_float("input", input)
    shape = _check_shape(normalized_shape, input)
    check_number("eps", eps, 0)
    device = input.device
    if weight is not None:
        check_float("weight", weight, device, shape)
        weight = in_memory(weight)
    if bias is not None:
        check_float("bias", bias, device, shape)
        bias = in_memory(bias)
    if residual is not None:
        residual = in_memory(residual)

    width = math.prod(shape)
    if width == 0:  # nothing to normalise; the sum keeps every tensor in the graph
        source = input if residual is None else input + residual
        return source + sum(t.sum().to(source.dtype) for t in (weight, bias) if t is not None)
    seed = draw_seed(device) if p > 0 else None
    return _autograd.norm(
        Operands(in_memory(input), residual, weight, bias, seed, width, eps, p, centered)
    )


def _check_shape(normalized_shape: int | Sequence[int], input: Tensor) -> tuple[int, ...]:
    shape: tuple[int, ...]
    if isinstance(normalized_shape, (tuple, list)):
        shape = tuple(normalized_shape)
    elif hasattr(normalized_shape, "__index__"):
        shape = (normalized_shape,)  # type: ignore[assignment]
    else:
        raise TypeError(
            "normalized_shape must be an int, or a tuple or list of them, "
            f"got {type(normalized_shape).__name__}"
        )
    trailing = input.shape[-len(shape) :]
    if not shape or trailing != shape:
        raise ValueError(
            f"normalized_shape {shape} is not the end of input's shape {tuple(input.shape)}"
        )
    return trailing
