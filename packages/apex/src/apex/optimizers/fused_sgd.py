"""Apex's FusedSGD, in torch's foreach ops."""

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex.optimizers._base import ApexOptimizer, at_least_fp32, write_back
from halfstep.core.checks import check_float, check_number
from halfstep.core.step_protocol import Handover
from halfstep.optimizers.base import Group, Plan

__all__ = ["FusedSGD"]


class FusedSGD(ApexOptimizer):
    """``torch.optim.SGD``'s formula, computed in at least fp32.

    Args:
        wd_after_momentum: add ``weight_decay * p`` to the update, so that it gains no momentum.
        materialize_master_grads: False only saved Apex a copy; the steps are the same.
    """

    state_keys = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(params, defaults, set_grad_none)
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads

    def plan_step(self, group: Group, handover: Handover) -> Plan:
        self.check_options(group)
        params = [param for param in dict.fromkeys(group["params"]) if param.grad is not None]
        for param in params:
            check_float("each gradient given to FusedSGD", param.grad)
        return [lambda: self._update(group, params)] if params else []

    @torch.no_grad()
    def _update(self, group: Group, params: list[Tensor]) -> None:
        weights, changes = at_least_fp32(params), at_least_fp32([param.grad for param in params])
        decay, momentum = group["weight_decay"], group["momentum"]
        if decay and not self.wd_after_momentum:
            changes = list(torch._foreach_add(changes, weights, alpha=decay))
        if momentum:
            buffers = self._advance_momentum(group, params, changes)
            if group["nesterov"]:
                buffers = list(torch._foreach_add(changes, buffers, alpha=momentum))
            changes = buffers
        if decay and self.wd_after_momentum:
            changes = list(torch._foreach_add(changes, weights, alpha=decay))
        torch._foreach_add_(weights, changes, alpha=-float(group["lr"]))
        write_back(params, weights)

    def _advance_momentum(
        self, group: Group, params: list[Tensor], grads: list[Tensor]
    ) -> list[Tensor]:
        is_new = ["momentum_buffer" not in self.state[param] for param in params]
        buffers = [self.fit_state(param)["momentum_buffer"] for param in params]
        torch._foreach_mul_(buffers, group["momentum"])
        torch._foreach_add_(buffers, grads, alpha=1 - group["dampening"])
        for buffer, grad, new in zip(buffers, grads, is_new, strict=True):
            if new:  # the first gradient is not dampened
                buffer.copy_(grad)
        return buffers

    def check_options(self, group: Group, least_lr: float = -math.inf) -> None:
        if not isinstance(group["lr"], Tensor):
            check_number("lr", group["lr"], least_lr)
        for name in ("momentum", "dampening", "weight_decay"):
            check_number(name, group[name], 0)
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")
        if group.get("maximize"):
            raise ValueError("FusedSGD does not have maximize=True; torch.optim.SGD does")
