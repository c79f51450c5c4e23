"""The public functions: they check their arguments and call the op."""

import torch
from torch import Tensor

from halfstep.core.amp_modes import outside_function_mode
from halfstep.core.checks import check_dense, check_float, check_number
from halfstep.core.tensors import needs_grad, sum_dtype
from halfstep.xentropy._linear import LINEAR_CROSS_ENTROPY, LinearOperands, product_dtype
from halfstep.xentropy.op import CROSS_ENTROPY, Operands, label_tensors, with_adjacent_classes

_REDUCTIONS = ("mean", "sum", "none")


@outside_function_mode
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """``F.cross_entropy``, computed in fp32 straight from 16-bit logits.

    ``input`` is ``(C,)``, ``(N, C)`` or ``(N, C, ...)``. One pass finds each row's maximum and
    sum, which are all that is saved beside the logits. The loss is at least fp32, ignored rows have
    no effect whatever they hold, and a mean over no targets is 0::

        loss = cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)

    A target out of range raises IndexError on a CPU. On a GPU, where checking would need a host
    sync, it makes that row's loss and gradient NaN.
    """
    check_float("input", input)
    check_dense("target", target, input.device)
    class_dim = min(1, input.dim() - 1)
    if input.dim() == 0 or input.shape[class_dim] == 0:
        raise ValueError(f"input must have at least one class, got shape {tuple(input.shape)}")
    classes = input.shape[class_dim]
    check_settings(ignore_index, reduction, label_smoothing)
    _check_class_weight(weight, classes, input.device)
    if target.is_floating_point() and target.shape == input.shape:
        if ignore_index >= 0:
            raise ValueError("ignore_index cannot be used when target holds probabilities")
        return _soft_cross_entropy(input, target, weight, reduction, label_smoothing)

    logits = input if input.dim() == 2 else input.movedim(class_dim, -1)
    if input.dim() == 1 and target.shape == (1,):  # torch takes this too
        target = target[0]
    indices, weight = label_tensors(target, weight, logits, sum_dtype(input))
    labels = (indices, weight, ignore_index, label_smoothing, reduction)
    loss = CROSS_ENTROPY(Operands(with_adjacent_classes(_as_rows(logits)), *labels))
    return loss.view(target.shape) if reduction == "none" else loss


@outside_function_mode
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """:func:`cross_entropy` of ``F.linear(input, linear_weight, linear_bias)``, chunk by chunk.

    ``input`` is ``(..., H)``, ``linear_weight`` is ``(C, H)`` and ``target`` is ``(...)``. The
    whole logits never exist, and on a CPU ignored rows are never multiplied::

        loss = linear_cross_entropy(hidden, head.weight, labels, linear_bias=head.bias)

    Gradients are computed during forward, so evaluate under ``torch.no_grad()``.
    """
    options = weight, ignore_index, reduction, label_smoothing
    operands = linear_operands(input, linear_weight, target, linear_bias, *options)
    loss = LINEAR_CROSS_ENTROPY(operands)
    return loss.view(target.shape) if reduction == "none" else loss


def linear_operands(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> LinearOperands:
    """The checked arguments of :func:`linear_cross_entropy`."""
    check_float("input", input)
    check_float("linear_weight", linear_weight, input.device)
    check_dense("target", target, input.device)
    if linear_weight.dim() != 2 or linear_weight.shape[0] == 0:
        raise ValueError(
            f"linear_weight must be classes by features, got shape {tuple(linear_weight.shape)}"
        )
    classes, features = linear_weight.shape
    if input.dim() == 0 or input.shape[-1] != features:
        raise ValueError(
            f"input must end in linear_weight's {features} features, got shape {tuple(input.shape)}"
        )
    if linear_bias is not None:
        check_float("linear_bias", linear_bias, input.device, (classes,))
    check_settings(ignore_index, reduction, label_smoothing)
    _check_class_weight(weight, classes, input.device)

    dtype = sum_dtype(input, linear_weight, linear_bias)
    indices, weight = label_tensors(target, weight, input, dtype)
    labels = (indices, weight, ignore_index, label_smoothing, reduction)
    layer = (_as_rows(input), linear_weight, linear_bias)
    in_forward = [reduction != "none" and needs_grad(tensor) for tensor in layer]
    fields = (*layer, product_dtype(*layer), in_forward, *labels)
    return LinearOperands._make(fields)


def check_settings(ignore_index: int, reduction: str, label_smoothing: float) -> None:
    if not hasattr(ignore_index, "__index__"):
        raise TypeError(f"ignore_index must be an int, got {type(ignore_index).__name__}")
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, got {reduction!r}")
    check_number("label_smoothing", label_smoothing, 0, 1)


def _check_class_weight(weight: Tensor | None, classes: int, device: torch.device) -> None:
    if weight is not None:
        check_float("weight", weight, device, (classes,))
        if weight.requires_grad and torch.is_grad_enabled():
            raise ValueError("weight gets no gradient; pass weight.detach()")


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.dim() == 1 else tensor.flatten(0, -2)


def _soft_cross_entropy(
    input: Tensor, probabilities: Tensor, weight: Tensor | None, reduction: str, smoothing: float
) -> Tensor:
    dtype = sum_dtype(input, probabilities)
    class_dim = min(1, input.dim() - 1)
    # Spelled out, because the ONNX exporters take F.cross_entropy's targets for indices.
    terms = -input.to(dtype).log_softmax(class_dim).movedim(class_dim, -1)
    shares = probabilities.to(dtype).movedim(class_dim, -1)
    if smoothing:
        shares = shares * (1 - smoothing) + smoothing / input.shape[class_dim]
    losses = (terms * (shares if weight is None else shares * weight.to(dtype))).sum(-1)
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" and losses.numel() else losses.sum()
