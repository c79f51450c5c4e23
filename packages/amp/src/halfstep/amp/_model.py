"""Puts a model into an opt level: casts its parameters and wraps its forward."""

import fnmatch
import inspect
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from halfstep.amp._distributed import check_order
from halfstep.amp._wrap import Precision, check_wrappable, set_precision
from halfstep.core.overlap import cast_shared
from halfstep.core.tensors import HALF_DTYPES, is_distributed


def prepare_model(
    model: nn.Module, opt_level: str, dtype: torch.dtype, cast_inputs: bool, keep_fp32: list[str]
) -> dict[Tensor, Tensor]:
    """Check, then change the model in place. Returns the values that the cast rounded."""
    halves = opt_level in ("O2", "O3")
    check_order(model, halves)
    entries, kept = entry_points(model), _find_modules(model, keep_fp32)
    if opt_level != "O0":
        for name, module in {**entries, **kept}.items():
            check_wrappable(name or "the model", module)

    if halves:
        norms = [module for module in model.modules() if isinstance(module, _NormBase)]
        unrounded = cast_parameters(model, dtype, [*kept.values(), *norms], keeps_ties=True)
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
        for module in entries.values():
            set_precision(module, Precision(dtype, autocast or None, inputs, device_types=spanned))
        for module in kept.values():
            set_precision(module, Precision(None, False, torch.float32, device_types=spanned))
    return unrounded


def cast_parameters(
    model: nn.Module,
    dtype: torch.dtype,
    in_fp32: Iterable[nn.Module] = (),
    keeps_ties: bool = False,
) -> dict[Tensor, Tensor]:
    """Cast parameters to ``dtype``, and those of ``in_fp32`` to at least fp32, but no buffers.

    Parameter objects stay the same. Returns the former values of those that were rounded.
    With ``keeps_ties``, rounded parameters that shared memory still do, as their masters will.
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

    rounded = [tensor for tensor, target in changes.items() if keeps_ties and target == dtype]
    tied = {rounded[index]: cast for index, cast in cast_shared(rounded, dtype).items()}
    unrounded = {}
    for tensor, target in changes.items():
        if target == dtype:
            unrounded[tensor] = tensor.data
        tensor.grad = None
        tensor.data = tied[tensor] if tensor in tied else tensor.data.to(target)
    for module in model.modules():
        if changes and isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return unrounded


def holds_fp32_values(model: nn.Module) -> bool:
    """Whether there are floating buffers or tensor attributes, apart from the norms' statistics."""
    return any(
        isinstance(value, Tensor) and value.is_floating_point() and value.dtype not in HALF_DTYPES
        for module in model.modules()
        if not isinstance(module, _NormBase)
        for value in (*module.buffers(recurse=False), *vars(module).values())
    )


def entry_points(module: nn.Module, name: str = "") -> dict[str, nn.Module]:
    """By name. A container such as ModuleList is never called, so its members stand in for it."""
    # On an instance, forward may have been replaced; on a ScriptModule's class, it cannot be read.
    if inspect.unwrap(getattr(module.forward, "__func__", module.forward)) is not nn.Module.forward:
        return {name: module}
    parts: dict[str, nn.Module] = {}
    for child_name, child in module.named_children():
        parts |= entry_points(child, f"{name}.{child_name}".lstrip("."))
    return parts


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
    found: dict[str, nn.Module] = {}
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"keep_fp32 takes the names of modules, got {type(pattern).__name__}")
        names = [name for name in modules if fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise ValueError(f"keep_fp32 names {pattern!r}, which is not in model.named_modules()")
        for name in names:
            found |= {name: modules[name], **entry_points(modules[name], name)}
    return found
