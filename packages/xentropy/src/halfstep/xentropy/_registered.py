"""The losses as registered ops, which ``torch.compile`` keeps whole. Eager calls skip their cost.

An op cannot return None, so a gradient that is not wanted comes back as an empty tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core._registration import note_source
from halfstep.core.tensors import sum_dtype
from halfstep.xentropy import _linear
from halfstep.xentropy._backends import BACKENDS, choose, losses_of
from halfstep.xentropy._linear import Layer
from halfstep.xentropy._operands import Labels, with_adjacent_classes

note_source(__file__, __name__)

_LABELS = "Tensor target, Tensor? weight, SymInt ignore_index, float smoothing, str reduction"
_LAYER = "Tensor input, Tensor linear_weight, Tensor? linear_bias, ScalarType dtype, bool[] wanted"


def cross_entropy(logits: Tensor, labels: Labels) -> Tensor:
    loss: Tensor = _forward(logits, *labels)[0]
    return loss


def linear_cross_entropy(
    layer: Layer, labels: Labels, dtype: torch.dtype, early: list[bool]
) -> Tensor:
    loss: Tensor = _linear_forward(*layer, dtype, early, *labels)[0]
    return loss


@torch.library.custom_op(
    "halfstep::cross_entropy",
    mutates_args=(),
    schema=f"(Tensor logits, {_LABELS}) -> (Tensor, Tensor, Tensor)",
)
def _forward(logits: Tensor, *fields: Any) -> tuple[Tensor, ...]:
    arguments = (with_adjacent_classes(logits), _labels(fields))
    loss, normalisers, share = BACKENDS.run(
        choose(*arguments), lambda module: losses_of(module, *arguments)
    )
    return loss, normalisers, loss.new_ones(()) if share is None else share


@torch.library.custom_op(
    "halfstep::cross_entropy_backward",
    mutates_args=(),
    schema=f"(Tensor logits, Tensor normalisers, Tensor grad, Tensor share, {_LABELS}) -> Tensor",
)
def _backward(
    logits: Tensor, normalisers: Tensor, grad: Tensor, share: Tensor, *fields: Any
) -> Tensor:
    arguments = (with_adjacent_classes(logits), _labels(fields), normalisers, grad, share)
    return BACKENDS.run(choose(*arguments[:2]), lambda module: module.backward(*arguments))


@torch.library.custom_op(
    "halfstep::linear_cross_entropy",
    mutates_args=(),
    schema=f"({_LAYER}, {_LABELS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _linear_forward(*fields: Any) -> tuple[Tensor, ...]:
    layer, (dtype, wanted), labels = Layer(*fields[:3]), fields[3:5], _labels(fields[5:])
    backend = _linear.choose(layer, labels, dtype)
    loss, factor, grads = _linear.forward(backend, layer, labels, dtype, wanted)
    return loss, factor, *_fill_gaps(grads, loss)


@torch.library.custom_op(
    "halfstep::linear_cross_entropy_backward",
    mutates_args=(),
    schema=f"(Tensor grad, {_LAYER}, {_LABELS}) -> (Tensor, Tensor, Tensor)",
)
def _linear_backward(grad: Tensor, *fields: Any) -> tuple[Tensor, ...]:
    layer, (dtype, wanted), labels = Layer(*fields[:3]), fields[3:5], _labels(fields[5:])
    backend = _linear.choose(layer, labels, dtype)
    grads = _linear.backward_unreduced(backend, layer, labels, dtype, grad, wanted)
    return _fill_gaps(grads, grad)


@_forward.register_fake
def _forward_shapes(logits: Tensor, *fields: Any) -> tuple[Tensor, ...]:
    loss = _empty_loss(_labels(fields), sum_dtype(logits))
    return loss, loss.new_empty((2, logits.shape[0])), loss.new_empty(())


@_backward.register_fake
def _backward_shapes(logits: Tensor, *fields: Any) -> Tensor:
    return logits.new_empty(logits.shape)


@_linear_forward.register_fake
def _linear_forward_shapes(*fields: Any) -> tuple[Tensor, ...]:
    layer, wanted = Layer(*fields[:3]), fields[4]
    loss = _empty_loss(_labels(fields[5:]), sum_dtype(*layer))
    grads = _linear.empty_gradients(layer, wanted, loss.dtype)
    return loss, loss.new_empty(()), *_fill_gaps(grads, loss)


@_linear_backward.register_fake
def _linear_backward_shapes(grad: Tensor, *fields: Any) -> tuple[Tensor, ...]:
    return _fill_gaps(_linear.empty_gradients(Layer(*fields[:3]), fields[4]), grad)


def _labels(fields: Sequence[Any]) -> Labels:
    return Labels._make(f.contiguous() if isinstance(f, Tensor) else f for f in fields)


def _empty_loss(labels: Labels, dtype: torch.dtype) -> Tensor:
    shape = labels.target.shape if labels.reduction == "none" else ()
    return labels.target.new_empty(shape, dtype=dtype)


def _fill_gaps(grads: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if grad is None else grad for grad in grads)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.settings = inputs[3:]


def _differentiate(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    logits, target, weight, normalisers, share = ctx.saved_tensors
    grad = _backward(logits, normalisers, grad, share, target, weight, *ctx.settings)
    return grad, *[None] * len(Labels._fields)


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:3], *inputs[5:7], *output[1:])
    ctx.product_dtype, ctx.settings = inputs[3], inputs[7:]


def _differentiate_linear(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    input, weight, bias, target, class_weight, factor, *grads = ctx.saved_tensors
    layer, labels = Layer(input, weight, bias), Labels(target, class_weight, *ctx.settings)
    wanted = list(ctx.needs_input_grad[:3])
    if labels.reduction == "none":
        grads = _linear_backward(grad, *layer, ctx.product_dtype, wanted, *labels)
    else:
        grads = [early * (factor * grad) for early in grads]
    # Autograd rounds each to its tensor's dtype.
    grads = [value if is_wanted else None for value, is_wanted in zip(grads, wanted, strict=True)]
    return *grads, *[None] * (len(ctx.needs_input_grad) - 3)


_forward.register_autograd(_differentiate, setup_context=_save)
_linear_forward.register_autograd(_differentiate_linear, setup_context=_save_linear)
