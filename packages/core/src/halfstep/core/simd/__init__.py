"""Builds, caches and calls the SIMD kernels for CPU tensors."""

from halfstep.core.simd._library import Library

__all__ = ["Library"]
