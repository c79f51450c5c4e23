"""``F.linear`` on the products of ``product.py``, for one layer or several that read one input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.core.cuda.alignment import aligned_classes, padded_rows
from halfstep.core.op import needs_torch_ops
from halfstep.core.tensors import in_memory, is_plain
from halfstep.models.ops.column_sums import column_sums
from halfstep.models.ops.product import (
    Stacking,
    TransposedProducts,
    keeping_dtype,
    product_dtype,
    products_for,
)

_LEAST_VOCABULARY = 1024
_LEAST_ROWS_TO_COPY_FOR = 256  # with fewer, a copy of the weight takes longer than it saves


class Linear(NamedTuple):
    """The parameters of linear layers that share an input. Their outputs are concatenated."""

    weights: Sequence[Tensor]
    biases: Sequence[Tensor]  # one for each weight, or none

    @property
    def matrices(self) -> Sequence[Tensor]:
        """The weights, each as [outputs, inputs]."""
        return self.weights

    def __call__(self, input: Tensor) -> Tensor:
        """Apply the layers to a matrix. It follows autocast, and runs outside amp's modes."""
        with outside_modes():
            if self.takes(input):
                layout = len(self.weights), isinstance(self, Transposed)
                return _Linear.apply(input, layout, *self.weights, *self.biases)  # type: ignore[no-any-return,no-untyped-call]
        # Let torch raise its error, or handle the tensor subclass.
        bias = torch.cat(list(self.biases)) if self.biases else None
        return F.linear(input, torch.cat(list(self.matrices)), bias)

    def takes(self, input: Tensor) -> bool:
        """Whether shapes, dtypes and devices match, which a kernel would not check."""
        tensors, width, device = (input, *self.weights, *self.biases), input.shape[1:], input.device
        one_of_each_dtype = {tensor.dtype: tensor for tensor in tensors}.values()
        shapes = [matrix.shape for matrix in self.matrices]
        return (
            {shape[1:] for shape in shapes} == {width}
            and [bias.shape for bias in self.biases] in ([], [shape[:1] for shape in shapes])
            and all(map(is_plain, tensors))
            and {tensor.device for tensor in tensors} == {device}
            and len(set(map(product_dtype, one_of_each_dtype))) == 1
        )


class Transposed(Linear):
    """One linear layer whose weight is [inputs, outputs], as GPT-2's are."""

    @property
    def matrices(self) -> Sequence[Tensor]:
        (weight,) = self.weights
        return [weight.t()]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return Linear([weight], [] if bias is None else [bias])(input)


def _split_like(gradient: Tensor | None, pieces: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """The gradient of each stacked piece. Autograd converts it to that piece's dtype."""
    if gradient is None or len(pieces) < 2:
        return [gradient] * len(pieces)
    return gradient.split([piece.shape[0] for piece in pieces])  # type: ignore[no-any-return]


def _padding(input: Tensor, weights: Sequence[Tensor]) -> int:
    """How many zero rows to give a vocabulary's weight, so that a GPU multiplies it quickly."""
    classes, is_copied = len(weights[0]), weights[0].dtype != input.dtype
    if len(weights) > 1 or classes < _LEAST_VOCABULARY:
        return 0
    pays = is_copied or len(input) >= _LEAST_ROWS_TO_COPY_FOR
    return aligned_classes(classes, input.dtype, input.device) - classes if pays else 0


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, layout: tuple[int, bool], *parameters: Tensor) -> Tensor:
        count, ctx.is_transposed = layout
        rounded = in_memory(input.to(product_dtype(input)))
        is_empty = not all(tensor.numel() for tensor in (input, *parameters))
        products = products_for(rounded, is_empty)
        products = ctx.products = TransposedProducts(products) if ctx.is_transposed else products
        ctx.places = slice(count), slice(count, len(parameters))
        ctx.padding = 0 if ctx.is_transposed else _padding(rounded, parameters[:count])
        operands = [*map(in_memory, parameters)]
        if ctx.padding:
            operands = [padded_rows(t, len(t) + ctx.padding, rounded.dtype) for t in operands]
        ctx.stacking = Stacking(operands, [ctx.places], products)
        ((weights, biases, _),) = ctx.stacking(operands)
        trains = any(ctx.needs_input_grad[2 : 2 + count])
        copies = weights if products.keeps_copies else ()
        ctx.save_for_backward(input if trains else None, *parameters, *copies)
        output = products.output(rounded, weights, biases)
        return output.narrow_copy(1, 0, len(parameters[0])) if ctx.padding else output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, *saved = ctx.saved_tensors
        (weights_at, biases_at), products = ctx.places, ctx.products
        weights, biases = saved[weights_at], saved[biases_at]
        wants_input, _, *wanted = ctx.needs_input_grad
        grad_input = grad_weight = grad_bias = None
        if needs_torch_ops(grad):
            matrix = weights[0].t() if ctx.is_transposed else torch.cat(weights)
            grad_input, grad_bias = grad @ matrix.to(grad.dtype), grad.sum(0)
            if input is not None:
                grad_weight = grad.t() @ input.to(grad.dtype)
                grad_weight = grad_weight.t() if ctx.is_transposed else grad_weight
        else:
            with outside_modes(), keeping_dtype(grad):
                grad = in_memory(grad)
                padded = F.pad(grad, (0, ctx.padding)) if ctx.padding else grad
                if wants_input:
                    rounded = (
                        saved[biases_at.stop :] or ctx.stacking([*map(in_memory, saved)])[0][0]
                    )
                    grad_input = products.input_gradient(padded, rounded)
                if input is not None:
                    input = in_memory(input.to(grad.dtype))
                    grad_weight = products.weight_gradient(padded, input, weights[0].dtype)
                    grad_weight = grad_weight[: -ctx.padding] if ctx.padding else grad_weight
                if any(wanted[biases_at]):
                    grad_bias = column_sums(grad, dtype=biases[0].dtype)[0]
        grads = *_split_like(grad_weight, weights), *_split_like(grad_bias, biases)
        return grad_input, None, *grads
