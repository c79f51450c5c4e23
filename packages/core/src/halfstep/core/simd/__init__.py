"""Builds, caches and calls the SIMD kernels for CPUs. Imports only core's helpers and cuda."""

from halfstep.core.simd._library import Library

__all__ = ["Library"]
