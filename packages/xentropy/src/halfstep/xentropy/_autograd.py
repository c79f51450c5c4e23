"""Connects the backends to autograd."""

from typing import Any

import torch
from torch import Tensor

from halfstep.core._backend_mode import Backend
from halfstep.core._composite import (
    differentiate,
    direct_apply,
    needs_composite,
    needs_composite_backward,
    needs_grad,
)
from halfstep.xentropy import _composite, _linear, _registered
from halfstep.xentropy._backends import BACKENDS, choose, losses_of
from halfstep.xentropy._linear import Layer
from halfstep.xentropy._operands import Labels


def cross_entropy(logits: Tensor, labels: Labels) -> Tensor:
    if needs_composite(logits, labels.target, labels.weight):
        return _composite.cross_entropy(logits, labels)
    if torch.compiler.is_compiling():
        return _registered.cross_entropy(logits, labels)
    backend = choose(logits, labels)
    return _apply_cross_entropy(logits, labels, backend)


def linear_cross_entropy(layer: Layer, labels: Labels) -> Tensor:
    if needs_composite(*layer, labels.target, labels.weight):
        return _composite.linear_cross_entropy(*layer, labels)
    dtype = _linear.product_dtype(layer)
    early = [labels.reduction != "none" and needs_grad(tensor) for tensor in layer]
    if torch.compiler.is_compiling():
        return _registered.linear_cross_entropy(layer, labels, dtype, early)
    return _apply_linear(*layer, labels, dtype, early, _linear.choose(layer, labels, dtype))


class CrossEntropy(torch.autograd.Function):
    """Saves the logits and two floats per row."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Labels, backend: Backend) -> Tensor:
        loss, normalisers, share = BACKENDS.run(
            backend, lambda module: losses_of(module, logits, labels)
        )
        ctx.save_for_backward(logits, labels.target, labels.weight, normalisers, share)
        ctx.settings, ctx.backend = labels[2:], backend
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, target, weight, normalisers, share = ctx.saved_tensors
        labels = Labels(target, weight, *ctx.settings)
        if needs_composite_backward(grad):
            grads = differentiate(lambda x: _composite.cross_entropy(x, labels), [logits], grad)
            return *grads, None, None
        arguments = (logits, labels, normalisers, grad.resolve_neg(), share)
        return BACKENDS.run(ctx.backend, lambda module: module.backward(*arguments)), None, None


class LinearCrossEntropy(torch.autograd.Function):
    """Saves the layer, and the gradients that ``early`` asks forward to work out."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Labels,
        dtype: torch.dtype,
        early: list[bool],
        backend: Backend,
    ) -> Tensor:
        layer = Layer(input, weight, bias)
        loss, factor, grads = _linear.forward(backend, layer, labels, dtype, early)
        ctx.save_for_backward(*layer, labels.target, labels.weight, factor, *grads)
        ctx.settings, ctx.product_dtype, ctx.backend = labels[2:], dtype, backend
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, bias, target, class_weight, factor, *grads = ctx.saved_tensors
        layer, labels = Layer(input, weight, bias), Labels(target, class_weight, *ctx.settings)
        if needs_composite_backward(grad):
            grads = differentiate(
                lambda x, w, b: _composite.linear_cross_entropy(x, w, b, labels), layer, grad
            )
        elif labels.reduction == "none":
            grads = _linear.backward_unreduced(
                ctx.backend, layer, labels, ctx.product_dtype, grad, ctx.needs_input_grad[:3]
            )
        else:
            grads = _linear.scale_and_round(grads, factor * grad, layer)
        return *grads, None, None, None, None


_apply_cross_entropy = direct_apply(CrossEntropy)
_apply_linear = direct_apply(LinearCrossEntropy)
