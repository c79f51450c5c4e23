"""Lets a script use the gradients of an O2 model's own weights, which Apex leaves scaled."""

import weakref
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
from halfstep.core.torch_private import disable_dynamo, version_of

# An attribute of a weight's gradient: its version when it was copied to the master.
_COUNTED = "_halfstep_counted"
_OWNER = "_halfstep_owner"


class ModelGradients:
    """On a read, a weight's gradient becomes its master's: unscaled, and edits take effect."""

    def __init__(self, masters: Masters) -> None:
        self._masters = masters
        self._shared: dict[Tensor, Tensor] = {}  # by weight
        self._counted: set[Tensor] = set()  # the weights whose gradients the masters have just got

    def note_unscaled(self, scale: Tensor) -> None:
        """Record that the masters now hold the weights' gradients, divided by this scale."""
        params = [param for param in self._pairs() if param.grad is not None]
        mark_scaled(params, scale, self._share)
        self._counted = set(params)
        with torch.DisableTorchFunctionSubclass():
            for grad in (param.grad for param in params):
                vars(grad)[_COUNTED] = version_of(cast(Tensor, grad))
                vars(grad)[_OWNER] = weakref.ref(self)

    @disable_dynamo
    @torch.no_grad()
    def gather(self) -> None:
        """Apply any changes to the weights' gradients since then to the masters' gradients."""
        shared, counted, self._shared, self._counted = self._shared, self._counted, {}, set()
        allow_wide_gradients(shared, False)
        pairs = self._pairs()
        self._check_intact(pairs)
        for param, master in pairs.items():
            grad = param.grad
            if param in shared or param in counted:
                is_kept = grad is shared[param] if param in shared else _is_counted(grad)
                if not is_kept:  # it was cleared or replaced
                    master.grad = None if grad is None else grad.to(master.dtype, copy=True)
            elif grad is None or _is_counted(grad):
                continue
            else:  # from a plain backward(), or from another optimizer's scale_loss
                true = grad.to(master.dtype, copy=True)
                master.grad = true if master.grad is None else master.grad + true
            if grad is not None and scale_in(grad) is None:
                vars(grad).update({_COUNTED: version_of(grad), _OWNER: weakref.ref(self)})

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


def drop_if_counted(param: Tensor) -> None:
    """Another optimizer's pass is about to add to this gradient, which a master may have."""
    reference = None if param.grad is None else vars(param.grad).get(_OWNER)
    if reference is not None and (owner := reference()) is not None:
        if owner._counted or owner._shared:
            owner.gather()
        if _is_counted(param.grad):
            param.grad = None


def _is_counted(grad: Tensor | None) -> bool:
    if grad is None:
        return False
    version = vars(grad).get(_COUNTED)
    return version is not None and (scale_in(grad) is not None or version == version_of(grad))
