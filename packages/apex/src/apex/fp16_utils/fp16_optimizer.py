"""The FP16_Optimizer that wraps any optimizer."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from apex.amp._backward import backward_at_scale
from apex.amp.scaler import LossScaler
from apex.fp16_utils import loss_scaler
from apex.optimizers._wrapper import OptimizerWrapper
from halfstep.core.optimizer_state.saved_state import check_keys

_KEYS = ("loss_scaler", "overflow", "optimizer_state_dict", "fp32_from_fp16")


class FP16_Optimizer(OptimizerWrapper):
    """Keeps fp32 masters for a ``model.half()``, and unscales after each backward pass::

        optimizer = FP16_Optimizer(torch.optim.SGD(model.parameters()), dynamic_loss_scale=True)
        optimizer.zero_grad()
        optimizer.backward(loss)
        optimizer.clip_master_grads(1.0)
        optimizer.step()

    ``dynamic_loss_args`` are arguments of ``apex.amp.scaler.LossScaler``.
    """

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        """The masters, by group."""
        self._accumulator.refresh_masters()
        return self._accumulator.fp32_from_fp16_groups

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        """The parameters that have masters, by group."""
        return self._accumulator.fp16_groups

    def zero_grad(
        self, set_grads_to_None: bool = False, *, set_to_none: bool | None = None
    ) -> None:
        super().zero_grad(set_grads_to_None, set_to_none=set_to_none)

    def backward(
        self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False
    ) -> None:
        """Scale the loss and backpropagate it. Several calls accumulate."""
        self._accumulator.stash_gradients(self.loss_scaler)
        backward_at_scale(loss, self.loss_scale, retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Unscale the passes since the last call into the masters' gradients; set ``overflow``."""
        if self._accumulator.pending is not None:
            self._unscale()

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Tensor | int:
        """Clip the true gradients and return their norm before that, or -1 after an overflow."""
        self.update_master_grads()
        if self.overflow:
            return -1
        masters = self._accumulator.pairs().values()
        return torch.nn.utils.clip_grad_norm_(masters, max_norm, norm_type)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights, unless a gradient overflowed.

        A closure calls this object's ``zero_grad`` and ``backward``, and returns the loss.
        """
        self.update_master_grads()
        if closure is None:
            return self._step()

        def evaluate() -> Any:
            self._accumulator.copy_masters_to_model()
            return self._accumulator.until_finite(closure, [self.loss_scaler])

        return self._step(evaluate)

    def state_dict(self) -> dict[str, Any]:
        masters = [[master.detach() for master in group] for group in self.fp32_from_fp16_groups]
        return {
            "loss_scaler": copy.copy(self.loss_scaler),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "first_closure_call_this_step": True,  # only ever False in the middle of a step
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": masters,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume, before or after the model is loaded. A bad state changes nothing."""
        check_keys("FP16_Optimizer's state", state_dict, _KEYS)
        scaler = state_dict["loss_scaler"]
        if isinstance(scaler, loss_scaler.LossScaler):  # as Apex saved it until 2019
            scaler = scaler.for_amp()
        if not isinstance(scaler, LossScaler):
            raise TypeError(f"the saved loss_scaler is a {type(scaler).__name__}, not a LossScaler")
        saved = [master for group in state_dict["fp32_from_fp16"] for master in group]
        masters = list(self._accumulator.masters().values())
        self._load(state_dict["optimizer_state_dict"], "the saved fp32_from_fp16", saved, masters)
        self.loss_scaler, self.overflow = copy.copy(scaler), bool(state_dict["overflow"])
