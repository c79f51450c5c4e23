"""Fused layer norm and RMS norm, with torch's signatures."""

from halfstep.normalization._functional import dropout_add_layer_norm, layer_norm, rms_norm
from halfstep.normalization._fuse import fuse_norms
from halfstep.normalization._modules import FusedLayerNorm, FusedRMSNorm

__all__ = [
    "FusedLayerNorm",
    "FusedRMSNorm",
    "dropout_add_layer_norm",
    "fuse_norms",
    "layer_norm",
    "rms_norm",
]
