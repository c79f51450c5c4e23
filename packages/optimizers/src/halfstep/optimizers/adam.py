"""Adam's formula, and the checks of its options."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.core.checks import check_finite, check_number
from halfstep.core.chunks import Scratch, batches
from halfstep.core.optimizer_state.compact_moments import floor_under
from halfstep.core.optimizer_state.weight_storage import refresh_master
from halfstep.core.tensors import fp32_scalar, is_plain
from halfstep.core.torch_private import fused_adam_, fused_adamw_
from halfstep.optimizers.formula import Columns, Formula, Settings

__all__ = ["Adam", "checked_adam"]

_HUGE_STEP_COUNT = 1e30  # both bias corrections are 1 by then


@dataclasses.dataclass
class Adam(Formula):
    """The formula of FusedAdam's docstring, with the variations that Apex has."""

    name = "adam"
    state_keys = ("exp_avg", "exp_avg_sq")

    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool = True  # if not, weight_decay * weight is added to the gradient
    bias_correction: bool = True
    # Apex's formula of 2019 folds both bias corrections into lr, so they act on eps and decay too.
    folds_corrections: bool = False
    eps_inside_root: bool = False  # sqrt(v + eps) in place of sqrt(v) + eps

    def apply(
        self, weight: Tensor, grad: Tensor, *state: Tensor, lr: float | Tensor, step: Tensor
    ) -> Sequence[Tensor]:
        decays = bool(self.weight_decay)  # only finite weights decay: -inf would become NaN
        decaying = weight.nan_to_num(0.0, 0.0, 0.0) if decays else weight
        if decays and not self.decoupled:
            grad = grad.add(decaying, alpha=self.weight_decay)
        exp_avg = state[0].lerp(grad, 1 - self.beta1)
        exp_avg_sq = (state[1] * self.beta2).addcmul(grad, grad, value=1 - self.beta2)

        correction1, correction2 = self.corrections(step)
        root = (exp_avg_sq + self.eps if self.eps_inside_root else exp_avg_sq).sqrt()
        rate, decay_rate = lr / correction1, lr
        if self.folds_corrections:
            rate = decay_rate = rate * correction2.sqrt()
        else:
            root = root / correction2.sqrt()
        change = rate * (exp_avg / (root if self.eps_inside_root else root + self.eps))
        if decays and self.decoupled:
            change = change + decay_rate * self.weight_decay * decaying
        return weight - change, exp_avg, exp_avg_sq

    def constants(self) -> Sequence[float]:
        rates = (1 - self.beta1, self.beta2, 1 - self.beta2)
        epsilons = (self.eps, 0.0) if self.eps_inside_root else (0.0, self.eps)
        return *rates, *self.log_betas(), *epsilons, *self.decays(), float(self.folds_corrections)

    def for_probe(self) -> Formula:
        return Adam(0.8, 0.9, 1e-3, 0.1)

    def apply_with_torch_kernel(self, columns: Columns, settings: Settings) -> bool:
        device = columns.weights[0].device
        tensors = itertools.chain(columns.weights, columns.grads, *columns.states, columns.copies)
        is_usual = not (self.folds_corrections or self.eps_inside_root)
        if not (is_usual and device.type in ("cpu", "cuda") and all(map(is_plain, tensors))):
            return False
        if not self.bias_correction:
            steps = [fp32_scalar(_HUGE_STEP_COUNT, device)] * len(columns.steps)
            columns = columns._replace(steps=steps)
        _run_torch_adam(self, columns, settings)
        return True

    def ignores_subnormals(self) -> bool:
        """True if eps dominates subnormal moments, which appear where gradients stay zero."""
        lost_square = 2.0**-126 / (1 - self.beta2) if self.beta2 < 1 else math.inf
        return (lost_square if self.eps_inside_root else math.sqrt(lost_square)) < self.eps * 2**-24

    def moment_floor(self) -> int:
        """The floor of compact second moments. Its corrected root is always under 0.4% of eps."""
        return floor_under((1 - self.beta2) * min(self.eps / 256, 1.0) ** 2)

    def corrections(self, step: Tensor) -> list[Tensor]:
        """Each 1 - beta^step, in a form that stays accurate when beta is close to 1."""
        return [-torch.expm1(step * log) for log in self.log_betas()]

    def decays(self) -> tuple[float, float]:
        """The decay that is added to the gradient, and the one that is added to the update."""
        return (0.0, self.weight_decay) if self.decoupled else (self.weight_decay, 0.0)

    def log_betas(self) -> list[float]:
        betas = (self.beta1, self.beta2) if self.bias_correction else (0, 0)
        return [math.log(beta) if beta else -math.inf for beta in betas]


def checked_adam(group: Mapping[str, Any], decoupled: bool) -> Adam:
    """The formula for a parameter group's options."""
    betas = group["betas"]
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise ValueError(f"betas must be a pair of numbers, got {betas!r}")
    for index, beta in enumerate(betas):
        check_number(f"betas[{index}]", beta, 0, 1)
        if beta == 1:
            raise ValueError(f"betas[{index}] must be less than 1")
    for name in ("eps", "weight_decay"):
        check_finite(name, group[name], 0)
    for name in ("amsgrad", "maximize"):
        if group.get(name):
            raise ValueError(f"FusedAdam does not have {name}=True; torch.optim.AdamW does")
    options = group["eps"], group["weight_decay"], bool(decoupled), bool(group["bias_correction"])
    return Adam(betas[0], betas[1], *options)


def _run_torch_adam(adam: Adam, columns: Columns, settings: Settings) -> None:
    """Run torch's own fused Adam on fp32 copies that are small enough to stay in cache."""
    wide, device = columns.states[0][0].dtype, columns.weights[0].device
    grad_scale: Any = settings.grad_scale
    if not isinstance(grad_scale, Tensor):
        grad_scale = None if grad_scale == 1 else fp32_scalar(grad_scale, device)

    # torch's decay turns a weight of -inf into NaN, except in its AdamW for CPUs. So decay here.
    adds_decay = bool(adam.weight_decay) and not adam.decoupled
    shrinks = bool(adam.weight_decay) and adam.decoupled and device.type != "cpu"
    decaying = Scratch(columns.weights, wide) if adds_decay else None
    shrinkage = _shrinkage(adam, settings, wide, device) if shrinks else None

    # Given a scale, torch overwrites the gradients with unscaled ones, so it must get copies.
    copies_grads = adds_decay or grad_scale is not None or columns.grads[0].dtype != wide
    wide_grads = Scratch(columns.grads, wide) if copies_grads else None
    wide_weights = Scratch(columns.weights, wide) if columns.weights[0].dtype != wide else None
    refreshes = settings.refresh and columns.copies
    rounded = Scratch(columns.weights, columns.copies[0].dtype) if refreshes else None
    fused_adam = fused_adamw_ if adam.decoupled else fused_adam_
    options: dict[str, Any] = {"lr": settings.lr, "beta1": adam.beta1, "beta2": adam.beta2}
    options |= {"eps": adam.eps, "amsgrad": False, "maximize": False, "grad_scale": grad_scale}
    options["weight_decay"] = 0.0 if adds_decay or shrinks else adam.weight_decay
    options["found_inf"] = None if settings.found_inf is None else (settings.found_inf != 0).float()

    lists = (columns.weights, columns.grads, *columns.states, columns.copies)
    for indices, (weights, grads, exp_avgs, exp_avg_sqs, copies) in batches(*lists):
        if rounded:
            for operands in zip(weights, copies, rounded.copy_of(weights), strict=True):
                refresh_master(*operands)
        updated = wide_weights.copy_of(weights) if wide_weights else weights
        grads = wide_grads.copy_of(grads) if wide_grads else grads
        if decaying:
            terms = decaying.copy_of(weights)
            decaying.in_use.nan_to_num_(0.0, 0.0, 0.0).mul_(settings.grad_scale)
            torch._foreach_add_(grads, terms, alpha=adam.weight_decay)
        if shrinkage is not None:
            torch._foreach_mul_(updated, shrinkage)
        steps = [columns.steps[index] for index in indices]
        fused_adam(updated, grads, exp_avgs, exp_avg_sqs, [], steps, **options)
        if wide_weights:
            torch._foreach_copy_(weights, updated)
        if copies:
            torch._foreach_copy_(copies, updated)


def _shrinkage(adam: Adam, settings: Settings, dtype: torch.dtype, device: torch.device) -> Tensor:
    """What decoupled decay multiplies the weights by; 1 in a step that is skipped."""
    factor = 1 - torch.full((), adam.weight_decay, dtype=dtype, device=device) * settings.lr
    return factor if settings.found_inf is None else factor.where(settings.found_inf == 0, 1)
