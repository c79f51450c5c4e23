"""A linear layer's three matrix products, each on the fastest route, outside autograd.

Several layers that read one input count as one, whose weights are stacked. Autocast must be off, or
set to the operands' dtype.
"""

import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import backend_for
from halfstep.core.cpu import half_matmul
from halfstep.core.cpu.cpu_matmul import prefers_onednn
from halfstep.core.tensors import HALF_DTYPES, without_autocast
from halfstep.models.ops import LIBRARY

# Weights that are larger than this together are multiplied one by one on a GPU. A stacked copy
# would save launches that no longer matter, and double a frozen model's memory.
_MOST_STACKED = 1 << 22


class Stacked(NamedTuple):
    """Concatenated weights and biases; or the layers' own, if the products can read those."""

    weights: Sequence[Tensor]
    biases: Sequence[Tensor]  # empty if the layers have none
    copies: Sequence[Tensor] = ()  # if it is a copy: a view for each weight, then for each bias


def product_dtype(input: Tensor) -> torch.dtype:
    """The dtype that a linear layer computes in, following autocast."""
    kind = input.device.type
    is_cast = torch.is_autocast_enabled(kind) and input.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else input.dtype


def keeping_dtype(like: Tensor) -> contextlib.AbstractContextManager[object]:
    """Turn autocast off if it would change a product of such operands. Backward may be under it."""
    is_kept = product_dtype(like) == like.dtype
    return contextlib.nullcontext() if is_kept else without_autocast(like.device)


def best_row_multiple(weight: Tensor) -> int:
    """What the input's rows should be a multiple of, for products with weights like this one.

    oneDNN generates code for each new count of rows, which takes a BERT-base step about 30 ms, and
    its code for some odd counts is a fifth slower.
    """
    dtype = product_dtype(weight)
    is_onednn = weight.is_cpu and dtype in HALF_DTYPES and half_matmul.has_matrix_hardware(dtype)
    return 16 if is_onednn and not _takes_kernel(weight, dtype) else 1


class Products:
    """torch's own products, as a GPU runs them."""

    # Whether backward should reuse forward's rounded weights, rather than round them again.
    keeps_copies = True

    def __init__(self, dtype: torch.dtype, can_store_fp32: bool) -> None:
        self.dtype = dtype
        self._has_fp32_results = can_store_fp32 and dtype in HALF_DTYPES

    def reads_in_place(self, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> bool:
        """Whether these need no stacking or rounding first."""
        is_apart = len(weights) == 1 or sum(map(Tensor.numel, weights)) > _MOST_STACKED
        return is_apart and {each.dtype for each in (*weights, *biases)} == {self.dtype}

    def output(self, input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
        """``input @ weight.T + bias``."""
        if len(weights) == 1:
            return F.linear(input, *weights, *biases)
        rows = [*map(len, weights)]
        out = input.new_empty(input.shape[0], sum(rows))
        for index, columns in enumerate(out.split_with_sizes(rows, 1)):
            if biases:
                torch.addmm(biases[index], input, weights[index].T, out=columns)
            else:
                torch.mm(input, weights[index].T, out=columns)
        return out

    def transposed_output(self, input: Tensor, weight: Tensor, biases: Sequence[Tensor]) -> Tensor:
        """``input @ weight + bias``."""
        return torch.addmm(biases[0], input, weight) if biases else torch.mm(input, weight)

    def input_gradient(
        self, grad: Tensor, weights: Sequence[Tensor], total: Tensor | None = None
    ) -> Tensor:
        """``grad @ weight``. Given a ``total``, it adds to that in place."""
        pieces = grad.split_with_sizes([*map(len, weights)], 1) if weights[1:] else (grad,)
        for piece, weight in zip(pieces, weights, strict=True):
            total = torch.mm(piece, weight) if total is None else total.addmm_(piece, weight)
        return total  # type: ignore[return-value]

    def weight_gradient(self, grad: Tensor, input: Tensor, dtype: torch.dtype) -> Tensor:
        """``grad.T @ input``. For weights of ``dtype`` fp32 it stays in fp32, if the route can."""
        if self._has_fp32_results and dtype is torch.float32:
            return torch.mm(grad.T, input, out_dtype=dtype)
        return torch.mm(grad.T, input)


class _CpuProducts(Products):
    """torch's products on a CPU, in fp32 where that is quicker."""

    keeps_copies = False  # they would outweigh a small batch's activations, and be out of cache

    def reads_in_place(self, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> bool:
        """A product in fp32 takes fp32 weights as they are. Rounding would only cost two passes."""
        dtypes = {each.dtype for each in (*weights, *biases)}
        is_fp32 = dtypes == {torch.float32} and self._has_fp32_results
        return is_fp32 or (len(weights) == 1 and dtypes == {self.dtype})

    def output(self, input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
        return self._addmm(_joined(biases) if biases else None, input, _joined(weights).t())

    def transposed_output(self, input: Tensor, weight: Tensor, biases: Sequence[Tensor]) -> Tensor:
        return self._addmm(biases[0] if biases else None, input, weight)

    def input_gradient(
        self, grad: Tensor, weights: Sequence[Tensor], total: Tensor | None = None
    ) -> Tensor:
        return self._addmm(total, grad, _joined(weights), total)

    def weight_gradient(self, grad: Tensor, input: Tensor, dtype: torch.dtype) -> Tensor:
        return self._addmm(None, grad.t(), input, self._empty_gradient(grad, input, dtype))

    def _empty_gradient(self, grad: Tensor, input: Tensor, dtype: torch.dtype) -> Tensor:
        is_wide = self._has_fp32_results and dtype is torch.float32
        return grad.new_empty(grad.shape[1], input.shape[1], dtype=dtype if is_wide else self.dtype)

    def _addmm(
        self, addend: Tensor | None, left: Tensor, right: Tensor, out: Tensor | None = None
    ) -> Tensor:
        (rows, depth), columns = left.shape, right.shape[1]
        is_fp32 = self.dtype == torch.float32
        if self._has_fp32_results or (is_fp32 and prefers_onednn(rows, depth, columns)):
            out = left.new_empty(rows, columns) if out is None else out
            return half_matmul.addmm(addend, left, right, out, 1, 1)
        if addend is None:
            return torch.mm(left, right, out=out)
        return torch.addmm(addend, left, right, out=out)


class _SimdProducts(_CpuProducts):
    """The SIMD kernel, which reads separate weights, and rounds fp32 ones as it does so."""

    def reads_in_place(self, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> bool:
        return {each.dtype for each in (*weights, *biases)} in ({self.dtype}, {torch.float32})

    def output(self, input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
        out = input.new_empty(input.shape[0], sum(weight.shape[0] for weight in weights))
        return _on_kernel(input, False, weights, True, biases, out)

    def transposed_output(self, input: Tensor, weight: Tensor, biases: Sequence[Tensor]) -> Tensor:
        out = input.new_empty(input.shape[0], weight.shape[1])
        return _on_kernel(input, False, [weight], False, biases, out)

    def input_gradient(
        self, grad: Tensor, weights: Sequence[Tensor], total: Tensor | None = None
    ) -> Tensor:
        out = grad.new_empty(grad.shape[0], weights[0].shape[1]) if total is None else total
        return _on_kernel(grad, False, weights, False, [], out, adds=total is not None)

    def weight_gradient(self, grad: Tensor, input: Tensor, dtype: torch.dtype) -> Tensor:
        return _on_kernel(grad, True, [input], False, [], self._empty_gradient(grad, input, dtype))


class TransposedProducts(Products):
    """The products of one layer whose weight is [inputs, outputs], as GPT-2's are."""

    def __init__(self, products: Products) -> None:
        self._products, self.dtype = products, products.dtype
        self.keeps_copies = products.keeps_copies

    def reads_in_place(self, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> bool:
        return self._products.reads_in_place(weights, biases)

    def output(self, input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
        return self._products.transposed_output(input, weights[0], biases)

    def input_gradient(
        self, grad: Tensor, weights: Sequence[Tensor], total: Tensor | None = None
    ) -> Tensor:
        own = self._products.output(grad, weights, ())
        return own if total is None else total.add_(own)

    def weight_gradient(self, grad: Tensor, input: Tensor, dtype: torch.dtype) -> Tensor:
        return self._products.weight_gradient(input, grad, dtype)


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))


def _on_kernel(
    left: Tensor,
    left_transposed: bool,
    right: Sequence[Tensor],
    right_transposed: bool,
    biases: Sequence[Tensor],
    out: Tensor,
    adds: bool = False,
) -> Tensor:
    operands = [left], left_transposed, list(right), right_transposed, list(biases)
    depth = left.shape[0 if left_transposed else 1]
    LIBRARY.call("product", *operands, out, adds, depth, out.shape[1], _in_pairs(left.dtype))
    return out


def _in_pairs(dtype: torch.dtype) -> bool:
    """Whether the SIMD kernel has the same instructions for this dtype as oneDNN."""
    return (
        dtype == torch.bfloat16
        and half_matmul.has_matrix_hardware(dtype)
        and half_matmul.has_bf16_vectors_only()
    )


def _widens(dtype: torch.dtype) -> bool:
    return dtype in HALF_DTYPES and not half_matmul.has_matrix_hardware(dtype)


def _takes_kernel(like: Tensor, dtype: torch.dtype) -> bool:
    """For a tensor on a CPU. On macOS, torch's fp32 products run on a matrix unit."""
    is_quicker = (_widens(dtype) or _in_pairs(dtype)) and sys.platform != "darwin"
    return is_quicker and backend_for(like) == "simd"


def products_for(like: Tensor, is_empty: bool = False) -> Products:
    """The route for operands of this device and dtype. Only torch's takes an empty operand."""
    dtype = like.dtype
    if is_empty or not like.is_cpu:
        return Products(dtype, not is_empty and has_fp32_results(like.device, dtype))
    if _takes_kernel(like, dtype):
        return _SimdProducts(dtype, True)
    return _CpuProducts(dtype, _widens(dtype))


@functools.cache
def has_fp32_results(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a GPU can store a product of 16-bit matrices in fp32."""
    if device.type != "cuda" or torch.version.cuda is None:
        return False
    return dtype == torch.float16 or torch.cuda.get_device_capability(device)[0] >= 8


class Stacking:
    """Joins the weights and the biases of linear layers and rounds them, all in one launch.

    It is planned for ``parameters``, and then serves any list of tensors like those.

    Args:
        layers: where each layer's weights and its biases are in that list.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        layers: Sequence[tuple[slice, slice]],
        products: Products,
        must_copy: bool = False,
    ) -> None:
        self._dtype = products.dtype
        self._layers: list[tuple[slice, slice, list[int], tuple[int, ...] | None]] = []
        for weights_at, biases_at in layers:
            weights, biases = parameters[weights_at], parameters[biases_at]
            rows = [weight.shape[0] for weight in weights]
            is_in_place = not must_copy and products.reads_in_place(weights, biases)
            sizes = sum(rows), weights[0].shape[1], sum(map(len, biases))
            shape = None if is_in_place else sizes
            self._layers.append((weights_at, biases_at, rows if len(rows) > 1 else [], shape))

    def __call__(self, parameters: Sequence[Tensor]) -> list[Stacked]:
        """Call it with autograd off."""
        dtype, result, sources, targets = self._dtype, [], [], []
        for weights_at, biases_at, rows, shape in self._layers:
            weights, biases = parameters[weights_at], parameters[biases_at]
            if shape is None:
                result += [Stacked(weights, biases)]
                continue
            sources += [*weights, *biases]
            copies = joined = [weights[0].new_empty(shape[:2], dtype=dtype)]
            if biases:
                joined += [joined[0].new_empty(shape[2])]
            if rows:
                copies = [piece for whole in joined for piece in whole.split_with_sizes(rows)]
            result += [Stacked(joined[:1], joined[1:], copies)]
            targets += copies
        if sources:
            torch._foreach_copy_(targets, sources)
        return result
