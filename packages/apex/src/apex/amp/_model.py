"""Applies Apex's options to a model, with halfstep's cast and forward wrapper."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from apex.amp._amp_state import _amp_state
from apex.amp._options import Options
from apex.amp._outside_forward import widen_outside_forward
from halfstep.amp.forward.policy import Policy, Precision, check_wrappable, entry_points
from halfstep.amp.interop.wrappers import watch_for_wrappers
from halfstep.core.tensors import HALF_DTYPES
from halfstep.core.torch_private import NormWithStatistics, has_state_dict_hook, uncompiled


class _Casting(Precision):
    """Autocast, except inside ``disable_casts`` and once the handle has been deactivated."""

    @property
    def autocast(self) -> bool:
        return _amp_state.allows_casts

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
    inner = uncompiled(model)
    for module in entry_points(inner).values():
        check_wrappable("the model", module)
    return inner


def apply_options(models: list[nn.Module], options: Options, outputs: torch.dtype | None) -> None:
    """Cast the weights in place, and have each forward cast its inputs, its ops and its outputs."""
    together, dtype = nn.ModuleList(models), options.cast_model_type
    kind = _Casting if options.patch_torch_functions else Precision
    # A loss that is computed outside forward is not cast, so it must be given fp32.
    forward = kind(options.half_dtype, inputs=dtype, outputs=outputs or torch.float32)
    fp32_norms = options.keep_batchnorm_fp32
    policy = Policy(dtype or torch.float32, forward, fp32_norms=fp32_norms, keeps_ties=False)
    if policy.rounds_weights:
        policy.cast(together)
        for module in together.modules():
            is_kept = any(param.dtype != dtype for param in module.parameters(recurse=False))
            if isinstance(module, NormWithStatistics) and not (fp32_norms or is_kept):
                module.to(dtype)  # its statistics must match its weights
    elif dtype is not None:
        together.float()
    for model in models:
        policy.wrap(model)
        watch_for_wrappers(model)
        if options.half_dtype is not None:
            widen_outside_forward(model)
        if policy.rounds_weights and not has_state_dict_hook(model, _widen_state):
            model.register_state_dict_post_hook(_widen_state)


def _widen_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Upcast a state dict to fp32. Pickled models refer to this function by name."""
    widened: dict[tuple[object, ...], Tensor] = {}  # tied weights stay tied
    for key, value in state.items():
        is_half = isinstance(value, Tensor) and value.dtype in HALF_DTYPES
        # keep_vars=True asks for the parameters themselves.
        if is_half and key.startswith(prefix) and not isinstance(value, nn.Parameter):
            place = (value.device, value.data_ptr() or key, value.shape, value.stride())
            if place not in widened:
                widened[place] = value.float()
            state[key] = widened[place]
