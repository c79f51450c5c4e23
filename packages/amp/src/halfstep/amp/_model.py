"""Puts a model into an opt level: casts its parameters and wraps its forward."""

import fnmatch
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from halfstep.amp._distributed import check_order
from halfstep.amp._wrap import Precision, check_wrappable, set_precision
from halfstep.core._tensor_lists import HALF_DTYPES, is_distributed


def prepare_model(
    model: nn.Module, opt_level: str, dtype: torch.dtype, cast_inputs: bool, keep_fp32: list[str]
) -> dict[Tensor, Tensor]:
    """Check, then change the model in place. Returns the values that the cast rounded."""
    halves = opt_level in ("O2", "O3")
    check_order(model, halves)
    kept = _find_modules(model, keep_fp32)
    if opt_level != "O0":
        for name, module in {"the model": model, **kept}.items():
            check_wrappable(name, module)

    if halves:
        batch_norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
        unrounded = cast_parameters(model, dtype, [*kept.values(), *batch_norms])
    else:
        unrounded = cast_parameters(model, dtype, [model])

    for module in model.modules():
        set_precision(module, None)
    if opt_level != "O0":
        # fp32 values that meet 16-bit weights need autocast to reconcile them.
        autocast = not halves or bool(kept) or holds_fp32_values(model)
        types = device_types_of(model)
        spanned = types if len(types) > 1 else ()
        inputs = dtype if halves and cast_inputs else None
        set_precision(model, Precision(dtype, autocast or None, inputs, device_types=spanned))
        for module in kept.values():
            set_precision(module, Precision(None, False, torch.float32, device_types=spanned))
    return unrounded


def cast_parameters(
    model: nn.Module, dtype: torch.dtype, in_fp32: Iterable[nn.Module] = ()
) -> dict[Tensor, Tensor]:
    """Cast parameters to ``dtype``, and those of ``in_fp32`` to at least fp32, but no buffers.

    Parameter objects stay the same. Returns the former values of those that were rounded.
    """
    wide = {param for module in in_fp32 for param in module.parameters()}
    changes: dict[Tensor, torch.dtype] = {}
    for name, param in model.named_parameters():
        if not param.is_floating_point() or is_distributed(param):
            continue
        if param in wide and param.dtype in HALF_DTYPES:
            changes[param] = torch.float32
        elif param not in wide and param.dtype != dtype:
            _check_castable(name, param, dtype)
            changes[param] = dtype

    unrounded = {}
    for tensor, target in changes.items():
        if target == dtype:
            unrounded[tensor] = tensor.data
        tensor.grad = None
        tensor.data = tensor.data.to(target)
    for module in model.modules():
        if changes and isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return unrounded


def holds_fp32_values(model: nn.Module) -> bool:
    """Whether there are floating buffers or tensor attributes, apart from BatchNorm's."""
    return any(
        isinstance(value, Tensor) and value.is_floating_point() and value.dtype not in HALF_DTYPES
        for module in model.modules()
        if not isinstance(module, _BatchNorm)
        for value in (*module.buffers(recurse=False), *vars(module).values())
    )


def device_types_of(model: nn.Module) -> tuple[str, ...]:
    return tuple(sorted({param.device.type for param in model.parameters()}))


def _check_castable(name: str, param: Tensor, dtype: torch.dtype) -> None:
    if nn.parameter.is_lazy(param):
        raise ValueError(f"the parameter {name!r} has no shape yet; run one forward pass first")
    values = param.detach()
    if not values.is_meta and (values.to(dtype).isinf() & values.isfinite()).any():
        raise ValueError(
            f"the parameter {name!r} holds values beyond the range of {dtype}; "
            "name its module in keep_fp32, or use dtype=torch.bfloat16"
        )


def _find_modules(model: nn.Module, patterns: list[str]) -> dict[str, nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    found = {}
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"keep_fp32 takes the names of modules, got {type(pattern).__name__}")
        names = [name for name in modules if fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise ValueError(f"keep_fp32 names {pattern!r}, which is not in model.named_modules()")
        for name in names:
            # A ModuleList is never called, so its members are wrapped instead.
            found.update(_callable_parts(name, modules[name]))
    return found


def _callable_parts(name: str, module: nn.Module) -> dict[str, nn.Module]:
    parts = {name: module}
    if type(module).forward is nn.Module.forward:
        for child_name, child in module.named_children():
            parts.update(_callable_parts(f"{name}.{child_name}", child))
    return parts
