"""Lets fused ops step outside the torch modes that amp puts around a forward pass."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")


def is_avoidable(mode: object) -> bool:
    """Whether this is one of amp's modes, which would only slow down ops that widen themselves."""
    return hasattr(mode, "_halfstep_avoidable")


def outside_function_mode(op: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    """Spare an op amp's function mode, which is called even to read a tensor's shape."""

    @functools.wraps(op)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
        if (
            torch.compiler.is_compiling()
            or not torch._C._is_torch_function_mode_enabled()
            or not is_avoidable(torch.overrides._get_current_function_mode())
        ):
            return op(*args, **kwargs)
        with torch.overrides._pop_mode_temporarily():
            return op(*args, **kwargs)

    return wrapper
