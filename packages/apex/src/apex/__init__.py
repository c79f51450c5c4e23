"""The names of NVIDIA Apex, on top of halfstep. Nothing here is NVIDIA's code.

Programs written for Apex run as they are, on CUDA tensors and on CPU tensors. What is not
implemented is absent, because programs probe for features with ``except ImportError``.
"""

from apex import amp, contrib, fp16_utils, multi_tensor_apply, normalization, optimizers, parallel
from apex._absent import explain_missing

__all__ = [
    "amp",
    "contrib",
    "fp16_utils",
    "multi_tensor_apply",
    "normalization",
    "optimizers",
    "parallel",
]
__getattr__ = explain_missing(__name__)
