"""Reads a model's linear layers, with any LoRA adapters, into the parts of blocks.

The caller has checked that the modules' classes are known, and that they have no hooks.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from halfstep.core.amp_modes import is_kept_in_fp32
from halfstep.core.subclass import original_class
from halfstep.models.huggingface.guards import CONV1D, LORA_LINEAR, QUANTIZED, are_ordinary
from halfstep.models.huggingface.known_code import qualified_name
from halfstep.models.huggingface.modules import rate
from halfstep.models.layers.block import Projection
from halfstep.models.layers.lora import Adapted, Adapter
from halfstep.models.layers.parts import Called, Fp32Called, Fp32Linear
from halfstep.models.layers.refusal import CannotFuse
from halfstep.models.ops.linear import Linear, Transposed


def linear(*modules: Any) -> Projection:
    """Linear layers that read the same input, as one."""
    starts = itertools.accumulate([*map(features, modules)], initial=0)
    base = _plain([getattr(module, "base_layer", module) for module in modules])
    adapters = [*map(_adapters, modules, starts)] if base else [None]
    if base is None or None in adapters:
        return Called(modules)
    active = [each for own in adapters for each in own or ()]
    return Adapted(base, active) if active else base


def maybe_fp32_linear(module: Any, beside: Any) -> Projection:
    """A linear layer that amp or its own weight may keep in fp32, unlike the one ``beside`` it."""
    dtypes = module.weight.dtype, beside.weight.dtype
    if dtypes[0] == dtypes[1] and not is_kept_in_fp32(module):
        return linear(module)
    if dtypes[0] is not torch.float32:
        raise CannotFuse("its linear layers have different dtypes")
    features(module)
    is_plain = original_class(module) is nn.Linear and not is_parametrized(module)
    if is_plain and module.bias is None and are_ordinary([module.weight]):
        return Fp32Linear([module.weight], [])
    return Fp32Called([module])


def features(*modules: Any) -> int:
    """The ``out_features`` of these linear layers, which must all be equal."""
    for module in modules:
        if not _works_by_rows(module):
            raise CannotFuse(f"a {original_class(module).__name__} has replaced a linear layer")
    widths = {*map(_outputs, modules)}
    if len(widths) > 1:
        raise CannotFuse("its attention has been resized or rescaled")
    return int(*widths)


def _outputs(module: Any) -> Any:
    if type(module) is nn.Linear:  # PEFT's tied copy of a head has its two sizes swapped
        return len(module.weight)
    return module.nf if _is_conv1d(module) else module.out_features


def _works_by_rows(module: Any) -> bool:
    """Some variants of LoRA depend on the whole sequence."""
    kind = original_class(module)
    variants = {type(each).__name__ for each in getattr(module, "lora_variant", {}).values()}
    is_linear = kind is nn.Linear or qualified_name(kind) in (CONV1D, LORA_LINEAR, *QUANTIZED)
    return is_linear and variants <= {"DoraLinearVariant"}


def _is_conv1d(module: Any) -> bool:
    return qualified_name(type(module)) == CONV1D


def _plain(modules: Sequence[Any]) -> Linear | None:
    """None for layers that must be called."""
    is_transposed = len(modules) == 1 and _is_conv1d(modules[0])
    if not (is_transposed or all(type(module) is nn.Linear for module in modules)):
        return None
    weights = [module.weight for module in modules]
    biases = [bias for module in modules if (bias := module.bias) is not None]
    if not are_ordinary((*weights, *biases)):
        return None
    if 0 < len(biases) < len(weights):  # Whisper's keys have none
        with torch.inference_mode(False):
            zeros = [biases[0].new_zeros(len(weight)) for weight in weights]
        pairs = zip(modules, zeros, strict=True)
        biases = [zero if module.bias is None else module.bias for module, zero in pairs]
    return (Transposed if is_transposed else Linear)(weights, biases)


def _adapters(module: Any, start: int) -> list[Adapter] | None:
    """Those that a layer now applies. None if it must be called."""
    if not hasattr(module, "base_layer"):
        return []
    if module.disable_adapters and module.merged:  # its next call unmerges them
        return None
    if module.disable_adapters or module.merged:
        return []
    adapters = []
    for name in (name for name in module.active_adapters if name in module.lora_A):
        down, up, scale = module.lora_A[name], module.lora_B[name], module.scaling[name]
        is_plain = all(type(each) is nn.Linear and each.bias is None for each in (down, up))
        is_plain = is_plain and are_ordinary([down.weight, up.weight])
        if not is_plain or name in module.lora_variant or not isinstance(scale, int | float):
            return None
        p = rate(module.lora_dropout[name])
        adapters.append(Adapter(down.weight, up.weight, start, float(scale), p))
    return adapters
