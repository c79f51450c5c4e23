"""The functions of Apex's cross-entropy extension, for tensors on any device.

A row with a negative label is padding: its loss, log-sum-exp and gradient are 0.
"""

import torch
from torch import Tensor

from halfstep.core.checks import check_dense, check_float, check_number
from halfstep.core.tensors import sum_dtype
from halfstep.xentropy.op import CROSS_ENTROPY, Operands, label_tensors, with_adjacent_classes

__all__ = ["backward", "forward"]

_PADDING = -1


@torch.no_grad()
def forward(
    logits: Tensor, labels: Tensor, smoothing: float, half_to_float: bool
) -> tuple[Tensor, Tensor]:
    """Return each row's loss and log-sum-exp: in fp32, whatever ``half_to_float`` is."""
    losses, normalisers, _ = CROSS_ENTROPY.run(_operands(logits, labels, smoothing))
    return losses, normalisers.sum(0)


@torch.no_grad()
def backward(
    grad: Tensor, logits: Tensor, log_sum_exp: Tensor, labels: Tensor, smoothing: float
) -> Tensor:
    """Return the gradient of the logits, given that of each row's loss."""
    operands = _operands(logits, labels, smoothing)
    check_float("grad", grad, logits.device, logits.shape[:1])
    check_float("log_sum_exp", log_sum_exp, logits.device, logits.shape[:1])
    # Under large logits `log_sum_exp` has lost precision, so its two parts are recomputed.
    losses, *saved = CROSS_ENTROPY.run(operands)
    result: Tensor = CROSS_ENTROPY.run(operands, saved, grad.to(losses.dtype), [True])[0]
    return result


def _operands(logits: Tensor, labels: Tensor, smoothing: float) -> Operands:
    check_float("logits", logits)
    check_dense("labels", labels, logits.device)
    check_number("smoothing", smoothing, 0, 1)
    if logits.dim() != 2 or logits.shape[1] == 0:
        raise ValueError(f"logits must be rows by classes, got shape {tuple(logits.shape)}")
    target, _ = label_tensors(labels, None, logits, sum_dtype(logits))
    target = target.clamp(min=_PADDING)
    return Operands(with_adjacent_classes(logits), target, None, _PADDING, smoothing, "none")
