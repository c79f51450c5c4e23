"""The optimizers of 2019, where later releases of Apex kept them."""

from apex._absent import explain_missing
from apex.contrib.optimizers.fp16_optimizer import FP16_Optimizer
from apex.contrib.optimizers.fused_adam import FusedAdam
from apex.contrib.optimizers.fused_lamb import FusedLAMB

__all__ = ["FP16_Optimizer", "FusedAdam", "FusedLAMB"]
__getattr__ = explain_missing(__name__)
