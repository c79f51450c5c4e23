"""Decides whether fused code can replace a module's forward with no visible difference."""

import itertools
from collections.abc import Iterable
from types import MethodType

from torch import nn

from halfstep.core.amp_modes import is_kept_in_fp32
from halfstep.core.subclass import forward_overrides, original_class
from halfstep.core.tensors import ORDINARY_TYPES
from halfstep.core.torch_private import call_hooks, has_call_hooks
from halfstep.models.huggingface.known_code import code_run_by, qualified_name, why_unknown
from halfstep.models.layers.refusal import CannotFuse
from halfstep.normalization import FusedLayerNorm

_OUR_OVERRIDES = ("halfstep.normalization.", "halfstep.models.")
# Hooks from these modules can be skipped. transformers' stay registered after `output_attentions`,
# but act only during such a call. torch's only label modules for the FLOP counter.
_SKIPPABLE_HOOKS = ("transformers.utils.output_capturing", "torch.utils.module_tracker")

_TORCH_CLASSES = (
    nn.Linear, nn.Dropout, nn.LayerNorm, FusedLayerNorm, nn.Identity, nn.Tanh, nn.ReLU, nn.GELU,
    nn.SiLU, nn.ModuleList, nn.ModuleDict, nn.ParameterDict, nn.CrossEntropyLoss, nn.Embedding,
    nn.Conv1d,
)  # fmt: skip
APEX_RMS_NORM = "apex.normalization.fused_layer_norm.FusedRMSNorm"  # which some releases' T5 takes
LORA_LINEAR = "peft.tuners.lora.layer.Linear"
CONV1D = "transformers.pytorch_utils.Conv1D"  # GPT-2's linear layer
# 8-bit layers are left out: they find their outliers in the whole batch.
QUANTIZED = ("bitsandbytes.nn.modules.Linear4bit", "peft.tuners.lora.bnb.Linear4bit")
# Each of these works row by row, or forwards the call to a copy of a module.
_OTHER_CLASSES = (
    LORA_LINEAR,
    *QUANTIZED,
    APEX_RMS_NORM,
    "peft.tuners.lora.layer.ParamWrapper",  # on a mixture's experts, which are called
    "peft.tuners.lora.dora.DoraLinearLayer",
    "peft.utils.other.ModulesToSaveWrapper",
)

_unknown_reasons: dict[object, str | None] = {}


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook or a replaced forward would see a call of this module."""
    if _is_replaced(module, "forward"):
        return True
    if not has_call_hooks(module):
        return False
    origins = (getattr(hook, "__module__", None) for hook in call_hooks(module))
    return any(origin not in _SKIPPABLE_HOOKS for origin in origins)


def _is_replaced(module: nn.Module, name: str) -> bool:
    """Code that undoes its patch may leave the class's own method on the instance."""
    own = vars(module)
    return name in own and own[name] != MethodType(getattr(type(module), name), module)


def class_name_of(module: nn.Module) -> str:
    """The module's class name, looking through PEFT's ModulesToSaveWrapper."""
    return original_class(getattr(module, "original_module", module)).__name__


def why_unknown_module(module: nn.Module, may_be_fp32: bool = False) -> str | None:
    """Why this module's own code, without its children's, is unknown to halfstep. Or None."""
    kind = original_class(module)
    code = code_run_by(kind)  # type: ignore[arg-type]
    for owner, name in code:
        if owner is kind and _is_replaced(module, name):
            return f"its {name} has been replaced"
    if may_be_fp32 and is_kept_in_fp32(module):
        return _why_unknown_class(kind)
    # Another library may patch a function at any time.
    key = type(module), *itertools.starmap(getattr, code)
    if key not in _unknown_reasons:
        origins = (each.__module__ for each in forward_overrides(module))
        is_plain = all(origin.startswith(_OUR_OVERRIDES) for origin in origins)
        _unknown_reasons[key] = (
            _why_unknown_class(kind) if is_plain else "it has a precision of its own"
        )
    return _unknown_reasons[key]


def check_known(name: str, root: nn.Module, *, no_hooks: bool, fp32: str | None = None) -> None:
    """Raise CannotFuse if any module in ``root`` is unknown or, with ``no_hooks``, has a hook.

    amp may keep the modules whose own name is ``fp32`` in that dtype.
    """
    modules = walk(root)
    wide = (
        {*walk(*(getattr(each, fp32) for each in modules if hasattr(each, fp32)))} if fp32 else ()
    )
    for module in modules:
        reason = why_unknown_module(module, module in wide)
        reason = reason or ("it has a hook" if no_hooks and has_hooks(module) else None)
        if reason:
            path = next(path for path, each in root.named_modules(prefix=name) if each is module)
            raise CannotFuse(f"{path}: {reason}")


def are_ordinary(tensors: Iterable[object]) -> bool:
    return all(type(tensor) in ORDINARY_TYPES for tensor in tensors)


def walk(*roots: nn.Module) -> list[nn.Module]:
    """Like ``modules()``, but several times as fast, since it builds no names."""
    modules = [*roots]
    for module in modules:
        modules += module.children()
    return modules


def _why_unknown_class(kind: type[nn.Module]) -> str | None:
    if kind in _TORCH_CLASSES or qualified_name(kind) in _OTHER_CLASSES:
        return None
    return why_unknown(kind)
