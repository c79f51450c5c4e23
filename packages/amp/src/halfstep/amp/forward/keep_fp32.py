"""Which modules and parameters stay in fp32: those that the user names, or the model itself."""

import fnmatch
import inspect
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from halfstep.core.overlap import overlapping

# The attributes in which transformers lists names, for each dtype that they apply to.
_HINTS: dict[torch.dtype | None, tuple[str, ...]] = {
    torch.float16: ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"),
    torch.bfloat16: ("_keep_in_fp32_modules_strict",),
}


def kept_modules(
    model: nn.Module, patterns: Sequence[str], dtype: torch.dtype | None
) -> dict[str, nn.Module]:
    """The modules to run in fp32, by name, when the rest runs in ``dtype``."""
    found = _named_by(patterns, model)
    for prefix, owner, hints in _hints(model, dtype):
        for name, module in owner.named_modules(remove_duplicate=False):
            if name and _matches(name, hints) and not isinstance(module, torch.jit.ScriptModule):
                found |= entry_points(module, f"{prefix}.{name}".lstrip("."))
    return found


def hinted_parameters(model: nn.Module, dtype: torch.dtype | None) -> set[Tensor]:
    return {
        param
        for _, owner, hints in _hints(model, dtype)
        for name, param in owner.named_parameters(remove_duplicate=False)
        if _matches(name, hints)
    }


def with_ties(params: set[Tensor], model: nn.Module) -> set[Tensor]:
    """Add the parameters that share memory with these: they can do so only in one dtype."""
    every = [param for param in model.parameters() if not nn.parameter.is_lazy(param)]
    ties = [{every[index] for index in indices} for indices in overlapping(every)]
    return params.union(*(tied for tied in ties if tied & params))


def entry_points(module: nn.Module, name: str = "") -> dict[str, nn.Module]:
    """The modules that a caller calls, by name.

    A container such as ModuleList is never called, so its members stand in for it.
    """
    # On an instance, forward may have been replaced; on a ScriptModule's class, it cannot be read.
    forward = inspect.unwrap(module.forward)
    if getattr(forward, "__func__", forward) is not nn.Module.forward:
        return {name: module}
    parts: dict[str, nn.Module] = {}
    for child_name, child in module.named_children():
        parts |= entry_points(child, f"{name}.{child_name}".lstrip("."))
    return parts


def _named_by(patterns: Sequence[str], model: nn.Module) -> dict[str, nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    found: dict[str, nn.Module] = {}
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"keep_fp32 takes the names of modules, got {type(pattern).__name__}")
        names = [name for name in modules if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise ValueError(f"keep_fp32 names {pattern!r}, which is not in model.named_modules()")
        for name in names:
            found |= {name: modules[name], **entry_points(modules[name], name)}
    return found


def _hints(
    model: nn.Module, dtype: torch.dtype | None
) -> Iterator[tuple[str, nn.Module, list[str]]]:
    """Each module that has hints, after its name. They apply to what is inside it."""
    for name, module in model.named_modules():
        lists = (getattr(module, attribute, None) or () for attribute in _HINTS.get(dtype, ()))
        if hints := [hint for listed in lists for hint in listed]:
            yield name, module, hints


def _matches(name: str, hints: Iterable[str]) -> bool:
    """Whether a hint is some whole parts of the name, so "wo" fits "ff.wo.bias" but not "word"."""
    name = name.replace(".base_layer", "")  # PEFT moves a layer's own weights there
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{hint}.*") for hint in hints)
