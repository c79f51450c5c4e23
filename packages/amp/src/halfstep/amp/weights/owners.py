"""Leads from a weight to the object that looks after its gradient."""

import weakref
from typing import Any

from torch import Tensor

# The StepGradients of each MixedPrecision. A backward pass may reach the weights of any of them.
owners: "weakref.WeakSet[Any]" = weakref.WeakSet()


def unscale_gradient_of(weight: Tensor) -> None:
    """Give a weight's master the gradient, because that is about to be read."""
    for owner in list(owners) if weight.grad is not None else ():
        if any(weight is param for param in owner.engine.masters.params()):
            owner.unscale()
            return
