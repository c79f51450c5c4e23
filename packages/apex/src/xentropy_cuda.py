"""The functions of Apex's cross-entropy extension, for tensors on any device.

A row with a negative label is padding: its loss, log-sum-exp and gradient are 0.
"""

import torch
from torch import Tensor

from halfstep.core.checks import check_dense, check_float, check_number
from halfstep.core.tensors import sum_dtype
from halfstep.xentropy._backends import BACKENDS, choose
from halfstep.xentropy._functional import _label_tensors
from halfstep.xentropy._operands import Labels, with_adjacent_classes

__all__ = ["backward", "forward"]

_PADDING = -1


@torch.no_grad()
def forward(
    logits: Tensor, labels: Tensor, smoothing: float, half_to_float: bool
) -> tuple[Tensor, Tensor]:
    """Return each row's loss and log-sum-exp: in fp32, whatever ``half_to_float`` is."""
    operands = _operands(logits, labels, smoothing)
    losses, normalisers = BACKENDS.run(choose(*operands), lambda module: module.forward(*operands))
    return losses, normalisers.sum(0)


@torch.no_grad()
def backward(
    grad: Tensor, logits: Tensor, log_sum_exp: Tensor, labels: Tensor, smoothing: float
) -> Tensor:
    """Return the gradient of the logits, given that of each row's loss."""
    operands = _operands(logits, labels, smoothing)
    check_float("grad", grad, logits.device, logits.shape[:1])
    check_float("log_sum_exp", log_sum_exp, logits.device, logits.shape[:1])
    backend = choose(*operands)
    # Under large logits `log_sum_exp` has lost digits, so its two parts are worked out again.
    _, normalisers = BACKENDS.run(backend, lambda module: module.forward(*operands))
    arguments = (*operands, normalisers, grad.to(normalisers.dtype).resolve_neg(), None)
    return BACKENDS.run(backend, lambda module: module.backward(*arguments))


def _operands(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Labels]:
    check_float("logits", logits)
    check_dense("labels", labels, logits.device)
    check_number("smoothing", smoothing, 0, 1)
    if logits.dim() != 2 or logits.shape[1] == 0:
        raise ValueError(f"logits must be rows by classes, got shape {tuple(logits.shape)}")
    target, _ = _label_tensors(labels, None, logits, sum_dtype(logits))
    judged = Labels(target.clamp(min=_PADDING), None, _PADDING, smoothing, "none")
    return with_adjacent_classes(logits), judged
