"""Lets fused ops step outside the torch modes that amp puts around a forward pass."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from halfstep.core import torch_private
from halfstep.core.torch_private import (
    count_dispatch_modes,
    has_function_mode,
    put_function_mode,
    take_function_mode,
)

__all__ = ["PRECISION", "is_avoidable", "is_kept_in_fp32", "outside_function_mode", "outside_modes"]

PRECISION = "_halfstep_precision"  # the attribute in which amp says how a module's forward runs

Arguments = ParamSpec("Arguments")


def is_avoidable(mode: object) -> bool:
    """Whether this is one of amp's modes or wrappers, which halfstep's own ops do not need."""
    return hasattr(mode, "avoidable_by_halfstep")


def is_kept_in_fp32(module: torch.nn.Module) -> bool:
    """Whether amp runs this module on fp32 inputs with autocast off, as ``keep_fp32`` asks."""
    return getattr(getattr(module, PRECISION, None), "inputs", None) is torch.float32


def outside_function_mode(op: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    """Run an op outside amp's function mode, which slows even the reading of a tensor's shape."""

    @functools.wraps(op)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
        if torch.compiler.is_compiling() or not has_function_mode():
            return op(*args, **kwargs)
        if (mode := _take_function_mode()) is None:
            return op(*args, **kwargs)
        try:
            return op(*args, **kwargs)
        finally:
            put_function_mode(mode)

    return wrapper


class outside_modes:
    """Suspends amp's function and dispatch modes, around ops that upcast their own inputs."""

    _function_mode = _dispatch_mode = None

    def __enter__(self) -> None:
        if has_function_mode():
            self._function_mode = _take_function_mode()
        if count_dispatch_modes() and is_avoidable(torch_private.current_dispatch_mode()):
            self._dispatch_mode = torch_private.take_dispatch_mode()

    def __exit__(self, *error: object) -> None:
        if self._dispatch_mode is not None:
            torch_private.put_dispatch_mode(self._dispatch_mode)
        if self._function_mode is not None:
            put_function_mode(self._function_mode)


def _take_function_mode() -> Any:
    """Take the top mode off the stack and return it, if it is amp's."""
    mode = take_function_mode()
    if is_avoidable(mode):
        return mode
    put_function_mode(mode)
    return None
