"""The handle of Apex's 2018 API: it turns the casts on and off, and scales the loss."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from apex.amp._accumulator import accumulator_of
from apex.amp._amp_state import _amp_state
from apex.amp._backward import scale_loss, scaled_backward
from apex.amp._casts import disable_casts, start_casting, stop_casting
from apex.amp._patch import inner_optimizer, patch_optimizer
from apex.amp.scaler import LossScaler

__all__ = ["AmpHandle", "NoOpHandle", "OptimWrapper", "disable_casts", "scale_loss"]

_pause = contextlib.ExitStack()


class NoOpHandle:
    """A handle that casts and scales nothing."""

    has_cache = verbose = False

    def is_active(self) -> bool:
        return False

    def wrap_optimizer(self, optimizer: Optimizer, num_loss: int = 1) -> "OptimWrapper":
        return OptimWrapper(optimizer, self, num_loss)

    def scale_loss(
        self, loss: Tensor, optimizer: Optimizer
    ) -> contextlib.AbstractContextManager[Tensor]:
        return contextlib.nullcontext(loss)

    def _disable_casts(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _clear_cache(self) -> None:
        """Clear autocast's cache of cast weights."""
        torch.clear_autocast_cache()

    def _deactivate(self) -> None:
        """Stop casting, if this handle started it."""


class AmpHandle(NoOpHandle):
    """What ``init`` returns. ``initialize`` at O1 also leaves one in ``_amp_state.handle``."""

    def __init__(
        self,
        loss_scale: float | str = "dynamic",
        enable_caching: bool = True,
        verbose: bool = False,
    ) -> None:
        self._default_scaler = LossScaler(loss_scale)
        self.has_cache, self.verbose = enable_caching, verbose

    def is_active(self) -> bool:
        return _amp_state.allows_casts

    @property
    def _is_active(self) -> bool:
        """Scripts assign to this, to pause the casts."""
        return self.is_active()

    @_is_active.setter
    def _is_active(self, active: bool) -> None:
        _pause.close()
        if not active:
            _pause.enter_context(disable_casts())

    def scale_loss(
        self, loss: Tensor, optimizer: Optimizer
    ) -> contextlib.AbstractContextManager[Tensor]:
        """As ``amp.scale_loss``, with this handle's own scale."""
        return _scaled(self, loss, optimizer, self._default_scaler)

    def _disable_casts(self) -> contextlib.AbstractContextManager[None]:
        return disable_casts()

    def _activate(self, everywhere: bool = False) -> None:
        """Make this the current handle. Casts that an earlier ``init`` turned on stay on."""
        _pause.close()
        if everywhere:
            start_casting()
        _amp_state.handle, _amp_state.deactivated = self, False

    def _deactivate(self) -> None:
        _pause.close()
        stop_casting()
        _amp_state.deactivated = True


class OptimWrapper:
    """An optimizer with a scale for each of the ``num_loss`` losses that make up a step."""

    def __init__(self, optimizer: Optimizer, amp_handle: NoOpHandle, num_loss: int) -> None:
        if not isinstance(num_loss, int) or num_loss < 1:
            raise ValueError(f"num_loss must be at least 1, got {num_loss!r}")
        self._optimizer, self._amp_handle = optimizer, amp_handle
        self._loss_scaler = [LossScaler("dynamic") for _ in range(num_loss)]
        self._loss_idx = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_optimizer"), name)

    def scale_loss(self, loss: Tensor) -> contextlib.AbstractContextManager[Tensor]:
        """Each call since the last step takes the next scale."""
        scaler = self._loss_scaler[self._loss_idx % len(self._loss_scaler)]
        self._loss_idx += 1
        return _scaled(self._amp_handle, loss, self._optimizer, scaler)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        self._loss_idx = 0
        return self._optimizer.step(*args, **kwargs)


def _scaled(
    handle: NoOpHandle, loss: Tensor, optimizer: Optimizer, scaler: LossScaler
) -> contextlib.AbstractContextManager[Tensor]:
    # Casts that are paused now may have been on in forward, so a real handle always scales.
    if not isinstance(handle, AmpHandle):
        return contextlib.nullcontext(loss)
    # This API first sees an optimizer at a backward pass.
    accumulator = accumulator_of(optimizer) or patch_optimizer(inner_optimizer(optimizer), False)
    return scaled_backward(loss, [accumulator], scaler, torch.float16)
