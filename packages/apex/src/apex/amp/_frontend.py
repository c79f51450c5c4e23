"""The calls of a training loop."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from apex.amp._accumulator import GradientAccumulator
from apex.amp._amp_state import _amp_state
from apex.amp._model import apply_options, unwrapped
from apex.amp._options import DISABLED, Options, resolve_options
from apex.amp._patch import accumulator_of, patch_optimizer
from apex.amp.scaler import LossScaler
from halfstep.amp.masters import check_swappable, params_of
from halfstep.amp.policy import backward_in
from halfstep.amp.scale_state import check_scale
from halfstep.core.checks import check_float
from halfstep.core.saved_state import check_keys, saved_number
from halfstep.core.tensors import sum_dtype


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
        _amp_state.opt_properties, _amp_state.loss_scalers = DISABLED, []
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
    modules = [unwrapped(model) for model in _listed(models)]
    for optimizer in _listed(optimizers):
        params_of(optimizer)  # refuses what is not a torch optimizer, such as an FP16_Optimizer
        if accumulator_of(optimizer) is not None:
            raise RuntimeError("an optimizer can go through amp.initialize only once")
        if options.master_weights:
            check_swappable(optimizer)

    apply_options(modules, options, cast_model_outputs)
    for optimizer in _listed(optimizers):
        patch_optimizer(optimizer, options.master_weights)
    _amp_state.opt_properties, _amp_state.loss_scalers = options, scalers
    _amp_state.verbosity = verbosity
    return result


@contextlib.contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Optimizer | Sequence[Optimizer],
    loss_id: int = 0,
    model: nn.Module | None = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yield the loss times its scale, in fp32, for ``backward()``::

        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()

    On exit the new gradients are unscaled and added to the earlier ones, and the scale moves.
    After an overflow, the next ``step()`` of these optimizers does nothing.

    Args:
        model: Apex never read it.
        delay_unscale: leave the gradients scaled, for the next pass to add to.
        delay_overflow_check: unscale, but leave the check and the scale to the next pass.
    """
    options = _options()
    if not options.enabled:
        yield loss
        return
    check_float("loss", loss)
    if loss_id not in range(len(_amp_state.loss_scalers)):
        raise ValueError(
            f"loss_id is {loss_id!r}, but amp.initialize had "
            f"num_losses={len(_amp_state.loss_scalers)}"
        )
    scaler = _amp_state.loss_scalers[loss_id]
    accumulators = [_initialized_accumulator(optimizer) for optimizer in _listed(optimizers)]
    for accumulator in accumulators:
        if accumulator.pending not in (None, scaler):  # left scaled by another loss
            accumulator.settle()
        accumulator.set_aside(scaler)

    try:
        with backward_in(options.half_dtype, loss.is_cpu):
            yield loss.to(sum_dtype(loss)) * scaler.loss_scale()
    except BaseException:
        for accumulator in accumulators:
            accumulator.abandon()
        raise
    if delay_unscale:
        return
    done: set[Tensor] = set()
    for accumulator in accumulators:
        accumulator.unscale(scaler, done)
        done.update(params_of(accumulator.optimizer))
    if not delay_overflow_check and scaler.update_scale():
        for accumulator in accumulators:
            accumulator.skips_step = True
        _report(
            f"Overflow in loss {loss_id}: skipping the step; "
            f"the loss scale is now {scaler.loss_scale():g}"
        )


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    """The tensors that the optimizer updates. After ``scale_loss`` they hold true gradients."""
    accumulator = accumulator_of(optimizer)
    if accumulator is not None:
        return iter(accumulator.pairs().values())
    return (param for group in optimizer.param_groups for param in group["params"])


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """The state of each loss's scale."""
    state = {} if destination is None else destination
    for index, scaler in enumerate(_amp_state.loss_scalers):
        state[f"loss_scaler{index}"] = {
            "loss_scale": scaler.loss_scale(),
            "unskipped": scaler._unskipped,
        }
    return state


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restore the scales after ``initialize``. A bad state is refused and changes nothing."""
    _options()
    check_keys("amp's state", state_dict, ())
    for key, entry in state_dict.items():
        if not str(key).startswith("loss_scaler"):
            raise ValueError(f"amp's state has the unknown key {key!r}")
        check_keys(f"the saved {key}", entry, ("loss_scale", "unskipped"))
        check_scale(f"the saved loss_scale of {key}", entry["loss_scale"])
        saved_number(f"the saved unskipped of {key}", entry["unskipped"])
    scalers = _amp_state.loss_scalers
    if len(state_dict) != len(scalers):
        _report(f"Loading {len(state_dict)} saved loss scales into a run with {len(scalers)}")
    for scaler, entry in zip(scalers, state_dict.values(), strict=False):
        scaler._loss_scale, scaler._unskipped = entry["loss_scale"], entry["unskipped"]


def _options() -> Options:
    if _amp_state.opt_properties is None:
        raise RuntimeError("call amp.initialize(model, optimizer) first")
    return _amp_state.opt_properties


def _initialized_accumulator(optimizer: Optimizer) -> GradientAccumulator:
    accumulator = accumulator_of(optimizer)
    # Wrappers such as accelerate's keep the real optimizer under this name.
    if accumulator is None and hasattr(optimizer, "optimizer"):
        accumulator = accumulator_of(optimizer.optimizer)
    if accumulator is None:
        raise RuntimeError(f"this {type(optimizer).__name__} was not passed to amp.initialize")
    return accumulator


def _listed(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return list(dict.fromkeys(value))
    return [] if value is None else [value]


def _report(message: str) -> None:
    is_first_rank = not (dist.is_available() and dist.is_initialized() and dist.get_rank())
    if _amp_state.verbosity > 0 and is_first_rank:
        print(message)
