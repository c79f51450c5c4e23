"""One optimizer's gradients and masters between a scaled backward pass and its step."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from apex.amp.scaler import LossScaler
from halfstep.amp._gradient_check import gradients_of
from halfstep.amp._masters import SwappedMasters
from halfstep.amp._scaler import params_of
from halfstep.amp.tensor_norms import scaled_norms
from halfstep.core.saved_state import check_fits
from halfstep.core.tensors import moved

Result = TypeVar("Result")


class Stash:
    """Unscales each backward pass by itself, so passes with different scales add up.

    True gradients end up on the tensors in the optimizer's groups: with ``master_weights``, fp32
    masters take the 16-bit parameters' places there.
    """

    def __init__(self, optimizer: Optimizer, master_weights: bool) -> None:
        self.optimizer = optimizer
        # Masters start from the rounded weights: those are all that DistributedDataParallel sends
        # to the other ranks.
        self._masters = SwappedMasters(optimizer, True, {}) if master_weights else None
        self._earlier: dict[Tensor, Tensor] = {}  # true gradients, by the tensor that had them
        self.pending: LossScaler | None = None  # the scaler of gradients that are still scaled
        self.skips_step = False

    def pairs(self) -> dict[Tensor, Tensor]:
        """Each of the model's parameters, and the tensor that the optimizer updates for it."""
        params = params_of(self.optimizer) if self._masters is None else self._masters.params()
        return dict(zip(params, params_of(self.optimizer), strict=True))

    def masters(self) -> dict[Tensor, Tensor]:
        return {param: master for param, master in self.pairs().items() if master is not param}

    def adopt(self, frozen: Iterable[Tensor]) -> None:
        if self._masters is not None:
            self._masters.adopt(frozen)

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        """Scripts that skip a step by hand clear the masters' gradients through this name."""
        return list(self.masters().values())

    def set_aside(self, scaler: LossScaler) -> None:
        """Make room for a backward pass, unless it adds to one that is still scaled."""
        if self.pending is not None:
            return
        self.pending = scaler
        for param, target in self._displaced().items():
            grad = target.grad
            if grad is not None:
                # A view belongs to a bucket that DistributedDataParallel is about to fill again.
                self._earlier[target] = grad if grad._base is None else grad.clone()
            param.grad = target.grad = None

    @torch.no_grad()
    def unscale(self, scaler: LossScaler, done: Container[Tensor] = ()) -> None:
        """Divide the new gradients by the scale, note an overflow, and add the earlier ones.

        ``done`` are tensors that another optimizer shares, and has unscaled already.
        """
        pairs = {param: target for param, target in self.pairs().items() if target not in done}
        sources, outputs = [], []
        for param, grad in gradients_of(list(pairs)).items():
            target = pairs[param]
            if target is not param:
                if target.device != param.device:
                    self.refresh_masters()
                if grad.is_sparse:
                    grad = target.grad = grad.to(target.dtype).coalesce()
                else:
                    target.grad = torch.empty_like(target)
            sources.append(grad)
            outputs.append(target.grad)
        if sources:
            inverse = torch.full(
                (), 1 / scaler.loss_scale(), dtype=torch.float32, device=sources[0].device
            )
            overflowed = ~scaled_norms(sources, outputs, inverse).values.isfinite().all()  # type: ignore[arg-type]
            flag = scaler._overflow_buf = moved(scaler._overflow_buf, overflowed.device)
            flag.masked_fill_(overflowed, 1)

        for target, earlier in self._earlier.items():
            if target.grad is None:
                target.grad = earlier
            elif target.grad.is_sparse:
                target.grad = earlier + target.grad
            else:
                target.grad.add_(earlier)
        self._earlier, self.pending = {}, None

    def settle(self) -> None:
        """Finish a pass whose unscaling was put off, if there is one."""
        if (scaler := self.pending) is not None:
            self.unscale(scaler)
            self.skips_step |= scaler.update_scale()

    def step(self, update: Callable[[], Result]) -> Result | None:
        """Call ``update`` on the masters and copy them to the model, unless a pass overflowed."""
        result = None
        if not self.skips_step:
            self.refresh_masters()
            result = update()
            self.copy_masters_to_model()
        # Scripts clear gradients through the model, which cannot reach the masters'.
        for master in self.masters().values():
            master.grad = None
        self.skips_step = False
        # Without this, a scheduler warns after a skip that it was stepped before its optimizer.
        self.optimizer._opt_called = True  # type: ignore[attr-defined]
        return result

    def until_finite(self, closure: Callable[[], Result], scalers: Sequence[LossScaler]) -> Result:
        """A step that has begun cannot be skipped, so repeat its closure while the scale falls."""
        while True:
            scales = [scaler.loss_scale() for scaler in scalers]
            loss = closure()
            self.settle()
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
        for param, target in self._displaced().items():
            param.grad = None
            target.grad = self._earlier.get(target)
        self.forget()

    def forget(self) -> None:
        """The gradients have been cleared, so those that were set aside go too."""
        self._earlier, self.pending = {}, None

    def refresh_masters(self) -> None:
        """Take over the weights that were loaded or edited since the last step."""
        if self._masters is not None:
            self._masters.current(self.masters())

    @torch.no_grad()
    def copy_masters_to_model(self) -> None:
        if masters := self.masters():
            torch._foreach_copy_(list(masters), list(masters.values()))

    def _displaced(self) -> dict[Tensor, Tensor]:
        """Gradients that are never scaled add up in place, as ``no_sync`` expects of them."""
        scaler = self.pending
        is_scaled = scaler is None or scaler.dynamic or scaler.loss_scale() != 1
        return self.pairs() if is_scaled else self.masters()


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
