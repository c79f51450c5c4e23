"""Loss scales for a loop that unscales and skips by itself. Checkpoints name these classes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from apex.amp import scaler
from apex.amp._backward import backward_at_scale
from halfstep.amp.kernels.norms import scaled_norms
from halfstep.amp.step.scale_state import check_scale

_HIGHEST = 2.0**126


class LossScaler:
    """A constant scale, which never reports an overflow."""

    def __init__(self, scale: float = 1) -> None:
        check_scale("scale", scale)
        self.cur_scale = scale

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return False

    def update_scale(self, overflow: bool) -> None:
        """Do nothing: the scale is constant."""

    def scale_gradient(self, module: nn.Module, grad_in: Any, grad_out: Any) -> tuple[Any, ...]:
        """A backward hook that scales the gradients of a module's inputs."""
        return tuple(None if grad is None else grad * self.loss_scale for grad in grad_in)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        backward_at_scale(loss, self.loss_scale, retain_graph)

    def for_amp(self) -> scaler.LossScaler:
        return scaler.LossScaler(self.cur_scale)


class DynamicLossScaler(LossScaler):
    """Falls at an overflow, down to 1, and grows after ``scale_window`` steps without one."""

    def __init__(
        self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000
    ) -> None:
        super().__init__(init_scale)
        self.scale_factor, self.scale_window = scale_factor, scale_window
        self.cur_iter, self.last_overflow_iter = 0, -1

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        grads = [param.grad for param in params if param.grad is not None]
        return bool(grads) and not scaled_norms(grads).values.isfinite().all()

    @staticmethod
    def _has_inf_or_nan(tensor: Tensor) -> bool:
        return not scaled_norms([tensor]).values.isfinite().all()

    def update_scale(self, overflow: bool) -> None:
        if overflow:
            self.last_overflow_iter = self.cur_iter
            self.cur_scale = max(self.cur_scale / self.scale_factor, 1)
        self.cur_iter += 1
        if not overflow and self._good_steps() == 0:
            self.cur_scale = min(self.cur_scale * self.scale_factor, _HIGHEST)

    def for_amp(self) -> scaler.LossScaler:
        rules = self.scale_factor, self.scale_window, 1.0, _HIGHEST
        converted = scaler.LossScaler("dynamic", self.cur_scale, *rules)
        converted._unskipped = self._good_steps()
        return converted

    def _good_steps(self) -> int:
        """The steps without overflow since the scale last changed."""
        return (self.cur_iter - self.last_overflow_iter - 1) % self.scale_window


# torch.load refuses classes that it has not been told are plain data.
torch.serialization.add_safe_globals([LossScaler, DynamicLossScaler])
