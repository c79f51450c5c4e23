"""Apex's FusedLAMB, on halfstep's LAMB kernels."""

from typing import Any

from torch.optim.optimizer import ParamsT

from apex.optimizers._base import ApexOptimizer
from halfstep.core.optimizer_state.step_protocol import Handover
from halfstep.optimizers.base import Group, Plan
from halfstep.optimizers.formula import Formula
from halfstep.optimizers.gradient_norm import clipping_divisor, gradient_norm
from halfstep.optimizers.lamb import Lamb, checked_lamb
from halfstep.optimizers.update import Update


class FusedLAMB(ApexOptimizer):
    """LAMB (You et al., 2019): Adam's update u, rescaled for each tensor to its weights' norm::

        p -= lr * |p| / |u| * u

    Args:
        grad_averaging: if False, the whole gradient is added to the first moment.
        max_grad_norm: clip the gradients of all groups together to this norm; 0 does not clip.
        use_nvlamb: rescale in groups with no weight decay too.
    """

    state_keys = required_state = Lamb.state_keys
    adam_w_mode, use_nvlamb = 1, False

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

    def formula_of(self, group: Group) -> Formula:
        return checked_lamb(group, bool(self.adam_w_mode), self.use_nvlamb)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for group in saved["param_groups"]:  # the one in force: halfstep's FusedLAMB reads it
            group["max_grad_norm"] = self.defaults["max_grad_norm"]
        return saved

    def complete_handover(self, handover: Handover) -> Handover:
        """Fold clipping into the scale. As in Apex, all groups use the constructor's limit."""
        if not (max_norm := self.defaults["max_grad_norm"]):
            return handover
        rows = [row for group in self.param_groups for row in self.rows_of(group, handover)]
        if not rows:
            return handover
        scale = handover.grad_scale
        divisor = clipping_divisor(gradient_norm(rows, scale), max_norm)
        return handover._replace(grad_scale=divisor if scale is None else divisor * scale)

    def plan_step(self, group: Group, handover: Handover) -> Plan:
        count = group.get("step", 0) + 1
        settings = self.settings_of(group, handover)._replace(step=int(count))
        update = Update(self.rows_of(group, handover), self.formula_of(group), settings)
        return [update.run, lambda: group.update(step=count)]
