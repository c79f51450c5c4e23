"""Reads a model's modules into the parts of blocks. Families are written with these functions.

The caller has checked that the modules' classes are known, and that they have no hooks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from halfstep.core.amp_modes import is_kept_in_fp32
from halfstep.core.subclass import original_class
from halfstep.core.tensors import ORDINARY_TYPES
from halfstep.models.huggingface.guards import APEX_RMS_NORM, LORA_LINEAR
from halfstep.models.huggingface.known_code import qualified_name
from halfstep.models.layers.activation import Activation
from halfstep.models.layers.norm import Norm
from halfstep.models.layers.parts import Called, Fp32Called, Fp32Linear
from halfstep.models.layers.refusal import CannotFuse
from halfstep.models.ops.linear import Linear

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


def linear(*modules: Any) -> Linear | Called:
    """Linear layers of one width that read the same input, as one."""
    features(*modules)
    if all(type(module) is nn.Linear for module in modules):
        weights = [module.weight for module in modules]
        biases = [bias for module in modules if (bias := module.bias) is not None]
        if _are_ordinary((*weights, *biases)):
            if 0 < len(biases) < len(weights):  # Whisper's keys have none
                with torch.inference_mode(False):
                    zeros = torch.zeros_like(biases[0])
                biases = [zeros if module.bias is None else module.bias for module in modules]
            return Linear(weights, biases)
    return Called(modules)


def maybe_fp32_linear(module: Any, beside: Any) -> Linear | Called:
    """A linear layer that amp or its own weight may keep in fp32, unlike the one ``beside`` it."""
    dtypes = module.weight.dtype, beside.weight.dtype
    if dtypes[0] == dtypes[1] and not is_kept_in_fp32(module):
        return linear(module)
    if dtypes[0] is not torch.float32:
        raise CannotFuse("its linear layers have different dtypes")
    features(module)
    is_plain = original_class(module) is nn.Linear and not is_parametrized(module)
    if is_plain and module.bias is None and _are_ordinary([module.weight]):
        return Fp32Linear([module.weight], [])
    return Fp32Called([module])


def features(*modules: Any) -> int:
    """The ``out_features`` of these linear layers, which must all be equal."""
    for module in modules:
        kind = original_class(module)
        if kind is not nn.Linear and not _is_plain_lora(module):
            raise CannotFuse(f"a {kind.__name__} has replaced a linear layer")
    if len({module.out_features for module in modules}) > 1:
        raise CannotFuse("its attention has been resized or rescaled")
    return int(modules[0].out_features)


def _is_plain_lora(module: Any) -> bool:
    """Whether this LoRA layer works row by row. Some variants depend on the whole sequence."""
    variants = {type(each).__name__ for each in getattr(module, "lora_variant", {}).values()}
    return qualified_name(type(module)) == LORA_LINEAR and variants <= {"DoraLinearVariant"}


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


def norm(module: Any) -> Norm:
    if isinstance(module, nn.LayerNorm):
        weight, bias = module.weight, module.bias
        if _are_ordinary([weight] if bias is None else [weight, bias]) and weight.dim() == 1:
            return Norm(weight, bias, module.eps)
    name = qualified_name(original_class(module))
    if name.endswith("T5LayerNorm") or name == APEX_RMS_NORM:
        eps = module.eps if name == APEX_RMS_NORM else module.variance_epsilon
        if _are_ordinary([module.weight]) and module.weight.dim() == 1 and eps is not None:
            return Norm(module.weight, None, eps, centered=False, narrows=True)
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


def _are_ordinary(tensors: Sequence[Any]) -> bool:
    return all(type(tensor) in ORDINARY_TYPES for tensor in tensors)
