"""Adapts the step engine to Apex's API, and holds unscaled gradients until the step."""

import contextlib
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from apex.amp._model_gradients import ModelGradients
from apex.amp.scaler import LossScaler
from halfstep.amp.step.engine import StepEngine, gradients_of
from halfstep.amp.step.scaled_gradient import as_they_are
from halfstep.amp.weights.masters import Masters, SwappedMasters, params_of
from halfstep.core.amp_modes import outside_modes
from halfstep.core.optimizer_state.interrupts import whole_step
from halfstep.core.optimizer_state.saved_state import check_fits
from halfstep.core.optimizer_state.step_protocol import Handover, can_fuse
from halfstep.core.tensors import fp32_scalar, moved
from halfstep.core.torch_private import base_of, disable_dynamo, mark_stepped
from halfstep.optimizers.base import BaseOptimizer

Result = TypeVar("Result")


class GradientAccumulator:
    """Unscales each backward pass by itself, so passes with different scales add up.

    True gradients end up on the tensors in the optimizer's groups: with ``master_weights``, fp32
    masters take the 16-bit parameters' places there.
    """

    _model_gradients: ModelGradients | None = None

    def __init__(self, optimizer: Optimizer, master_weights: bool) -> None:
        self.optimizer = optimizer
        # Masters start from the rounded weights: those are all that DistributedDataParallel sends
        # to the other ranks.
        masters = SwappedMasters(optimizer, True, {}) if master_weights else Masters(optimizer)
        self._engine = StepEngine(masters, ranks="alone")
        self._earlier: dict[Tensor, Tensor] = {}  # true gradients, by the tensor that had them
        self.pending: LossScaler | None = None  # the scaler of gradients that are still scaled
        self.skips_step = False

    def show_true_model_gradients(self) -> None:
        """For amp. With an FP16_Optimizer, scripts expect those of the model to stay scaled."""
        self._model_gradients = ModelGradients(self._engine.masters)

    def pairs(self) -> dict[Tensor, Tensor]:
        """Each of the model's parameters, and the tensor that the optimizer updates for it."""
        return dict(zip(self._engine.masters.params(), params_of(self.optimizer), strict=True))

    def masters(self) -> dict[Tensor, Tensor]:
        return {param: master for param, master in self.pairs().items() if master is not param}

    def adopt(self, frozen: Iterable[Tensor]) -> None:
        cast(SwappedMasters, self._engine.masters).adopt(frozen)

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        """Scripts that skip a step by hand clear the masters' gradients through this name."""
        return list(self.masters().values())

    @property
    def all_fp16_params(self) -> list[Tensor]:
        return list(self.masters())

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        """The parameters that have masters, by group."""
        params = {master: param for param, master in self.masters().items()}
        return [[params[master] for master in group] for group in self.fp32_from_fp16_groups]

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        masters = set(self.masters().values())
        groups = self.optimizer.param_groups
        return [[tensor for tensor in group["params"] if tensor in masters] for group in groups]

    @property
    def already_patched(self) -> bool:
        """Scripts read this to learn that the next step will be skipped."""
        return self.skips_step

    def stash_gradients(self, scaler: LossScaler) -> None:
        """Stash the unscaled gradients before a backward pass, unless they are still scaled."""
        if self.pending is not None:
            return
        with self._engine.masters.unwatched():  # only for speed
            self.gather()
            self.pending = scaler
            for param, target in self._pairs_to_stash().items():
                grad = target.grad
                if grad is not None:
                    # A view belongs to a bucket that DistributedDataParallel is about to refill.
                    self._earlier[target] = grad if base_of(grad) is None else grad.clone()
                param.grad = target.grad = None

    @disable_dynamo
    @torch.no_grad()
    def unscale(self, scaler: LossScaler, done: Container[Tensor] = ()) -> None:
        """Divide the new gradients by the scale, note an overflow, and add the earlier ones.

        ``done`` are tensors that another optimizer shares, and has unscaled already.
        """
        params = [param for param, target in self.pairs().items() if target not in done]
        with as_they_are(param.grad for param in params):  # another optimizer may share some
            if gradients := gradients_of(params):
                scale = fp32_scalar(scaler.loss_scale(), next(iter(gradients)).device)
                note_overflow(scaler, self._engine.unscale(gradients, scale)[0].skipped)
                if self._model_gradients is not None:
                    self._model_gradients.note_unscaled(scale)

        for target, earlier in self._earlier.items():
            if target.grad is None:
                target.grad = earlier
            elif target.grad.is_sparse:
                target.grad = earlier + target.grad
            else:
                target.grad.add_(earlier)
        self._earlier, self.pending = {}, None

    def unscale_pending(self) -> None:
        """Unscale the gradients that ``delay_unscale`` left scaled, if there are any."""
        if (scaler := self.pending) is not None:
            self.unscale(scaler)
            self.skips_step |= scaler.update_scale()

    def step(self, step: Callable[..., Result], *args: Any, **kwargs: Any) -> Result | None:
        """Call ``step`` on the masters and round them into the model, unless a pass overflowed."""
        # A model's own method may take the step, under amp's modes, which only a closure needs.
        modes = contextlib.nullcontext() if args else outside_modes()
        with whole_step(self.optimizer), self._engine.masters.unwatched(), modes:
            return self._step(step, args, kwargs)

    def _step(self, step: Callable[..., Result], args: Any, kwargs: Any) -> Result | None:
        self.gather()
        masters, result = self.masters(), None
        if not self.skips_step:
            # The kernel may write the model's weights if no other code changes masters after it.
            optimizer = cast(BaseOptimizer, self.optimizer)
            fused = can_fuse(optimizer) and not (args or optimizer.runs_user_code(step))
            result = self._engine.update(lambda: step(*args, **kwargs), Handover(), masters, fused)
        # Scripts clear gradients through the model, which cannot reach those of the masters.
        for master in masters.values():
            master.grad = None
        self._engine.end_step()
        self.skips_step = False
        mark_stepped(self.optimizer)
        return result

    def until_finite(self, closure: Callable[[], Result], scalers: Sequence[LossScaler]) -> Result:
        """Repeat the closure at lower scales until it is finite: a begun step cannot be skipped."""
        while True:
            scales = [scaler.loss_scale() for scaler in scalers]
            loss = closure()
            self.unscale_pending()
            if not self.skips_step:
                return loss
            self.skips_step = False
            self.optimizer.zero_grad()
            if scales == [scaler.loss_scale() for scaler in scalers]:
                raise FloatingPointError(
                    f"the closure's gradients overflow at the lowest loss scale, {min(scales):g}"
                )

    def abandon(self) -> None:
        """After a backward pass that failed, put back the gradients from before it."""
        for param, target in self._pairs_to_stash().items():
            param.grad = None
            target.grad = self._earlier.get(target)
        self.forget()

    def forget(self) -> None:
        """Drop the stashed gradients, as after ``zero_grad``."""
        self._earlier, self.pending = {}, None

    def refresh_masters(self) -> None:
        """Copy weights that were loaded or edited since the last step into the masters."""
        self._engine.masters.current(self.masters())

    def copy_masters_to_model(self) -> None:
        self._engine.round_masters(self.masters())

    def gather(self) -> None:
        """Apply to the masters whatever has happened to the model's own gradients."""
        if self._model_gradients is not None:
            self._model_gradients.gather()

    def _pairs_to_stash(self) -> dict[Tensor, Tensor]:
        """The pairs whose gradients are set aside: all, or at a scale of 1 those with masters."""
        scaler = self.pending
        is_scaled = scaler is None or scaler.dynamic or scaler.loss_scale() != 1
        return self.pairs() if is_scaled else self.masters()


def note_overflow(scaler: LossScaler, overflowed: Tensor) -> None:
    flag = scaler._overflow_buf = moved(scaler._overflow_buf, overflowed.device)
    flag.masked_fill_(overflowed, 1)


def accumulator_of(optimizer: Optimizer) -> GradientAccumulator | None:
    accumulator: GradientAccumulator | None = getattr(optimizer, "_amp_stash", None)
    return accumulator


def check_masters(name: str, saved: Sequence[Tensor | None], masters: Sequence[Tensor]) -> None:
    if len(saved) != len(masters):
        raise ValueError(f"{name} has {len(saved)} tensors, but needs {len(masters)}")
    for index, (values, master) in enumerate(zip(saved, masters, strict=True)):
        if values is not None:
            check_fits(f"{name}[{index}]", values, master)


@torch.no_grad()
def load_masters(saved: Sequence[Tensor], masters: Sequence[Tensor]) -> None:
    for values, master in zip(saved, masters, strict=True):
        master.copy_(values)
