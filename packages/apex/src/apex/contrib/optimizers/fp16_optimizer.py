"""The FP16_Optimizer that goes with the FusedAdam of 2019."""

from apex.optimizers._scaled_at_step import FP16_Optimizer

__all__ = ["FP16_Optimizer"]
