"""A linear layer's three matrix products, each on the quickest route, outside autograd.

Several layers that read one input count as one, whose weights are stacked.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep import backend_for
from halfstep.core import half_matmul
from halfstep.core.cpu_matmul import prefers_onednn
from halfstep.core.tensors import HALF_DTYPES, in_memory
from halfstep.models._ops import LIBRARY


class Stacked(NamedTuple):
    """One piece each, unless the SIMD kernel is to read the layers' own."""

    weights: Sequence[Tensor]
    biases: Sequence[Tensor]  # empty if the layers have none


def product_dtype(input: Tensor) -> torch.dtype:
    """What a linear layer computes in."""
    kind = input.device.type
    is_cast = torch.is_autocast_enabled(kind) and input.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else input.dtype


def best_row_multiple(weight: Tensor) -> int:
    """What the input's rows should be a multiple of, for products with weights like this one.

    oneDNN generates code for each new count of rows, which takes a BERT-base step about 30 ms, and
    its code for some odd counts is a fifth slower.
    """
    dtype = product_dtype(weight)
    is_onednn = weight.is_cpu and dtype in HALF_DTYPES and half_matmul.has_matrix_hardware(dtype)
    return 16 if is_onednn else 1


def stack(weights: Sequence[Tensor], biases: Sequence[Tensor], dtype: torch.dtype) -> Stacked:
    if len(weights) == 1 or _takes_kernel(weights[0], dtype):
        return Stacked(*([in_memory(t.to(dtype)) for t in some] for some in (weights, biases)))
    # One copy serves both, and the weights stay aligned by coming first.
    joined = torch.cat([tensor.reshape(-1) for tensor in (*weights, *biases)]).to(dtype)
    size = sum(map(Tensor.numel, weights))
    return Stacked([joined[:size].view(-1, weights[0].shape[1])], [joined[size:]] if biases else [])


def output_of(input: Tensor, layer: Stacked) -> Tensor:
    """``input @ weight.T + bias``."""
    if _takes_kernel(input, input.dtype):
        output = input.new_empty(input.shape[0], sum(weight.shape[0] for weight in layer.weights))
        return _on_kernel([input], False, layer.weights, True, layer.biases, output, input.shape[1])
    bias = _joined(layer.biases) if layer.biases else None
    return _on_torch(input, _joined(layer.weights).t(), bias)


def input_gradient(grad: Tensor, weights: Sequence[Tensor], total: Tensor | None = None) -> Tensor:
    """``grad @ weight``. Given a ``total``, it adds to that in place."""
    if total is not None and total.dtype != grad.dtype:
        return total.add_(input_gradient(grad, weights))
    if _takes_kernel(grad, grad.dtype):
        out = grad.new_empty(grad.shape[0], weights[0].shape[1]) if total is None else total
        return _on_kernel([grad], False, weights, False, [], out, grad.shape[1], total is not None)
    return _on_torch(grad, _joined(weights), total, total)


def weight_gradient(grad: Tensor, input: Tensor) -> Tensor:
    """``grad.T @ input``."""
    if _takes_kernel(grad, grad.dtype):
        out = grad.new_empty(grad.shape[1], input.shape[1])
        return _on_kernel([grad], True, [input], False, [], out, grad.shape[0])
    return _on_torch(grad.t(), input)


def _takes_kernel(tensor: Tensor, dtype: torch.dtype) -> bool:
    return (
        dtype in HALF_DTYPES
        and tensor.is_cpu
        and tensor.numel() > 0
        and sys.platform != "darwin"  # where torch's fp32 products run on a matrix unit
        and backend_for(tensor) == "simd"
        and not half_matmul.has_matrix_hardware(dtype)
    )


def _on_kernel(
    left: Sequence[Tensor],
    left_transposed: bool,
    right: Sequence[Tensor],
    right_transposed: bool,
    biases: Sequence[Tensor],
    out: Tensor,
    depth: int,
    adds: bool = False,
) -> Tensor:
    operands = list(left), left_transposed, list(right), right_transposed, list(biases)
    LIBRARY.call("product", *operands, out, adds, depth, out.shape[1])
    return out


def _on_torch(
    left: Tensor, right: Tensor, addend: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """``addend + left @ right``."""
    (rows, depth), columns = left.shape, right.shape[1]
    if left.is_cpu and left.numel() and right.numel():
        widens = left.dtype in HALF_DTYPES and not half_matmul.has_matrix_hardware(left.dtype)
        if widens or (left.dtype == torch.float32 and prefers_onednn(rows, depth, columns)):
            out = left.new_empty(rows, columns) if out is None else out
            return half_matmul.addmm(addend, left, right, out, 1, 1)
    if out is None and torch.is_autocast_enabled(left.device.type):
        out = left.new_empty(rows, columns)  # autocast leaves a call with `out` alone
    if addend is None:
        return torch.mm(left, right, out=out)
    return torch.addmm(addend, left, right, out=out)


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))
