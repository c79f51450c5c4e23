"""Cross-entropy in torch's differentiable ops, for what a custom Function cannot serve."""

import torch.nn.functional as F
from torch import Tensor

from halfstep.core.tensors import sum_dtype, without_autocast
from halfstep.xentropy import _torch
from halfstep.xentropy._operands import Labels


def cross_entropy(logits: Tensor, labels: Labels) -> Tensor:
    # Blanking the ignored rows keeps NaN in them out of the gradient.
    losses = F.cross_entropy(
        logits.to(sum_dtype(logits)).where(labels.counted[:, None], 0),
        labels.target,
        labels.weight,
        ignore_index=labels.ignore_index,
        reduction="none",
        label_smoothing=labels.smoothing,
    )
    return losses if labels.reduction == "none" else _torch.total(losses, labels)[0]


def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, labels: Labels
) -> Tensor:
    dtype = sum_dtype(input, linear_weight, linear_bias)
    input = input.to(dtype).where(labels.counted[:, None], 0)
    with without_autocast(input.device):
        bias = None if linear_bias is None else linear_bias.to(dtype)
        return cross_entropy(F.linear(input, linear_weight.to(dtype), bias), labels)


def soft_cross_entropy(
    input: Tensor, probabilities: Tensor, weight: Tensor | None, reduction: str, smoothing: float
) -> Tensor:
    dtype = sum_dtype(input, probabilities)
    losses = F.cross_entropy(
        input.to(dtype),
        probabilities.to(dtype),
        None if weight is None else weight.to(dtype),
        reduction="none",
        label_smoothing=smoothing,
    )
    if reduction == "none":
        return losses
    return losses.sum() / (max(1, losses.numel()) if reduction == "mean" else 1)
