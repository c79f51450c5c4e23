"""Argument checks that name the argument, shared by the ops."""

import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["check_dense", "check_finite", "check_float", "check_number"]

_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_dense(name: str, value: object, device: torch.device | None = None) -> None:
    """Require a dense tensor, on ``device`` if that is given."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but input is on {device}")


def check_float(
    name: str, value: Tensor, device: torch.device | None = None, shape: Sequence[int] | None = None
) -> None:
    """Require a dense floating-point tensor, of ``shape`` if that is given."""
    check_dense(name, value, device)
    if value.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {value.dtype}")
    if shape is not None and value.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")


def check_number(name: str, value: float, low: float, high: float = float("inf")) -> None:
    """Require a number in ``[low, high]``; NaN is outside every range."""
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not low <= value <= high:
        bounds = f"at least {low}" if high == float("inf") else f"between {low} and {high}"
        bounds = "a number" if low == -high == -float("inf") else bounds
        raise ValueError(f"{name} must be {bounds}, got {value}")


def check_finite(name: str, value: float, low: float) -> None:
    check_number(name, value, low)
    if math.isinf(value):
        raise ValueError(f"{name} must be finite")
