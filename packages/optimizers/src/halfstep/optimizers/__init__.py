"""Fused optimizers that stay exact with 16-bit parameters."""

from halfstep.optimizers._fused_adam import FusedAdam

__all__ = ["FusedAdam"]
