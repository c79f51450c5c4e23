"""Casts the arguments of a custom autograd Function as autocast would."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core.torch_private import tree_map_only

__all__ = ["_cast_if_autocast_enabled", "_get_autocast_dtypes", "_get_current_dtype"]


def _cast_if_autocast_enabled(*args: Any) -> tuple[Any, ...]:
    """Cast each floating tensor, other than a float64 one, whose device is under autocast."""
    cast: tuple[Any, ...] = tree_map_only(Tensor, _autocast, args)
    return cast


def _get_autocast_dtypes() -> Sequence[torch.dtype]:
    has_bf16 = not torch.cuda.is_available() or torch.cuda.is_bf16_supported()
    return [torch.float16, torch.bfloat16] if has_bf16 else [torch.float16]


def _get_current_dtype(dtype: torch.dtype | None = None) -> torch.dtype:
    """Autocast's dtype. As in Apex, it is otherwise fp32, whatever ``dtype`` is."""
    for device_type in filter(torch.is_autocast_enabled, ("cuda", "cpu")):
        return torch.get_autocast_dtype(device_type)
    return torch.float32


def _autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if is_eligible and kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor
