"""A formula on the CUDA kernels: a small launch for the step counts, then one for many tensors."""

import functools

import torch
from torch import Tensor

from halfstep.core.cuda import Kernel, Variant, gpu_of, plan_tables, table_fields
from halfstep.optimizers.formula import Columns, Formula, Settings

_THREADS = 256
_TILE = 8192
# A launch's parameters take at most 4 KB. This much is left for the options and the tensors.
_TABLE_BYTES = 4096 - 24
_COUNTERS = 480


@functools.cache
def _kernels(name: str, states: int, constants: int) -> tuple[Variant, Kernel, int]:
    """The kernel that counts, the one that updates, and how many tensors that one takes."""
    formula, options = f"optimizers/{name}.cpp", f"float options[{constants}]"
    tensors = (_TABLE_BYTES - 4 * constants) // (8 * (3 + states) + 12)
    advance = Kernel(
        "optimizers/advance.cu",
        "advance",
        f"float* steps[{_COUNTERS}]; float* factors",
        "const float* lr; const float* grad_scale; const float* found_inf",
        f"int count; float host_step; float host_lr; float host_grad_scale; {options}",
        files=(formula, "optimizers/advance.cu"),
    )
    update = Kernel(
        formula,
        "update",
        f"Weight* weights[{tensors}]; const Grad* grads[{tensors}]",
        f"float* states[{states * tensors}]; Copy* copies[{tensors}]",
        "const float* factors; const float* found_inf",
        f"{table_fields(tensors)}; int first_tensor; {options}",
        files=(formula, "optimizers/update.cu"),
    )
    return advance.variant(_THREADS), update, tensors


def update(columns: Columns, formula: Formula, settings: Settings) -> None:
    weights, grads, states, copies, steps = columns
    constants, first = formula.constants(), weights[0]
    advance, kernel, capacity = _kernels(formula.name, len(states), len(constants))
    dtypes = dict(Weight=first.dtype, Grad=grads[0].dtype, Copy=(copies or weights)[0].dtype)
    switches = dict(kHasCopy=bool(copies), kRefresh=bool(settings.refresh and copies))
    variant = kernel.variant(_THREADS, **dtypes, **switches, kTile=_TILE)
    gpu = gpu_of(first)
    gpu.load(variant)  # loading may fail, so do it before the step counts change

    # Count the step, and work out each tensor's four factors.
    factors = torch.empty(len(weights), 4, dtype=torch.float32, device=first.device)
    lr, host_lr = _device_or_host(settings.lr)
    grad_scale, host_grad_scale = _device_or_host(settings.grad_scale)
    for start in range(0, len(weights), _COUNTERS):
        count, counters = min(_COUNTERS, len(weights) - start), steps[start : start + _COUNTERS]
        padding = [None] * (_COUNTERS - len(counters))
        own_factors = factors[start:] if start else factors
        tensors = (*counters, *padding, own_factors, lr, grad_scale, settings.found_inf)
        scalars = (count, settings.step, host_lr, host_grad_scale, *constants)
        gpu.launch(advance, -(-count // _THREADS), tensors, scalars)

    for table in plan_tables(weights, _TILE, capacity):
        pointers = (*table.pointers(weights, grads, *states, copies), factors, settings.found_inf)
        gpu.launch(variant, table.blocks, pointers, (*table.scalars, table.start, *constants))


def _device_or_host(value: float | Tensor) -> tuple[Tensor | None, float]:
    return (value, 0.0) if isinstance(value, Tensor) else (None, value)
