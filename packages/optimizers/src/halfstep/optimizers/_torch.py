"""A formula in PyTorch ops. It reads values only on a CPU: on a GPU the host would wait."""

import torch

from halfstep.core.tensors import fp32_scalar, sum_dtype
from halfstep.core.weight_storage import refresh_master
from halfstep.optimizers.formula import Columns, Formula, Settings


def update(columns: Columns, formula: Formula, settings: Settings) -> None:
    first = columns.weights[0]
    if first.is_cpu:
        if settings.found_inf is not None and settings.found_inf.item():
            return
        lr, grad_scale = float(settings.lr), float(settings.grad_scale)
        settings = settings._replace(lr=lr, grad_scale=grad_scale, found_inf=None)

    steps = list(columns.steps)
    if not steps:
        steps = [fp32_scalar(settings.step, first.device)] * len(columns.weights)
    elif settings.found_inf is None:
        torch._foreach_add_(steps, 1.0)
    else:
        torch._foreach_add_(steps, [(settings.found_inf == 0).float()] * len(steps))
    columns = columns._replace(steps=steps)
    if not formula.apply_with_torch_kernel(columns, settings):
        for index in range(len(steps)):
            _update_one(columns, index, formula, settings)


def _update_one(columns: Columns, index: int, formula: Formula, settings: Settings) -> None:
    """This works on any device and for any tensor subclass."""
    weight, state = columns.weights[index], [column[index] for column in columns.states]
    if settings.refresh and columns.copies:
        refresh_master(weight, columns.copies[index])
    wide = sum_dtype(weight)
    grad, step = columns.grads[index].to(wide) / settings.grad_scale, columns.steps[index].to(wide)
    new = formula.apply(weight.to(wide), grad, *state, lr=settings.lr, step=step)

    results = list(zip((weight, *state), new, strict=True))
    if columns.copies:
        results.append((columns.copies[index], new[0]))
    for target, value in results:
        if settings.found_inf is not None:
            value = torch.where(settings.found_inf != 0, target, value)
        target.copy_(value)
