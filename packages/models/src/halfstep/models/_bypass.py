"""Decides whether fused code may stand in for a module without anybody noticing."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from torch import nn

from halfstep.core.subclass import forward_overrides, original_class
from halfstep.core.torch_private import call_hooks, has_call_hooks
from halfstep.models._known_code import methods_run_by, qualified_name, why_unknown
from halfstep.normalization import FusedLayerNorm

_OUR_OVERRIDES = ("halfstep.normalization.", "halfstep.models.")
# Where the hooks come from that miss nothing. transformers leaves its own behind after a request
# for attentions, and they act only during one. torch's only name the parts of a count of FLOPs.
_IDLE_HOOKS = ("transformers.utils.output_capturing", "torch.utils.module_tracker")

_TORCH_CLASSES = (
    nn.Linear, nn.Dropout, nn.LayerNorm, FusedLayerNorm, nn.Identity, nn.Tanh, nn.ReLU, nn.GELU,
    nn.SiLU, nn.ModuleList, nn.ModuleDict, nn.ParameterDict, nn.CrossEntropyLoss,
)  # fmt: skip
LORA_LINEAR = "peft.tuners.lora.layer.Linear"
# Each of these computes a row from that row alone, or hands the call on to a copy of a module.
_PEFT_CLASSES = (
    LORA_LINEAR,
    "peft.tuners.lora.dora.DoraLinearLayer",
    "peft.utils.other.ModulesToSaveWrapper",
)

_verdicts: dict[object, str | None] = {}


class Obstacle(Exception):
    """Why a fused forward must leave a call to the model's own."""


def is_watched(module: nn.Module) -> bool:
    """Whether a hook or a replaced forward would see a call of this module."""
    if "forward" in vars(module):
        return True
    if not has_call_hooks(module):
        return False
    origins = (getattr(hook, "__module__", None) for hook in call_hooks(module))
    return any(origin not in _IDLE_HOOKS for origin in origins)


def part_at(module: nn.Module, path: str) -> Any:
    try:
        return attrgetter(path)(module)
    except AttributeError:
        raise Obstacle(f"its {path} has been removed or replaced") from None


def class_name_of(module: nn.Module) -> str:
    """Looks through PEFT's wrapper around a module that it trains whole."""
    return original_class(getattr(module, "original_module", module)).__name__


def why_foreign(module: nn.Module) -> str | None:
    """Why we cannot tell what a call of this module computes, apart from its children."""
    kind = original_class(module)
    methods = methods_run_by(kind)  # type: ignore[arg-type]
    for name in methods:
        if name in vars(module):
            return f"its {name} has been replaced"
    # Another library may patch a method at any time.
    key = type(module), *(getattr(kind, name) for name in methods)
    if key not in _verdicts:
        _verdicts[key] = _why_foreign_class(module, kind)
    return _verdicts[key]


def check_known(name: str, root: nn.Module, *, unwatched: bool) -> None:
    """Raise an Obstacle unless we know all that runs in ``root``, and if asked, nothing watches."""
    for module in _walk(root):
        reason = why_foreign(module) or (unwatched and is_watched(module) and "it has a hook")
        if reason:
            path = next(path for path, each in root.named_modules(prefix=name) if each is module)
            raise Obstacle(f"{path}: {reason}")


def _walk(root: nn.Module) -> Iterator[nn.Module]:
    """Several times as quick as ``modules()``, which builds every name."""
    modules = [root]
    for module in modules:
        yield module
        modules += module.children()


def _why_foreign_class(module: nn.Module, kind: type[nn.Module]) -> str | None:
    if not all(each.__module__.startswith(_OUR_OVERRIDES) for each in forward_overrides(module)):
        return "it has a precision of its own"
    if kind in _TORCH_CLASSES or qualified_name(kind) in _PEFT_CLASSES:
        return None
    return why_unknown(kind)
