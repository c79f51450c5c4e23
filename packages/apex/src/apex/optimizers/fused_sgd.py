"""Apex's FusedSGD, on halfstep's SGD kernels."""

import math

from torch import Tensor
from torch.optim.optimizer import ParamsT, required

from apex.optimizers._base import ApexOptimizer
from halfstep.core.optimizer_state.step_protocol import Handover
from halfstep.optimizers.base import Group, Plan
from halfstep.optimizers.formula import Formula
from halfstep.optimizers.sgd import MomentumSgd, checked_sgd, sgd_state_keys
from halfstep.optimizers.update import Update


class FusedSGD(ApexOptimizer):
    """``torch.optim.SGD``'s formula, computed in at least fp32.

    Args:
        lr: may be left out if each group has its own.
        wd_after_momentum: add ``weight_decay * p`` to the update, so that it gains no momentum.
        materialize_master_grads: False only saved Apex a copy; the steps are the same.
    """

    state_keys = MomentumSgd.state_keys
    wd_after_momentum = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        defaults = {
            "lr": required if lr is None else lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(params, defaults, set_grad_none)
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads

    def check_options(self, group: Group, least_lr: float = -math.inf) -> None:
        """With no default ``lr``, torch requires one of each group."""
        super().check_options({**group, "lr": 0} if group["lr"] is required else group, least_lr)

    def formula_of(self, group: Group) -> Formula:
        if group.get("maximize"):
            raise ValueError("FusedSGD does not have maximize=True; torch.optim.SGD does")
        return checked_sgd(group, decays_late=self.wd_after_momentum)

    def state_keys_of(self, group: Group | None) -> tuple[str, ...]:
        return sgd_state_keys(group)

    def complete_handover(self, handover: Handover) -> Handover:
        """Check all groups first: a buffer left by a rejected step would dampen the next."""
        for group in self.param_groups:
            self.check_options(group)
            for param in group["params"]:
                if param.grad is not None and param.grad.is_sparse:
                    self.refuse_sparse(param)
        return handover

    def plan_step(self, group: Group, handover: Handover) -> Plan:
        """Plan a group's step. A parameter with no momentum buffer is at its first step."""
        formula, settings = self.formula_of(group), self.settings_of(group, handover)
        by_step: dict[int, list[Tensor]] = {}
        for param in group["params"]:
            is_new = "momentum_buffer" not in self.state.get(param, ())
            by_step.setdefault(1 if is_new else 2, []).append(param)
        rows = {
            step: self.rows_of({**group, "params": ps}, handover) for step, ps in by_step.items()
        }
        return [Update(rows[step], formula, settings._replace(step=step)).run for step in rows]
