"""Apex's FusedNovoGrad, on halfstep's kernels for norms and SGD."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex.multi_tensor_apply._novograd import NovoGrad
from apex.optimizers._base import ApexOptimizer
from halfstep.core.optimizer_state.step_protocol import Handover
from halfstep.core.optimizer_state.weight_storage import State
from halfstep.optimizers.adam import checked_adam
from halfstep.optimizers.base import Group, Plan
from halfstep.optimizers.formula import Formula

_NORM = "grad_norm"


class FusedNovoGrad(ApexOptimizer):
    """NovoGrad (Ginsburg et al., 2019): Adam, with one second moment for a whole tensor::

        n = sqrt(beta2 * n^2 + (1 - beta2) * |g|^2)
        p -= lr * (m / c1 / (n / sqrt(c2) + eps) + weight_decay * p)

    Args:
        reg_inside_moment: divide the gradient, and add the decay, before it enters m.
        grad_averaging: if False, the whole gradient is added to m.
        norm_type: 0 makes n a running mean of the gradient's largest magnitude.
        init_zero: n starts at 0, not at the first gradient's norm.
    """

    state_keys = required_state = ("exp_avg",)
    moment_mode, master_weights = 1, True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "norm_type": norm_type,
            "init_zero": init_zero,
        }
        super().__init__(params, defaults, set_grad_none, amsgrad)
        self.moment_mode = int(not reg_inside_moment)

    @property
    def reg_inside_moment(self) -> bool:
        return not self.moment_mode

    def formula_of(self, group: Group) -> Formula:
        return self._novograd(group).adam

    def plan_step(self, group: Group, handover: Handover) -> Plan:
        novograd, count = self._novograd(group), int(group.get("step", 0)) + 1
        lr = self.settings_of(group, handover).lr
        params = [param for param in dict.fromkeys(group["params"]) if param.grad is not None]
        rows = self.rows_of(group, handover)
        weights, grads, momenta, copies = ([row[index] for row in rows] for index in range(4))

        def take_step() -> None:
            norms, running = novograd.norms_of(grads), []
            for param, norm in zip(params, norms, strict=True):
                state = self.state[param]
                if _NORM not in state:
                    state[_NORM] = torch.zeros_like(norm) if group["init_zero"] else norm.clone()
                state[_NORM] = state[_NORM].to(norm)
                running.append(state[_NORM])
            novograd.step([grads, weights, momenta], norms, running, lr, count, copies)
            group["step"] = count

        return [take_step]

    def load_group(self, group: Group, options: Group, states: Mapping[Tensor, State]) -> None:
        """Also load Apex's layout, where a group has a tensor of norms for fp16, then fp32."""
        lists = [iter(() if each is None else each) for each in options.pop("exp_avg_sq", ())]
        for state in (states[param] for param in group["params"]) if lists else ():
            if "exp_avg" in state:
                norm = next(lists[state["exp_avg"].dtype != torch.float16], None)
                state.update({} if norm is None else {_NORM: norm.clone()})
        super().load_group(group, options, states)

    def _novograd(self, group: Mapping[str, Any]) -> NovoGrad:
        adam = checked_adam(group, decoupled=bool(self.moment_mode))
        return NovoGrad(adam, bool(group["grad_averaging"]), group["norm_type"])
