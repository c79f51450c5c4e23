"""Builds, caches and calls the SIMD kernels for CPU tensors."""

__all__: list[str] = []
