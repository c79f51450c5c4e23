"""Puts a model into Apex's options, with halfstep's cast and forward wrapper."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DataParallel, DistributedDataParallel

from apex.amp._amp_state import _amp_state
from apex.amp._options import Options
from halfstep.amp._model import cast_parameters, device_types_of, entry_points, holds_fp32_values
from halfstep.amp._wrap import Precision, check_wrappable, set_precision
from halfstep.core.tensors import HALF_DTYPES


class _Casting(Precision):
    """Autocast, except inside ``disable_casts``."""

    @property
    def autocast(self) -> bool:
        return not _amp_state.casts_disabled

    @autocast.setter
    def autocast(self, value: object) -> None:
        """The dataclass's constructor assigns to each field."""


def unwrapped(model: nn.Module) -> nn.Module:
    """Check a model, and return the module to change: that inside torch.compile's wrapper."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"models must be Modules, got {type(model).__name__}")
    if isinstance(model, (DataParallel, DistributedDataParallel)):
        raise RuntimeError(
            f"the model is already wrapped in {type(model).__name__}; call amp.initialize first"
        )
    inner: nn.Module = getattr(model, "_orig_mod", model)
    for module in entry_points(inner).values():
        if "forward" in vars(module) and not isinstance(module, torch.jit.ScriptModule):
            raise ValueError(
                "the model's forward has been replaced on the instance; "
                "call amp.initialize before whatever does that"
            )
        check_wrappable("the model", module)
    return inner


def cast_models(models: list[nn.Module], options: Options) -> None:
    """Cast the weights in place."""
    together, dtype = nn.ModuleList(models), options.cast_model_type
    if dtype is None:
        return
    if not options.has_half_weights:
        together.float()
        return
    norms = [module for module in together.modules() if isinstance(module, _NormBase)]
    cast_parameters(together, dtype, norms if options.keep_batchnorm_fp32 else [])
    if not options.keep_batchnorm_fp32:
        for norm in norms:
            norm.to(dtype)  # its statistics must match its weights


def wrap_forward(model: nn.Module, options: Options, outputs: torch.dtype | None) -> None:
    """Have forward cast its inputs, its ops and its outputs."""
    types = device_types_of(model)
    kind = _Casting if options.patch_torch_functions else Precision
    precision = kind(
        dtype=options.half_dtype,
        # Buffers stay in fp32, and need autocast where they meet 16-bit weights.
        autocast=(options.has_half_weights and holds_fp32_values(model)) or None,
        inputs=options.cast_model_type,
        # A loss that is computed outside forward is not cast, so it must be given fp32.
        outputs=outputs or torch.float32,
        device_types=types if len(types) > 1 else (),
    )
    for module in entry_points(model).values():
        set_precision(module, precision)
    if options.has_half_weights and _widen_state not in model._state_dict_hooks.values():
        model.register_state_dict_post_hook(_widen_state)


def _widen_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Checkpoints hold fp32 at every level. Pickled models refer to this function by name."""
    widened: dict[tuple[object, ...], Tensor] = {}  # tied weights stay tied
    for key, value in state.items():
        is_half = isinstance(value, Tensor) and value.dtype in HALF_DTYPES
        # keep_vars=True asks for the parameters themselves.
        if is_half and key.startswith(prefix) and not isinstance(value, nn.Parameter):
            place = (value.device, value.data_ptr() or key, value.shape, value.stride())
            if place not in widened:
                widened[place] = value.float()
            state[key] = widened[place]
