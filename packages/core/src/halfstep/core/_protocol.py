"""How halfstep.amp works with the other op packages, without any importing another."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, ParamSpec, Protocol

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")


class Handover(NamedTuple):
    """What a loss scaler tells an optimizer for one step. Scale and flag are scalars."""

    grad_scale: Tensor | None  # gradients are divided by it
    found_inf: Tensor | None  # where not zero, the step changes nothing
    gradients: Mapping[Tensor, Tensor]  # by parameter, to be used in place of its ``grad``


class FusedOptimizer(Protocol):
    """An optimizer that unscales, skips and keeps master weights by itself, on the device."""

    _handover: Handover | None  # set only around a call of ``step``

    def _keep_masters(self, enabled: bool, unrounded: Mapping[Tensor, Tensor]) -> None:
        """Follow a cast of the parameters, starting masters from their values before it."""

    def _master_of(self, param: Tensor) -> Tensor | None:
        """The fp32 master of a 16-bit parameter, if it has one. It may be stale."""


def is_fused(optimizer: object) -> bool:
    """Whether this is a FusedOptimizer."""
    # Of the class: a wrapper that forwards attribute reads would swallow the handover.
    return hasattr(type(optimizer), "_handover")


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
