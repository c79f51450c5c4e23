"""One scaled backward pass, for the optimizers that its gradients belong to."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from apex.amp._accumulator import GradientAccumulator, accumulator_of, note_overflow
from apex.amp._amp_state import _amp_state, maybe_print
from apex.amp._model_gradients import drop_if_counted
from apex.amp._options import Options
from apex.amp.scaler import LossScaler
from halfstep.amp.forward.policy import backward_in
from halfstep.amp.step.backward_pass import BackwardPass
from halfstep.amp.weights.masters import params_of
from halfstep.core.amp_modes import outside_modes
from halfstep.core.checks import check_float
from halfstep.core.tensors import fp32_scalar, sum_dtype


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
    options = initialized_options()
    if not options.enabled:
        yield loss
        return
    if loss_id not in range(len(_amp_state.loss_scalers)):
        raise ValueError(
            f"loss_id is {loss_id!r}, but amp.initialize had "
            f"num_losses={len(_amp_state.loss_scalers)}"
        )
    scaler = _amp_state.loss_scalers[loss_id]
    accumulators = [_initialized_accumulator(optimizer) for optimizer in listed(optimizers)]
    delays = delay_unscale, delay_overflow_check
    backward = scaled_backward(loss, accumulators, scaler, options.half_dtype, loss_id, *delays)
    with outside_modes(), backward as scaled:  # the modes of a model's method would only slow it
        yield scaled


@contextlib.contextmanager
def scaled_backward(
    loss: Tensor,
    accumulators: Sequence[GradientAccumulator],
    scaler: LossScaler,
    half_dtype: torch.dtype | None,
    loss_id: int = 0,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """The implementation of ``scale_loss``; see its docstring."""
    check_float("loss", loss)
    for accumulator in accumulators:
        if accumulator.pending not in (None, scaler):  # left scaled by another loss
            accumulator.unscale_pending()
        accumulator.gather()
    for accumulator in accumulators:  # only now, as they may share a weight
        accumulator.stash_gradients(scaler)

    listed_params = {param for accumulator in accumulators for param in accumulator.pairs()}

    def is_other_weight(tensor: Tensor) -> bool:
        """Scripts divide the gradient of an input by the scale themselves."""
        if is_other := isinstance(tensor, nn.Parameter) and tensor not in listed_params:
            drop_if_counted(tensor)
        return is_other

    scale = None if scaler.loss_scale() == 1 else fp32_scalar(scaler.loss_scale(), loss.device)
    others = BackwardPass(loss, scale, None, wants=is_other_weight)
    try:
        with others, backward_in(half_dtype, loss.is_cpu):
            yield loss.to(sum_dtype(loss)) * scaler.loss_scale()
    except BaseException:
        for accumulator in accumulators:
            accumulator.abandon()
        raise
    for _, norms in others.stray_norms:
        note_overflow(scaler, ~norms.values.isfinite().all())
    if delay_unscale:
        return
    done: set[Tensor] = set()
    for accumulator in accumulators:
        accumulator.unscale(scaler, done)
        done.update(params_of(accumulator.optimizer))
    if not delay_overflow_check and scaler.update_scale():
        for accumulator in accumulators:
            accumulator.skips_step = True
        maybe_print(
            f"Overflow in loss {loss_id}: skipping the step; "
            f"the loss scale is now {scaler.loss_scale():g}",
            rank0=True,
        )


def backward_at_scale(loss: Tensor, scale: float, retain_graph: bool) -> None:
    """Run backward on the scaled loss, for a model in fp16. The gradients stay scaled."""
    check_float("loss", loss)
    with backward_in(torch.float16, loss.is_cpu):
        (loss.to(sum_dtype(loss)) * float(scale)).backward(retain_graph=retain_graph)


def initialized_options() -> Options:
    if not hasattr(_amp_state, "opt_properties"):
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


def listed(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return list(dict.fromkeys(value))
    return [] if value is None else [value]
