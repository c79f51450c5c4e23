"""How halfstep.amp hands a step to an optimizer, though neither package imports the other."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

__all__ = ["Handover", "TakesHandover", "can_fuse", "is_fused"]


class Handover(NamedTuple):
    """What a loss scaler tells an optimizer for one step. Scale and flag are scalars."""

    grad_scale: Tensor | None = None  # gradients are divided by it
    found_inf: Tensor | None = None  # where not zero, the step changes nothing
    gradients: Mapping[Tensor, Tensor] = {}  # by parameter, to be used in place of its ``grad``
    # For each fp32 master that was put into the optimizer's groups: its 16-bit weight.
    copies: Mapping[Tensor, Tensor] = {}
    grad_norm: Tensor | None = None  # of all the unscaled gradients, before any clipping
    max_norm: float | None = None  # what ``grad_scale`` clips that norm to


class TakesHandover(Protocol):
    """An optimizer that unscales, skips and keeps master weights by itself, on the device."""

    takes_handover: bool
    master_weights: bool
    handover: Handover | None  # set only around a call of ``step``

    def declines_handover(self) -> bool:
        """Whether it must be stepped like any other optimizer for now."""

    def keep_masters(self, enabled: bool, unrounded: Mapping[Tensor, Tensor]) -> None:
        """Update the state after the parameters were cast. Masters start from ``unrounded``."""

    def keep_remainder(self, param: Tensor, exact: Tensor) -> bool:
        """Store a just-rounded weight's remainder. Returns whether ``exact`` can now be freed."""

    def fit_state(self, param: Tensor) -> dict[str, Any]:
        """A parameter's complete state, which holds the entries of its weight storage."""


def can_fuse(optimizer: object) -> bool:
    # The class is asked, because a wrapper that forwards attribute reads would lose the handover.
    return getattr(type(optimizer), "takes_handover", False)


def is_fused(optimizer: Any) -> bool:
    return can_fuse(optimizer) and not optimizer.declines_handover()
