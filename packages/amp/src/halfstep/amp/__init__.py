"""Loss scaling and mixed-precision training, with no global settings and no patching of torch."""

from halfstep.amp._mixed_precision import MixedPrecision
from halfstep.amp._needs_fp32 import needs_fp32
from halfstep.amp._overflow import find_overflow
from halfstep.amp._scaler import LossScaler
from halfstep.amp._tensorboard import TensorBoardLogger
from halfstep.amp.scale_state import DivergenceError

__all__ = [
    "DivergenceError",
    "LossScaler",
    "MixedPrecision",
    "TensorBoardLogger",
    "find_overflow",
    "needs_fp32",
]
