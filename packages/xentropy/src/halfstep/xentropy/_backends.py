"""The functions that each backend has, and the input that checks one against another."""

from typing import Protocol

import torch
from torch import Tensor

from halfstep.core._family import Family, probe_values
from halfstep.xentropy import _cuda, _simd, _torch
from halfstep.xentropy._operands import Labels


class CrossEntropyBackend(Protocol):
    """``logits`` is rows by classes, with adjacent classes. Other floats are at least fp32."""

    def forward(self, logits: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
        """Return each row's loss and log-sum-exp; both are 0 for an ignored row."""

    def total(self, losses: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
        """Return the sum or mean, and its share: the factor that the losses' sum was given."""

    def backward(
        self,
        logits: Tensor,
        labels: Labels,
        log_sum_exp: Tensor,
        upstream: Tensor,
        share: Tensor | None,
    ) -> Tensor:
        """Return the logits' gradient. ``upstream`` is 0-dim, or one per row at any stride."""


def losses_of(
    backend: CrossEntropyBackend, logits: Tensor, labels: Labels
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The loss as the labels reduce it, then what backward needs: log-sum-exp and share."""
    losses, log_sum_exp = backend.forward(logits, labels)
    loss, share = (losses, None) if labels.reduction == "none" else backend.total(losses, labels)
    return loss, log_sum_exp, share


def _probe(
    backend: CrossEntropyBackend, device: torch.device, dtype: torch.dtype
) -> list[Tensor | None]:
    classes = 2503  # spans warps, and gives the rows heads and tails
    logits = probe_values(4, classes, seed=0, device=device, dtype=dtype) * 4
    target = torch.tensor([0, -100, 1250, classes - 1], device=device)
    labels = Labels(target, None, -100, 0.1, "mean")
    loss, log_sum_exp, share = losses_of(backend, logits, labels)
    grad = backend.backward(logits, labels, log_sum_exp, torch.full_like(loss, 1024), share)
    return [loss, log_sum_exp, share, grad]


FAMILY = Family[CrossEntropyBackend](
    "xentropy", {"torch": _torch, "cuda": _cuda, "simd": _simd}, _probe
)
