"""Has a rounded model's own methods for loading, saving and widening use its exact weights.

Pickled models refer to the overrides by name. In a copy, which has no cast, they do nothing.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.amp.weights.exact_weights import exact_values, exceeds_precision_of
from halfstep.core.subclass import add_override
from halfstep.core.tensors import HALF_DTYPES

# Each CastModel, by its model and by each of its parts that can save itself.
casts: "weakref.WeakKeyDictionary[nn.Module, Any]" = weakref.WeakKeyDictionary()

_WIDE = (torch.float32, torch.float64)


def add_exact_methods(cast: Any) -> None:
    add_override(cast.model, _load_and_widen_exactly)
    for module in cast.model.modules():
        if hasattr(type(module), "save_pretrained"):
            add_override(module, _save_in_fp32)
            casts[module] = cast


def _load_and_widen_exactly(base: Any) -> dict[str, Any]:
    def _load_from_state_dict(self: nn.Module, state: Any, prefix: str, *args: Any) -> None:
        base._load_from_state_dict(self, state, prefix, *args)
        loaded: dict[Tensor, Tensor] = {
            param: values
            for name, param in self.named_parameters(prefix[:-1], remove_duplicate=False)
            if param.dtype in HALF_DTYPES and isinstance(values := state.get(name), Tensor)
            if values.shape == param.shape and values.dtype in _WIDE
        }
        # Weights that were only widened after rounding must not make their masters less precise.
        if self in casts and any(
            exceeds_precision_of(v, param.dtype) for param, v in loaded.items()
        ):
            casts[self].exact.store(loaded, casts[self].masters())

    def _apply(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """``float()`` and ``to()`` go through this."""
        known = casts[self].exact.known(casts[self].masters()) if self in casts else {}
        before = {param: param.dtype for param in known if param.dtype in HALF_DTYPES}
        result = base._apply(self, *args, **kwargs)
        for param, dtype in before.items():
            if param.dtype in _WIDE:
                param.data.copy_(exact_values(param.to(dtype), known[param]))
        return result

    return {"_load_from_state_dict": _load_from_state_dict, "_apply": _apply}


def _save_in_fp32(base: Any) -> dict[str, Any]:
    @functools.wraps(base.save_pretrained)
    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self not in casts:
            return base.save_pretrained(self, *args, **kwargs)
        names = {_place(param): name for name, param in self.named_parameters()}
        with casts[self].in_fp32("save"):
            if state := kwargs.get("state_dict"):  # Accelerate's users pass the rounded weights
                exact = {place: self.get_parameter(name).detach() for place, name in names.items()}
                kwargs["state_dict"] = {k: exact.get(_place(v), v) for k, v in state.items()}
            return base.save_pretrained(self, *args, **kwargs)

    return {"save_pretrained": save_pretrained}


def _place(value: Any) -> object:
    is_rounded = isinstance(value, Tensor) and value.dtype in HALF_DTYPES
    return (value.data_ptr(), value.shape, value.stride()) if is_rounded else id(value)
