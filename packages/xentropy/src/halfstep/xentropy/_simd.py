"""The SIMD backend: calls into ``csrc/xentropy/simd``."""

import torch
from torch import Tensor

from halfstep.core.simd import Library
from halfstep.xentropy._operands import SCORES, Labels, check_targets_in_range

LIBRARY = Library("xentropy")


def forward(logits: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(rows := logits.shape[0], dtype=torch.float32)
    normalisers = losses.new_empty(2, rows)
    _call_on_rows("forward", logits, labels, (losses, normalisers))
    return losses, normalisers


def scores(logits: Tensor, labels: Labels) -> Tensor:
    rows, classes = logits.shape
    out = logits.new_empty(SCORES, rows, dtype=torch.float32)
    settings = classes, logits.stride(0), labels.ignore_index
    if not LIBRARY.call("scores", logits, labels.target, out, *settings):
        check_targets_in_range(labels, classes)
    return out


def total(losses: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    target, weight, ignore_index, _, reduction = labels
    share = torch.empty_like(loss := losses.new_empty(()))
    LIBRARY.call("total", losses, target, weight, loss, share, ignore_index, reduction == "mean")
    return loss, share


def backward(
    logits: Tensor,
    labels: Labels,
    normalisers: Tensor,
    upstream: Tensor,
    share: Tensor | None,
    out: Tensor | None = None,
) -> Tensor:
    grad = logits.new_empty(*logits.shape) if out is None else out
    upstream_stride = upstream.stride(0) if upstream.dim() else 0
    _call_on_rows("backward", logits, labels, (normalisers, upstream, share, grad), upstream_stride)
    return grad


def _call_on_rows(
    kernel: str, logits: Tensor, labels: Labels, tensors: tuple[Tensor | None, ...], *scalars: int
) -> None:
    target, weight, ignore_index, smoothing, _ = labels
    classes = logits.shape[1]
    settings = (classes, logits.stride(0), ignore_index, smoothing, *scalars)
    if not LIBRARY.call(kernel, logits, target, weight, *tensors, *settings):
        check_targets_in_range(labels, classes)  # raises, and names the target
