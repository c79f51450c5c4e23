"""Apex's LAMB that keeps its own masters, and never waits for the device."""

import torch
from torch.optim.optimizer import ParamsT

from apex.optimizers._base import counted_on_device, keep_on_device
from apex.optimizers.fused_lamb import FusedLAMB
from halfstep.core.optimizer_state.step_protocol import Handover
from halfstep.core.torch_private import set_takes_grad_scaler
from halfstep.optimizers.base import Group, Plan


class FusedMixedPrecisionLamb(FusedLAMB):
    """FusedLAMB whose ``lr`` and ``step`` are tensors, and that unscales and skips for GradScaler.

    Args:
        step: how many steps have been taken.
        reduced_precision_dtype: 16-bit parameters have fp32 masters in the state, whatever it is.
    """

    reduced_precision_dtype: torch.dtype | None = None
    master_weights = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(step, int) or step < 0:
            raise ValueError(f"step must be a whole number of at least 0, got {step!r}")
        self._first_step = step
        options = bias_correction, betas, eps, weight_decay, amsgrad, adam_w_mode, grad_averaging
        super().__init__(params, lr, *options, True, max_grad_norm, use_nvlamb)
        self.reduced_precision_dtype = reduced_precision_dtype
        set_takes_grad_scaler(self, True)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        param_group.setdefault("step", self._first_step)
        keep_on_device(param_group, self.defaults)

    def plan_step(self, group: Group, handover: Handover) -> Plan:
        if not (rows := self.rows_of(group, handover)):
            return []
        keep_on_device(group, self.defaults)
        settings = self.settings_of(group, handover)
        return counted_on_device(rows, self.formula_of(group), settings, group["step"])

    def _adopt_steps(self, group: Group) -> None:
        super()._adopt_steps(group)
        keep_on_device(group, self.defaults)
