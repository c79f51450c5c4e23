"""The functions that each backend has, and the input that checks one against another."""

from typing import Protocol

import torch
from torch import Tensor

from halfstep.core._backend_mode import Backend
from halfstep.core.backends import Backends, probe_values
from halfstep.xentropy import _cuda, _simd, _torch
from halfstep.xentropy._operands import Labels


class CrossEntropyBackend(Protocol):
    """``logits`` is rows by classes, with adjacent classes. Other floats are at least fp32."""

    def forward(self, logits: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
        """Return each row's loss, and the normalisers; all are 0 for an ignored row.

        The normalisers are the rows' maxima, then ``log(sum(exp(logits - maximum)))``. Added up
        they are the log-sum-exp, but a large maximum would round the second part away.
        """

    def total(self, losses: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
        """Return the sum or mean, and its share: the factor that the losses' sum was given."""

    def backward(
        self,
        logits: Tensor,
        labels: Labels,
        normalisers: Tensor,
        upstream: Tensor,
        share: Tensor | None,
    ) -> Tensor:
        """Return the logits' gradient. ``upstream`` is 0-dim, or one per row at any stride."""


def losses_of(
    backend: CrossEntropyBackend, logits: Tensor, labels: Labels
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The loss as the labels reduce it, then what backward needs: normalisers and share."""
    losses, normalisers = backend.forward(logits, labels)
    loss, share = (losses, None) if labels.reduction == "none" else backend.total(losses, labels)
    return loss, normalisers, share


def choose(logits: Tensor, labels: Labels) -> Backend:
    return BACKENDS.choose(logits, use=use_of(logits.dtype, labels))


def use_of(dtype: torch.dtype, labels: Labels) -> tuple[torch.dtype, bool, bool]:
    """The logits' dtype, and whether there are class weights and smoothing."""
    return dtype, labels.weight is not None, labels.smoothing > 0


def _probe(
    backend: CrossEntropyBackend, device: torch.device, use: tuple[torch.dtype, bool, bool]
) -> list[Tensor | None]:
    dtype, weighted, smoothed = use
    classes = 2503  # spans warps, and gives the rows heads and tails
    logits = probe_values(4, classes, seed=0, device=device, dtype=dtype) * 4
    target = torch.tensor([0, -100, 1250, classes - 1], device=device)
    weight = probe_values(classes, seed=1, device=device, dtype=torch.float32).abs() + 0.5
    labels = Labels(target, weight if weighted else None, -100, 0.1 * smoothed, "mean")
    loss, normalisers, share = losses_of(backend, logits, labels)
    grad = backend.backward(logits, labels, normalisers, torch.full_like(loss, 1024), share)
    return [loss, normalisers, share, grad]


BACKENDS = Backends[CrossEntropyBackend](
    "xentropy", {"torch": _torch, "cuda": _cuda, "simd": _simd}, _probe
)
