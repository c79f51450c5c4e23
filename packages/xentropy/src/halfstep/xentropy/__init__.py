"""Fused cross-entropy, with ``torch.nn.functional.cross_entropy``'s semantics."""

from halfstep.xentropy._functional import cross_entropy, linear_cross_entropy
from halfstep.xentropy._modules import FusedCrossEntropyLoss

__all__ = ["FusedCrossEntropyLoss", "cross_entropy", "linear_cross_entropy"]
