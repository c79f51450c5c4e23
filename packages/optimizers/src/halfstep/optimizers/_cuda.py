"""Adam on the CUDA kernels: one small launch for the step counts, then one for 72 tensors."""

import math

import torch
from torch import Tensor

from halfstep.core.cuda._gpu import gpu_of
from halfstep.core.cuda._kernel import Kernel, Variant
from halfstep.core.cuda._table import plan_tables, table_fields
from halfstep.optimizers._arguments import Columns, Settings

_THREADS = 256
_TILE = 8192
# As many tensors as fit into the 4 KB of a launch's parameters.
_TENSORS = 72
_COUNTERS = 480

ADVANCE = Kernel(
    "optimizers/advance.cu",
    "advance",
    f"float* steps[{_COUNTERS}]",
    "float* factors",
    "const float* lr",
    "const float* grad_scale",
    "const float* found_inf",
    "int count",
    "int folds_corrections",
    "float host_step",
    "float host_lr",
    "float host_grad_scale",
    "float log_beta1",
    "float log_beta2",
    "float decoupled_decay",
)
ADAM = Kernel(
    "optimizers/adam.cu",
    "adam",
    f"Weight* weights[{_TENSORS}]",
    f"const Grad* grads[{_TENSORS}]",
    f"float* exp_avgs[{_TENSORS}]",
    f"float* exp_avg_sqs[{_TENSORS}]",
    f"Copy* copies[{_TENSORS}]",
    "const float* factors",
    "const float* found_inf",
    *table_fields(_TENSORS),
    "int first_tensor",
    "float one_minus_beta1",
    "float beta2",
    "float one_minus_beta2",
    "float l2_decay",
    "float inner_eps",
    "float eps",
)


def advance_variant() -> Variant:
    return ADVANCE.variant(_THREADS)


def adam_variant(
    weight: torch.dtype, grad: torch.dtype, copy: torch.dtype | None, refresh: bool
) -> Variant:
    return ADAM.variant(
        _THREADS,
        Weight=weight,
        Grad=grad,
        Copy=copy or weight,
        kHasCopy=copy is not None,
        kRefresh=refresh and copy is not None,
        kTile=_TILE,
    )


def adam(columns: Columns, settings: Settings) -> None:
    weights, grads, exp_avgs, exp_avg_sqs, copies, _ = columns
    copy_dtype = copies[0].dtype if copies else None
    variant = adam_variant(weights[0].dtype, grads[0].dtype, copy_dtype, settings.refresh)
    gpu = gpu_of(weights[0])
    gpu.load(variant)  # while the step counts are still unchanged

    factors = _advance(columns, settings)
    constants = (
        1 - settings.beta1,
        settings.beta2,
        1 - settings.beta2,
        0.0 if settings.decoupled else settings.weight_decay,
        *((settings.eps, 0.0) if settings.eps_inside_root else (0.0, settings.eps)),
    )
    for table in plan_tables(weights, _TILE, _TENSORS):
        pointers = table.pointers(weights, grads, exp_avgs, exp_avg_sqs, copies)
        pointers += (factors, settings.found_inf)
        gpu.launch(variant, table.blocks, pointers, (*table.scalars, table.start, *constants))


def _advance(columns: Columns, settings: Settings) -> Tensor:
    """Count the step, and return each tensor's four factors."""
    first, total = columns.weights[0], len(columns.weights)
    factors = torch.empty(total, 4, dtype=torch.float32, device=first.device)
    lr, host_lr = _device_or_host(settings.lr)
    grad_scale, host_grad_scale = _device_or_host(settings.grad_scale)
    constants = (
        settings.folds_corrections,
        settings.step,
        host_lr,
        host_grad_scale,
        *(
            math.log(beta) if beta and settings.bias_correction else -math.inf
            for beta in (settings.beta1, settings.beta2)
        ),
        settings.weight_decay if settings.decoupled else 0.0,
    )
    for start in range(0, total, _COUNTERS):
        count = min(_COUNTERS, total - start)
        steps = columns.steps[start : start + count]
        padding = [None] * (_COUNTERS - len(steps))
        pointers = (*steps, *padding, factors[start:], lr, grad_scale, settings.found_inf)
        gpu_of(first).launch(
            advance_variant(), -(-count // _THREADS), pointers, (count, *constants)
        )
    return factors


def _device_or_host(value: float | Tensor) -> tuple[Tensor | None, float]:
    return (value, 0.0) if isinstance(value, Tensor) else (None, value)
