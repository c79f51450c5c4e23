"""Sets up mixed precision, and saves and loads its scales."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from apex._absent import explain_missing
from apex.amp._accumulator import accumulator_of
from apex.amp._amp_state import _amp_state, maybe_print
from apex.amp._backward import initialized_options, listed
from apex.amp._model import apply_options, unwrapped
from apex.amp._options import disabled, resolve_options
from apex.amp._patch import inner_optimizer, patch_optimizer
from apex.amp.handle import AmpHandle
from apex.amp.scaler import LossScaler
from halfstep.amp.step.scale_state import check_scale
from halfstep.amp.weights.masters import check_swappable, params_of
from halfstep.core.optimizer_state.saved_state import check_keys, saved_number

__getattr__ = explain_missing(__name__)


def initialize(
    models: nn.Module | Sequence[nn.Module],
    optimizers: Optimizer | Sequence[Optimizer] | None = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None,
    patch_torch_functions: bool | str | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | str | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    """Set up mixed precision in place, and return ``(models, optimizers)``, or just ``models``.

    ======  =========  ========  ==============  =======  =======
    level   weights    autocast  fp32 BatchNorm  masters  scale
    ======  =========  ========  ==============  =======  =======
    O0      fp32       no                        no       1
    O1      unchanged  yes                       no       dynamic
    O2      fp16       no        yes             yes      dynamic
    O3      fp16       no        no              no       1
    ======  =========  ========  ==============  =======  =======

    The arguments from ``cast_model_type`` to ``loss_scale`` each override one column.
    """
    result = models if optimizers is None else (models, optimizers)
    if not enabled:
        _amp_state.opt_properties, _amp_state.loss_scalers = disabled(), []
        return result

    options = resolve_options(
        opt_level,
        cast_model_type,
        loss_scale,
        patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
    )
    if not isinstance(num_losses, int) or num_losses < 1:
        raise ValueError(f"num_losses must be at least 1, got {num_losses!r}")
    if cast_model_outputs is not None and not getattr(cast_model_outputs, "is_floating_point", 0):
        raise ValueError(f"cast_model_outputs must be a float dtype, got {cast_model_outputs!r}")
    scalers = [
        LossScaler(options.loss_scale, min_loss_scale=min_loss_scale, max_loss_scale=max_loss_scale)
        for _ in range(num_losses)
    ]
    modules = [unwrapped(model) for model in listed(models)]
    stepped = [inner_optimizer(optimizer) for optimizer in listed(optimizers)]
    for optimizer in stepped:
        params_of(optimizer)  # refuses what is not a torch optimizer, such as an FP16_Optimizer
        if accumulator_of(optimizer) is not None:
            raise RuntimeError("an optimizer can go through amp.initialize only once")
        if options.master_weights:
            check_swappable(optimizer)

    apply_options(modules, options, cast_model_outputs)
    for optimizer in stepped:
        patch_optimizer(optimizer, options.master_weights)
    _amp_state.opt_properties, _amp_state.loss_scalers = options, scalers
    _amp_state.verbosity = verbosity
    if options.patch_torch_functions:
        AmpHandle(options.loss_scale, verbose=verbosity == 2)._activate()
    return result


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """The state of each loss's scale."""
    state = {} if destination is None else destination
    for index, scaler in enumerate(getattr(_amp_state, "loss_scalers", ())):
        state[f"loss_scaler{index}"] = {
            "loss_scale": scaler.loss_scale(),
            "unskipped": scaler._unskipped,
        }
    return state


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restore the scales after ``initialize``. A bad state is refused and changes nothing."""
    initialized_options()
    check_keys("amp's state", state_dict, ())
    for key, entry in state_dict.items():
        if not str(key).startswith("loss_scaler"):
            raise ValueError(f"amp's state has the unknown key {key!r}")
        check_keys(f"the saved {key}", entry, ("loss_scale", "unskipped"))
        check_scale(f"the saved loss_scale of {key}", entry["loss_scale"])
        saved_number(f"the saved unskipped of {key}", entry["unskipped"])
    scalers = _amp_state.loss_scalers
    if len(state_dict) != len(scalers):
        message = f"Loading {len(state_dict)} saved loss scales into a run with {len(scalers)}"
        maybe_print(message, rank0=True)
    for scaler, entry in zip(scalers, state_dict.values(), strict=False):
        scaler._loss_scale, scaler._unskipped = entry["loss_scale"], entry["unskipped"]
