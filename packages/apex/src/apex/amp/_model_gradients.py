"""Lets a script use the gradients of an O2 model's own weights, which Apex leaves scaled."""

from typing import cast

import torch
from torch import Tensor

from halfstep.amp.step.scaled_gradient import (
    allow_wide_gradients,
    are_intact,
    become,
    mark_scaled,
    mixed_scales_error,
    scale_in,
)
from halfstep.amp.weights.masters import Masters, params_of
from halfstep.core.torch_private import version_of

# An attribute of a weight's gradient: its version when it was copied to the master.
_COUNTED = "_halfstep_counted"


class ModelGradients:
    """On a read, a weight's gradient becomes its master's: unscaled, and edits take effect."""

    def __init__(self, masters: Masters) -> None:
        self._masters = masters
        self._shared: dict[Tensor, Tensor] = {}  # by weight

    def note_unscaled(self, scale: Tensor) -> None:
        """Record that the masters now hold the weights' gradients, divided by this scale."""
        params = [param for param in self._pairs() if param.grad is not None]
        mark_scaled(params, scale, self._share)
        with torch.DisableTorchFunctionSubclass():
            for grad in (param.grad for param in params):
                vars(grad)[_COUNTED] = version_of(cast(Tensor, grad))

    @torch.no_grad()
    def gather(self) -> None:
        """Apply any changes to the weights' gradients since then to the masters' gradients."""
        shared, self._shared = self._shared, {}
        allow_wide_gradients(shared, False)
        pairs = self._pairs()
        self._check_intact(pairs)
        for param, master in pairs.items():
            grad = param.grad
            if param in shared:
                if grad is not shared[param]:
                    master.grad = None if grad is None else grad.float()
            elif grad is None or _is_counted(grad):
                continue
            else:  # from a plain backward(), or from another optimizer's scale_loss
                true = grad.to(master.dtype, copy=True)
                master.grad = true if master.grad is None else master.grad + true
            if grad is not None:
                vars(grad)[_COUNTED] = version_of(grad)

    def _share(self) -> None:
        with self._masters.unwatched():
            self._check_intact(pairs := self._pairs())
            for param, master in pairs.items():
                grad, true = param.grad, master.grad
                if grad is not None and true is not None and scale_in(grad) is not None:
                    master.grad = self._shared[param] = become(grad, true)
        allow_wide_gradients(self._shared, True)

    def _check_intact(self, pairs: dict[Tensor, Tensor]) -> None:
        if not are_intact(param.grad for param in pairs if param.grad is not None):
            for param, master in pairs.items():
                param.grad = master.grad = None
            raise mixed_scales_error()

    def _pairs(self) -> dict[Tensor, Tensor]:
        pairs = zip(self._masters.params(), params_of(self._masters.optimizer), strict=True)
        return {param: master for param, master in pairs if master is not param}


def _is_counted(grad: Tensor) -> bool:
    version = vars(grad).get(_COUNTED)
    return version is not None and (scale_in(grad) is not None or version == version_of(grad))
