"""Compiles kernels with NVRTC and launches them through the driver API."""

__all__: list[str] = []
