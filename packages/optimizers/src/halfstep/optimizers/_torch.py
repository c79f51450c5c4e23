"""Adam in PyTorch ops. Only on a CPU, where that costs nothing, is a value read back."""

import itertools
import math

import torch
from torch import Tensor

from halfstep.core.chunks import Scratch, batches
from halfstep.core.tensors import is_plain
from halfstep.core.weight_storage import refresh_master
from halfstep.optimizers._arguments import Columns, Settings

_DEVICES_WITH_FUSED_ADAM = ("cpu", "cuda")
_ENDLESS_STEPS = 1e30  # both bias corrections are 1 by then


def adam(columns: Columns, settings: Settings) -> None:
    first = columns.weights[0]
    if first.is_cpu:
        if settings.found_inf is not None and settings.found_inf.item():
            return
        lr, grad_scale = float(settings.lr), float(settings.grad_scale)
        settings = settings._replace(lr=lr, grad_scale=grad_scale, found_inf=None)

    columns = columns._replace(steps=_advance(columns, settings))
    if (
        first.device.type in _DEVICES_WITH_FUSED_ADAM
        and not (settings.folds_corrections or settings.eps_inside_root)
        and all(map(is_plain, itertools.chain(*columns[:5])))
    ):
        _update_in_batches(columns, settings)
    else:
        for index in range(len(columns.weights)):
            _update_one(columns, index, settings)


def _advance(columns: Columns, settings: Settings) -> list[Tensor]:
    """Count the step, and return the counts that the bias corrections go by."""
    steps = list(columns.steps)
    if steps and settings.found_inf is not None:
        torch._foreach_add_(steps, [(settings.found_inf == 0).float()] * len(steps))
    elif steps:
        torch._foreach_add_(steps, 1.0)
    if steps and settings.bias_correction:
        return steps
    step = settings.step if settings.bias_correction else _ENDLESS_STEPS
    return [_scalar(step, columns.weights[0].device)] * len(columns.weights)


def _update_in_batches(columns: Columns, settings: Settings) -> None:
    """Run torch's own fused Adam on fp32 copies that are small enough to stay in cache."""
    wide, device = columns.exp_avgs[0].dtype, columns.weights[0].device
    grad_scale = None
    if isinstance(settings.grad_scale, Tensor):
        grad_scale = settings.grad_scale
    elif settings.grad_scale != 1:
        grad_scale = _scalar(settings.grad_scale, device)

    # torch's decay turns a mask of -inf into NaN, except in its AdamW for CPUs.
    adds_decay = bool(settings.weight_decay) and not settings.decoupled
    shrinks = bool(settings.weight_decay) and settings.decoupled and device.type != "cpu"
    decaying = Scratch(columns.weights, wide) if adds_decay else None
    shrinkage = _shrinkage(settings, wide, device) if shrinks else None

    # Given a scale, torch writes the unscaled gradients back: it must not have the caller's.
    copies_grads = adds_decay or grad_scale is not None or columns.grads[0].dtype != wide
    wide_grads = Scratch(columns.grads, wide) if copies_grads else None
    wide_weights = Scratch(columns.weights, wide) if columns.weights[0].dtype != wide else None
    refreshes = settings.refresh and columns.copies
    rounded = Scratch(columns.weights, columns.copies[0].dtype) if refreshes else None
    fused_adam = torch._fused_adamw_ if settings.decoupled else torch._fused_adam_

    for indices, (weights, grads, exp_avgs, exp_avg_sqs, copies) in batches(*columns[:5]):
        if rounded:
            for operands in zip(weights, copies, rounded.copy_of(weights), strict=True):
                refresh_master(*operands)
        updated = wide_weights.copy_of(weights) if wide_weights else weights
        grads = wide_grads.copy_of(grads) if wide_grads else grads
        if decaying:
            terms = decaying.copy_of(weights)
            decaying.in_use.nan_to_num_(0.0, 0.0, 0.0).mul_(settings.grad_scale)
            torch._foreach_add_(grads, terms, alpha=settings.weight_decay)
        if shrinkage is not None:
            torch._foreach_mul_(updated, shrinkage)
        fused_adam(
            updated,
            grads,
            exp_avgs,
            exp_avg_sqs,
            [],
            [columns.steps[index] for index in indices],
            lr=settings.lr,
            beta1=settings.beta1,
            beta2=settings.beta2,
            weight_decay=0.0 if adds_decay or shrinks else settings.weight_decay,
            eps=settings.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=grad_scale,
            found_inf=None if settings.found_inf is None else (settings.found_inf != 0).float(),
        )
        if wide_weights:
            torch._foreach_copy_(weights, updated)
        if copies:
            torch._foreach_copy_(copies, updated)


def _shrinkage(settings: Settings, dtype: torch.dtype, device: torch.device) -> Tensor:
    """What decoupled decay multiplies the weights by; 1 in a step that is skipped."""
    factor = 1 - torch.full((), settings.weight_decay, dtype=dtype, device=device) * settings.lr
    return factor if settings.found_inf is None else factor.where(settings.found_inf == 0, 1)


def _update_one(columns: Columns, index: int, settings: Settings) -> None:
    """Every formula, on any device and any tensor subclass."""
    weight, grad, exp_avg, exp_avg_sq = (column[index] for column in columns[:4])
    if settings.refresh and columns.copies:
        refresh_master(weight, columns.copies[index])
    old = weight.to(exp_avg.dtype)
    grad = grad.to(exp_avg.dtype) / settings.grad_scale
    decaying = old.nan_to_num(0.0, 0.0, 0.0)  # a mask of -inf must not become NaN
    if not settings.decoupled:
        grad = grad.add(decaying, alpha=settings.weight_decay)
    new_exp_avg = exp_avg.lerp(grad, 1 - settings.beta1)
    new_exp_avg_sq = (exp_avg_sq * settings.beta2).addcmul(grad, grad, value=1 - settings.beta2)

    step = columns.steps[index].to(exp_avg.dtype)
    correction1 = _correction(settings.beta1, step)
    root_correction2 = _correction(settings.beta2, step).sqrt()
    inner_eps, eps = (settings.eps, 0.0) if settings.eps_inside_root else (0.0, settings.eps)
    root = (new_exp_avg_sq + inner_eps).sqrt()
    rate, decay_rate = settings.lr / correction1, settings.lr
    if settings.folds_corrections:
        rate = decay_rate = rate * root_correction2
    else:
        root = root / root_correction2
    change = rate * (new_exp_avg / (root + eps))
    if settings.decoupled:
        change = change + decay_rate * settings.weight_decay * decaying

    new = old - change
    results = [(weight, new), (exp_avg, new_exp_avg), (exp_avg_sq, new_exp_avg_sq)]
    if columns.copies:
        results.append((columns.copies[index], new))
    for target, value in results:
        if settings.found_inf is not None:
            value = torch.where(settings.found_inf != 0, target, value)
        target.copy_(value)


def _correction(beta: float, step: Tensor) -> Tensor:
    """1 - beta^step, in a form that keeps its digits when beta is close to 1."""
    return -torch.expm1(step * math.log(beta)) if beta else torch.ones_like(step)


def _scalar(value: float, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)
