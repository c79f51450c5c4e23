"""``F.linear`` on the products of ``product.py``, for one layer or several that read one input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.core.amp_modes import outside_modes
from halfstep.core.tensors import in_memory, is_plain
from halfstep.core.torch_private import has_memory
from halfstep.models._ops.column_sums import column_sums
from halfstep.models._ops.product import (
    input_gradient,
    output_of,
    product_dtype,
    stack,
    weight_gradient,
)


class Dense(NamedTuple):
    """The parameters of linear layers whose outputs lie side by side."""

    weights: Sequence[Tensor]
    biases: Sequence[Tensor]  # one for each weight, or none

    def __call__(self, input: Tensor) -> Tensor:
        """``input`` is a matrix. It follows autocast, and needs none of amp's modes to be quick."""
        if not self.takes(input):  # torch has an error to report, or a subclass to serve
            return self.on_torch(input)
        with outside_modes():
            return _Linear.apply(input, len(self.weights), *self.weights, *self.biases)  # type: ignore[no-any-return,no-untyped-call]

    def on_torch(self, input: Tensor) -> Tensor:
        bias = torch.cat(list(self.biases)) if self.biases else None
        return F.linear(input, torch.cat(list(self.weights)), bias)

    def takes(self, input: Tensor, features: int | None = None) -> bool:
        """Whether the operands agree, which a kernel would not check.

        Given ``features``, it answers for an input that is like this one but so wide.
        """
        dtype, device = product_dtype(input), input.device
        width = input.shape[1:] if features is None else (features,)
        return (
            is_plain(input)
            and all(weight.shape[1:] == width for weight in self.weights)
            and all(b.shape == w.shape[:1] for b, w in zip(self.biases, self.weights, strict=False))
            and all(
                is_plain(tensor) and tensor.device == device and product_dtype(tensor) == dtype
                for tensor in (*self.weights, *self.biases)
            )
        )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return Dense([weight], [] if bias is None else [bias])(input)


def needs_torch_ops(grad: Tensor) -> bool:
    """Whether a backward pass is itself being differentiated or batched."""
    return torch.is_grad_enabled() or not (is_plain(grad) and has_memory(grad))


def split_like(gradient: Tensor | None, pieces: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """The gradient of each stacked piece. Autograd converts it to that piece's dtype."""
    if gradient is None or len(pieces) < 2:
        return [gradient] * len(pieces)
    return gradient.split([piece.shape[0] for piece in pieces])  # type: ignore[no-any-return]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, count: int, *parameters: Tensor) -> Tensor:
        dtype = product_dtype(input)
        layer = stack(parameters[:count], parameters[count:], dtype)
        ctx.count, ctx.parameter_count = count, len(parameters)
        ctx.save_for_backward(input, *parameters, *layer.weights)
        return output_of(in_memory(input.to(dtype)), layer)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, *saved = ctx.saved_tensors
        weights, biases = saved[: ctx.count], saved[ctx.count : ctx.parameter_count]
        wants_input, _, *wanted = ctx.needs_input_grad
        grad_input = grad_weight = grad_bias = None
        if needs_torch_ops(grad):
            grad_input = grad @ torch.cat(weights).to(grad.dtype)
            grad_weight, grad_bias = grad.t() @ input.to(grad.dtype), grad.sum(0)
        else:
            with outside_modes():
                grad = in_memory(grad)
                if wants_input:
                    grad_input = input_gradient(grad, saved[ctx.parameter_count :])
                if any(wanted[: ctx.count]):
                    grad_weight = weight_gradient(grad, in_memory(input.to(grad.dtype)))
                if any(wanted[ctx.count :]):
                    grad_bias = column_sums(grad)[0]
        return grad_input, None, *split_like(grad_weight, weights), *split_like(grad_bias, biases)
