"""Fused optimizers that stay exact with 16-bit parameters."""

from halfstep.optimizers._fused_adam import FusedAdam
from halfstep.optimizers._fused_lamb import FusedLAMB
from halfstep.optimizers._fused_sgd import FusedSGD

__all__ = ["FusedAdam", "FusedLAMB", "FusedSGD"]
