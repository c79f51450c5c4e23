"""LAMB's formula, and the checks of its options."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core.checks import check_number
from halfstep.optimizers.adam import Adam, checked_adam
from halfstep.optimizers.formula import Formula, stepped, with_decay

__all__ = ["Lamb", "checked_lamb"]


@dataclasses.dataclass
class Lamb(Formula):
    """The formula of FusedLAMB's docstring. Its clipping is the optimizer's work."""

    name = "lamb"
    state_keys = Adam.state_keys
    takes_two_passes = True

    adam: Adam  # for its options
    grad_averaging: bool
    rescales: bool

    def measure(
        self, weight: Tensor, grad: Tensor, *state: Tensor, step: Tensor
    ) -> Sequence[Tensor]:
        adam, weight = self.adam, weight.nan_to_num(0.0, 0.0, 0.0)  # leave -inf masks out of norms
        if adam.weight_decay and not adam.decoupled:
            grad = grad.add(weight, alpha=adam.weight_decay)
        exp_avg = (state[0] * adam.beta1).add_(grad, alpha=self._gradient_share())
        exp_avg_sq = (state[1] * adam.beta2).addcmul_(grad, grad, value=1 - adam.beta2)
        direction = self._direction(weight, exp_avg, exp_avg_sq, step)
        return torch.stack([weight.square().sum(), direction.square().sum()]), exp_avg, exp_avg_sq

    def move(
        self, weight: Tensor, *state: Tensor, lr: float | Tensor, step: Tensor, sums: Tensor
    ) -> Tensor:
        if self.rescales:
            norms = sums.sqrt()
            lr = lr * (norms[0] / norms[1]).where(norms.all() & norms.isfinite().all(), 1)
        return stepped(weight, self._direction(weight, state[0], state[1], step), lr)

    def constants(self) -> Sequence[float]:
        adam = self.adam
        rates = (adam.beta1, self._gradient_share(), adam.beta2, 1 - adam.beta2)
        return *rates, *adam.log_betas(), adam.eps, *adam.decays(), float(self.rescales)

    def for_probe(self) -> Formula:
        return Lamb(Adam(0.8, 0.9, 1e-3, 0.1), True, True)

    def ignores_subnormals(self) -> bool:
        return self.adam.ignores_subnormals()

    def _gradient_share(self) -> float:
        return 1 - self.adam.beta1 if self.grad_averaging else 1.0

    def _direction(
        self, weight: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: Tensor
    ) -> Tensor:
        correction1, correction2 = self.adam.corrections(step)
        root = exp_avg_sq.sqrt().div_(correction2.sqrt()).add_(self.adam.eps)
        return with_decay((exp_avg / correction1).div_(root), weight, self.adam.decays()[1])


def checked_lamb(group: Mapping[str, Any], decoupled: bool, use_nvlamb: bool) -> Lamb:
    """The formula for a parameter group's options."""
    check_number("max_grad_norm", group["max_grad_norm"] or 0, 0)
    for name in ("amsgrad", "maximize"):
        if group.get(name):
            raise ValueError(f"FusedLAMB does not have {name}=True")
    adam = checked_adam(group, decoupled)
    return Lamb(adam, bool(group["grad_averaging"]), bool(adam.weight_decay or use_nvlamb))
