"""Apex's FusedLAMB, on halfstep's Adam and torch's foreach ops."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex.optimizers._base import ApexOptimizer, Closure, at_least_fp32, write_back
from halfstep.amp.tensor_norms import scaled_norms, total_norm
from halfstep.core.checks import check_number
from halfstep.core.interrupts import whole_step
from halfstep.core.step_protocol import Handover
from halfstep.core.tensors import moved
from halfstep.core.torch_private import disable_dynamo
from halfstep.optimizers.adam import Adam, checked_adam
from halfstep.optimizers.base import Group, evaluate
from halfstep.optimizers.formula import Formula, Settings
from halfstep.optimizers.update import Row, Update

__all__ = ["FusedLAMB"]


class FusedLAMB(ApexOptimizer):
    """LAMB (You et al., 2019): Adam's update u, rescaled for each tensor to its weights' norm::

        p -= lr * |p| / |u| * u

    Args:
        grad_averaging: if False, the whole gradient is added to the first moment.
        max_grad_norm: clip the gradients of all groups together to this norm; 0 does not clip.
        use_nvlamb: rescale in groups with no weight decay too.
    """

    state_keys = required_state = Adam.state_keys

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(params, defaults, set_grad_none, amsgrad)
        self.adam_w_mode = int(adam_w_mode)
        self.use_nvlamb = use_nvlamb

    @disable_dynamo
    def step(self, closure: Closure = None) -> Any:
        loss = evaluate(closure)
        with whole_step(self), torch.no_grad():
            self._step_groups()
        return loss

    def _step_groups(self) -> None:
        for group in self.param_groups:
            self.check_options(group)
        trained = [self.rows_of(group, Handover()) for group in self.param_groups]
        grads = [row[1] for rows in trained for row in rows]
        divisor: float | Tensor = 1.0
        if grads and self.defaults["max_grad_norm"]:
            divisor = (total_norm(grads) / self.defaults["max_grad_norm"]).clamp_(min=1)
        for group, rows in zip(self.param_groups, trained, strict=True):
            group["step"] = group.get("step", 0) + 1
            for device in dict.fromkeys(row[0].device for row in rows):
                self._update(group, [row for row in rows if row[0].device == device], divisor)

    def _update(self, group: Group, rows: list[Row], divisor: float | Tensor) -> None:
        params, grads, firsts, *others = map(list, zip(*rows, strict=True))
        decay, weights = group["weight_decay"], at_least_fp32(params)
        if not self.adam_w_mode:
            divisor = moved(torch.as_tensor(divisor), params[0].device)
            grads, divisor = list(torch._foreach_div(at_least_fp32(grads), divisor)), 1.0
            torch._foreach_add_(grads, weights, alpha=decay)

        # Adam's update is what a step with lr = -1 makes of a weight of zero. Without averaging,
        # the first moment is Adam's divided by 1 - beta1.
        share = 1.0 if group["grad_averaging"] else 1 - group["betas"][0]
        updates = [torch.zeros_like(weight) for weight in weights]
        rows = list(zip(updates, grads, firsts, *others, strict=True))
        settings = Settings(-1 / share, divisor, step=group["step"])
        step = Update(rows, self.formula_of(group), settings)
        if share != 1:
            torch._foreach_mul_(firsts, share)
        step.run()
        if share != 1:
            torch._foreach_div_(firsts, share)
        if self.adam_w_mode:
            torch._foreach_add_(updates, weights, alpha=decay)

        if decay or self.use_nvlamb:
            weight_norms, update_norms = (scaled_norms(ts).in_order() for ts in (weights, updates))
            defined = (weight_norms != 0) & (update_norms != 0)
            torch._foreach_mul_(updates, (weight_norms / update_norms).where(defined, 1).unbind())
        torch._foreach_add_(weights, updates, alpha=-float(group["lr"]))
        write_back(params, weights)

    def formula_of(self, group: Group) -> Formula:
        check_number("max_grad_norm", group["max_grad_norm"] or 0, 0)
        return dataclasses.replace(checked_adam(group, decoupled=True), weight_decay=0.0)
