"""The one op behind all the norms, and the checks of its operands."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.backends import Backends, probe_values
from halfstep.core.checks import check_float, check_number
from halfstep.core.dropout import draw_seed, keep_rule, kept
from halfstep.core.op import Tensors, define_op
from halfstep.core.tensors import in_memory, sum_dtype
from halfstep.normalization import _cuda, _simd, _torch
from halfstep.normalization._operands import Operands, empty_gradients, empty_outputs

__all__ = ["NORM", "Operands", "Shape", "checked_operands"]

Shape = int | Sequence[int]


def checked_operands(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    residual: Tensor | None = None,
    p: float = 0.0,
) -> Operands:
    """Check the arguments. The caller checks ``residual``, ``p``, and that ``width`` is not 0."""
    check_float("input", input)
    shape = _check_shape(normalized_shape, input)
    check_number("eps", eps, 0)
    device, width = input.device, math.prod(shape)
    if weight is not None:
        check_float("weight", weight, device, shape)
        weight = in_memory(weight)
    if bias is not None:
        check_float("bias", bias, device, shape)
        bias = in_memory(bias)
    if residual is not None:
        residual = in_memory(residual)
    seed = draw_seed(device) if p > 0 and width else None
    return Operands(in_memory(input), residual, weight, bias, seed, width, eps, p, centered)


def _check_shape(normalized_shape: Shape, input: Tensor) -> tuple[int, ...]:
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


def _composite(operands: Operands) -> Tensor:
    input, residual, weight, bias, seed, width, eps, p, centered = operands
    if is_traced := isinstance(width, Tensor):  # by the JIT tracer; ONNX needs a constant
        width = int(width)
    dtype = sum_dtype(input, residual, weight, bias)
    x = input.to(dtype)
    if seed is not None:
        x = x * kept(seed, p, slice(0, operands.rows), width).reshape(x.shape) * keep_rule(p)[1]
    if residual is not None:
        x = x + residual.to(dtype)

    # Leading dimensions stay as they are: a DTensor may be sharded along them.
    first = x.dim() - 1
    while x.shape[first:].numel() != width:
        first -= 1
    x = x.flatten(first)
    weight, bias = (None if t is None else t.flatten().to(dtype) for t in (weight, bias))
    if centered:
        # The norm ignores a shift, and torch's kernels lose precision on rows with a large mean.
        y = F.layer_norm(x - x.detach()[..., :1], (width,), weight, bias, eps)
    elif is_traced:  # the older ONNX exporter has no rms_norm
        y = x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt()
        y = y if weight is None else y * weight
    else:
        y = F.rms_norm(x, (width,), weight, eps)
    return y.reshape(input.shape).to(operands.output_dtype)


def _probe(backend: Any, like: Operands) -> Tensors:
    def values(seed: int, tensor: Tensor | None, *shape: int) -> Any:
        if tensor is None:
            return None
        return probe_values(*shape, seed=seed, device=tensor.device, dtype=tensor.dtype)

    rows, width = 5, 1048  # spans warps, and leaves the last slot partly empty
    operands = like._replace(
        input=values(0, like.input, rows, width),
        residual=values(1, like.residual, rows, width),
        weight=values(2, like.weight, width),
        bias=values(3, like.bias, width),
        seed=None if like.seed is None else torch.full_like(like.seed, 0x123456789ABCDEF),
        width=width,
        eps=1e-5,
        p=0.0 if like.seed is None else 0.25,
    )
    output, stats = backend.forward(operands)
    grad = values(4, output, rows, width)
    return [output, stats, *backend.backward(operands, [stats], grad, [True] * 4)]


NORM = define_op(
    name="norm",
    operands=Operands,
    differentiable=4,
    backends=Backends("normalization", torch=_torch, cuda=_cuda, simd=_simd),
    composite=_composite,
    empty_outputs=lambda operands: empty_outputs(operands, sum_dtype(*operands[:4])),
    empty_gradients=empty_gradients,
    saved_count=1,  # two floats for each row; the dropout mask is drawn again
    probe=_probe,
    infer="infer",
)
