"""Leads from a weight to the optimizer that looks after its gradient."""

import weakref
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from halfstep.amp.step.gradients import StepGradients

# One for each MixedPrecision. A backward pass may reach the weights of any of them.
all_step_gradients: "weakref.WeakSet[StepGradients]" = weakref.WeakSet()


def unscale_gradient_of(weight: Tensor) -> None:
    """Give a weight's master the gradient, because that is about to be read."""
    for gradients in list(all_step_gradients) if weight.grad is not None else ():
        if any(weight is param for param in gradients.engine.masters.params()):
            gradients.unscale()
            return
