"""The FusedAdam of 2019 and its FP16_Optimizer, where later releases of Apex kept them."""

from apex.optimizers._scaled_at_step import FP16_Optimizer
from apex.optimizers.fused_adam import FusedAdam2019 as FusedAdam

__all__ = ["FP16_Optimizer", "FusedAdam"]
