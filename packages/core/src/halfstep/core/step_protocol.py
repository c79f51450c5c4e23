"""How halfstep.amp works with the other op packages, without any importing another."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from torch import Tensor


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
