"""The FusedAdam of 2019."""

from apex.optimizers.fused_adam import FusedAdam2019 as FusedAdam

__all__ = ["FusedAdam"]
