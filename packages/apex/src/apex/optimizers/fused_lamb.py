"""Apex's FusedLAMB, in torch's foreach ops."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex.optimizers._base import (
    Closure,
    Group,
    WideStateOptimizer,
    evaluate,
    refuse_amsgrad,
    widened,
    write_back,
)
from halfstep.amp.tensor_norms import scaled_norms
from halfstep.core.checks import check_number
from halfstep.core.tensors import moved
from halfstep.optimizers._state import check_options

__all__ = ["FusedLAMB"]


class FusedLAMB(WideStateOptimizer):
    """LAMB (You et al., 2019): Adam's update u, rescaled for each tensor to its weights' norm::

        p -= lr * |p| / |u| * u

    Args:
        grad_averaging: if False, the whole gradient is added to the first moment.
        max_grad_norm: clip the gradients of all groups together to this norm; 0 does not clip.
        use_nvlamb: rescale in groups with no weight decay too.
    """

    _required_state = ("exp_avg", "exp_avg_sq")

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
        refuse_amsgrad(self, amsgrad)
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(params, defaults, set_grad_none)
        self.adam_w_mode = int(adam_w_mode)
        self.use_nvlamb = use_nvlamb

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        loss = evaluate(closure)
        trained = [self._trained(group) for group in self.param_groups]
        grads: list[Any] = [param.grad for params in trained for param in params]
        divisor = torch.ones(())
        if grads and self.defaults["max_grad_norm"]:
            norm = scaled_norms([scaled_norms(grads).values]).values[0]
            divisor = (norm / self.defaults["max_grad_norm"]).clamp_(min=1)
        for group, params in zip(self.param_groups, trained, strict=True):
            group["step"] = group.get("step", 0) + 1
            for device in dict.fromkeys(param.device for param in params):
                self._update(group, [p for p in params if p.device == device], divisor)
        return loss

    def _update(self, group: Group, params: list[Tensor], divisor: Tensor) -> None:
        (beta1, beta2), decay = group["betas"], group["weight_decay"]
        weights = widened(params)
        grads = widened([param.grad for param in params])
        grads = list(torch._foreach_div(grads, moved(divisor, params[0].device)))
        if not self.adam_w_mode:
            torch._foreach_add_(grads, weights, alpha=decay)

        firsts = [self._wide_state(param, "exp_avg") for param in params]
        seconds = [self._wide_state(param, "exp_avg_sq") for param in params]
        torch._foreach_mul_(firsts, beta1)
        torch._foreach_add_(firsts, grads, alpha=1 - beta1 if group["grad_averaging"] else 1)
        torch._foreach_mul_(seconds, beta2)
        torch._foreach_addcmul_(seconds, grads, grads, value=1 - beta2)

        corrections = [
            1 - beta ** group["step"] if group["bias_correction"] else 1 for beta in (beta1, beta2)
        ]
        roots = torch._foreach_div(seconds, corrections[1])
        torch._foreach_sqrt_(roots)
        torch._foreach_add_(roots, group["eps"])
        updates = list(torch._foreach_div(firsts, corrections[0]))
        torch._foreach_div_(updates, roots)
        if self.adam_w_mode:
            torch._foreach_add_(updates, weights, alpha=decay)

        if decay or self.use_nvlamb:
            weight_norms, update_norms = (
                scaled_norms(weights).in_order(),
                scaled_norms(updates).in_order(),
            )
            defined = (weight_norms != 0) & (update_norms != 0)
            torch._foreach_mul_(updates, (weight_norms / update_norms).where(defined, 1).unbind())
        torch._foreach_add_(weights, updates, alpha=-float(group["lr"]))
        write_back(params, weights)

    def _check_options(self, group: Group) -> None:
        check_options(group)
        check_number("max_grad_norm", group["max_grad_norm"] or 0, 0)
