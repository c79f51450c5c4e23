"""Reads a model's modules into the parts of blocks. ``linears.py`` reads the linear layers.

The caller has checked that the modules' classes are known, and that they have no hooks.
"""

from typing import Any

from torch import nn

from halfstep.core.subclass import original_class
from halfstep.models.huggingface.guards import APEX_RMS_NORM, are_ordinary
from halfstep.models.huggingface.known_code import qualified_name
from halfstep.models.layers.activation import Activation
from halfstep.models.layers.norm import Norm
from halfstep.models.layers.parts import Called
from halfstep.models.layers.refusal import CannotFuse

# transformers' activations, and the kind that computes each. One with no kind is called.
ACTIVATIONS: dict[str, Any] = {
    f"transformers.activations.{name}": kind
    for name, kind in {
        "GELUActivation": "gelu",
        "NewGELUActivation": "gelu_tanh",
        "FastGELUActivation": "gelu_tanh",
        "GELUTanh": "gelu_tanh",
        "QuickGELUActivation": None,
        "SiLUActivation": "silu",
    }.items()
}
_TORCH_ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.SiLU: "silu"}


def activation(module: Any, gated: bool = False, p: float = 0.0) -> Activation | Called:
    """``gated`` activates each row's first half and multiplies by its second. Dropout follows."""
    if not isinstance(module, nn.Module):
        raise CannotFuse("its activation is a function that halfstep does not know")
    kind = ACTIVATIONS.get(qualified_name(type(module))) or _TORCH_ACTIVATIONS.get(type(module))
    if type(module) is nn.GELU:
        kind = "gelu_tanh" if module.approximate == "tanh" else "gelu"
    if kind is None and (gated or p):
        raise CannotFuse(f"halfstep has no gated {type(module).__name__}")
    return Called([module]) if kind is None else Activation(kind, gated, p)


def active_copy(module: Any) -> Any:
    """The module that PEFT's ``modules_to_save`` now calls in this one's place."""
    if not hasattr(module, "modules_to_save"):
        return module
    names, copies = module.active_adapters, module.modules_to_save
    is_on = names and not module.disable_adapters and all(name in copies for name in names)
    return copies[names[0]] if is_on else module.original_module


def norm(module: Any) -> Norm:
    module = active_copy(module)
    if isinstance(module, nn.LayerNorm):
        weight, bias = module.weight, module.bias
        if are_ordinary([weight] if bias is None else [weight, bias]) and weight.dim() == 1:
            return Norm(weight, bias, module.eps)
    name = qualified_name(original_class(module))
    if name.endswith(("T5LayerNorm", "RMSNorm")):
        narrows = name.endswith("T5LayerNorm") or name == APEX_RMS_NORM
        adds_one = name.endswith("Gemma3RMSNorm")
        eps = module.eps if adds_one or name == APEX_RMS_NORM else module.variance_epsilon
        if are_ordinary([module.weight]) and module.weight.dim() == 1 and eps is not None:
            return Norm(module.weight, None, eps, False, narrows, adds_one)
    raise CannotFuse("one of its norms is not a plain LayerNorm with a weight")


def norm_or_none(module: Any) -> Norm | None:
    return None if type(module) is nn.Identity else norm(module)


def attention_of(config: Any) -> str:
    """The ``attn_implementation`` that a model runs with."""
    return getattr(config, "_attn_implementation")  # type: ignore[no-any-return]  # noqa: B009


def rate(dropout: Any) -> float:
    """The share that a dropout module now drops."""
    if type(dropout) not in (nn.Dropout, nn.Identity):
        raise CannotFuse(f"a {type(dropout).__name__} has replaced a dropout")
    return float(dropout.p) if dropout.training and type(dropout) is nn.Dropout else 0.0


def rate_of(module: Any, name: str = "dropout") -> float:
    """The same, for a module that keeps the rate as a number."""
    return float(getattr(module, name)) if module.training else 0.0
