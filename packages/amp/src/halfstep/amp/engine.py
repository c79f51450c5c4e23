"""The one sequence from scaled gradients to an update: unscale, check, clip, then step or skip.

MixedPrecision, LossScaler and the Apex names are fronts on it. It does a step's work on the
device. What the host keeps, such as the loss scale's rules and the count of steps, is theirs.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from halfstep.amp._gradient_check import GradientCheck, Ranks, check_gradients, gradients_of
from halfstep.amp._refresh import refresh
from halfstep.amp.masters import Masters
from halfstep.core.step_protocol import Handover
from halfstep.core.tensors import local_shard, moved, sum_dtype
from halfstep.core.torch_private import mark_stepped

__all__ = ["StepEngine", "gradients_of", "scaled"]

_CLIP_EPS = 1e-6  # as in torch's clip_grad_norm_

Gradients = dict[Tensor, Tensor]  # by parameter


def scaled(loss: Tensor, scale: Tensor) -> Tensor:
    """The product is at least fp32, since a scale of 65,536 is already beyond fp16."""
    return loss.to(sum_dtype(loss)) * moved(scale, loss.device)


@dataclasses.dataclass
class StepEngine:
    """Steps one optimizer."""

    masters: Masters
    ranks: Ranks = None
    unscaled: GradientCheck | None = None  # once this step's gradients have been unscaled

    def unscale(self, gradients: Gradients, scale: Tensor) -> GradientCheck:
        """Put ``gradients / scale`` on the masters, and check them, in one pass."""
        return self._unscale_into(self.masters.make_targets(gradients), gradients, scale)

    def _unscale_into(
        self, targets: Gradients, gradients: Gradients, scale: Tensor
    ) -> GradientCheck:
        self.unscaled = check_gradients(
            gradients, scale.reciprocal(), targets, scale.device, self.ranks
        )
        return self.unscaled

    def step(
        self,
        step: Callable[[], Any],
        pending: tuple[Gradients, Tensor] | None,
        max_norm: float | None = None,
        checks_again: bool = False,
    ) -> tuple[GradientCheck, Any]:
        """Decide on a step, and take it by calling ``step``. Returns what that gave, too.

        ``pending`` is the gradients and their scale, or None if they were unscaled before. In that
        case, only ``checks_again`` notices what the caller has done to them since, and clips them.
        """
        divisor, gradients = None, {}
        if pending is not None and self.masters.is_fused:
            # The optimizer's own pass unscales them, so this one only reads.
            divisor = pending[1]
            check = check_gradients(
                pending[0], divisor.reciprocal(), None, divisor.device, self.ranks
            )
        elif pending is not None:
            gradients = self.masters.make_targets(pending[0])
            check = self._unscale_into(gradients, *pending)
        else:
            check = cast(GradientCheck, self.unscaled)
            if checks_again:  # the first check counts too, because a clamp would hide an inf
                gradients = self.masters.unscaled_gradients(self.masters.params())
                again = check_gradients(gradients, None, None, check.norm.device, self.ranks)
                check = check.followed_by(again)
        if max_norm is not None:
            excess = (check.norm + _CLIP_EPS).div_(max_norm).clamp_(min=1)
            divisor = excess if divisor is None else excess.mul_(divisor)
        handover = Handover(divisor, check.skipped, gradients)
        return check, self.update(step, handover, self.masters.swapped(), self.masters.is_fused)

    def update(
        self,
        step: Callable[[], Any],
        handover: Handover,
        swapped: Mapping[Tensor, Tensor],
        fused: bool,
    ) -> Any:
        """Call ``step`` with a handover, or do its work for an optimizer that is not ``fused``.

        ``swapped`` has, by parameter, the masters in the optimizer's groups that it may change.
        """
        optimizer: Any = self.masters.optimizer
        if fused:
            copies = {master: param for param, master in swapped.items()}
            optimizer.handover = handover._replace(copies=copies) if copies else handover
            try:
                return step()
            finally:
                optimizer.handover = None

        if swapped and self.masters.lasting:
            refresh(swapped)
        if handover.found_inf:  # here the host waits for the device
            mark_stepped(optimizer)
            return None
        if handover.grad_scale is not None:
            by_device: dict[torch.device, list[Tensor]] = {}
            for grad in map(local_shard, handover.gradients.values()):
                by_device.setdefault(grad.device, []).append(grad)
            for device, grads in by_device.items():
                torch._foreach_div_(grads, moved(handover.grad_scale, device))
        result = step()
        self.round_masters(swapped)
        return result

    @torch.no_grad()
    def round_masters(self, swapped: Mapping[Tensor, Tensor]) -> None:
        if swapped:
            torch._foreach_copy_(list(swapped), list(swapped.values()))

    def end_step(self) -> None:
        self.masters.free_gradients()
        self.unscaled = None
