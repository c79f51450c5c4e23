"""Loss scaling and mixed-precision training, with no global settings and no patching of torch."""

from halfstep.amp.diagnose.needs_fp32 import needs_fp32
from halfstep.amp.diagnose.overflow import find_overflow
from halfstep.amp.diagnose.tensorboard import TensorBoardLogger
from halfstep.amp.mixed_precision import MixedPrecision
from halfstep.amp.scaler import LossScaler
from halfstep.amp.step.scale_state import DivergenceError

__all__ = [
    "DivergenceError",
    "LossScaler",
    "MixedPrecision",
    "TensorBoardLogger",
    "find_overflow",
    "needs_fp32",
]
