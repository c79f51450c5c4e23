"""The FP16_Optimizer that went with the FusedAdam of 2019, in its nested checkpoint layout."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor

from apex.amp._backward import backward_at_scale
from apex.amp.scaler import LossScaler
from apex.optimizers._wrapper import OptimizerWrapper
from halfstep.core.optimizer_state.interrupts import whole_step
from halfstep.core.optimizer_state.saved_state import check_keys, saved_number

_LIMITS = {"min_loss_scale": 1.0, "max_loss_scale": 2.0**126}
_DYNAMIC_KEYS = ("last_overflow_iter", "scale_factor", "scale_window")


class FP16_Optimizer(OptimizerWrapper):
    """Keeps fp32 masters for a ``model.half()``. Gradients stay scaled until ``step``.

    A dynamic scale starts at 2^16, halves on overflow down to 1, and doubles after 1,000 good
    steps::

        optimizer = FP16_Optimizer(FusedAdam(groups, max_grad_norm=1.0), dynamic_loss_scale=True)
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    """

    _dynamic_defaults = MappingProxyType({"scale_window": 1000, **_LIMITS})
    cur_scale = OptimizerWrapper.loss_scale
    cur_iter = 0
    last_overflow_iter = -1

    @property
    def fp32_groups(self) -> list[list[Tensor]]:
        """The tensors that the optimizer updates, brought up to date with the model."""
        self._accumulator.refresh_masters()
        return [group["params"] for group in self.param_groups]

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        """Scale the loss and backpropagate it. Several calls accumulate."""
        backward_at_scale(loss, self.loss_scale, retain_graph)

    def step(self, closure: None = None) -> None:
        """Unscale, move the scale, and update the weights unless a gradient overflowed."""
        if closure is not None:
            raise ValueError("a closure needs apex.fp16_utils.FP16_Optimizer")
        with whole_step(self._accumulator.optimizer):
            self._unscale()
            if self.overflow:
                self.last_overflow_iter = self.cur_iter
            self.cur_iter += 1
            self._step()

    def state_dict(self) -> dict[str, Any]:
        state = {
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "cur_scale": self.loss_scale,
            "cur_iter": self.cur_iter,
        }
        if self.dynamic_loss_scale:
            rules = self.loss_scaler._state.rules
            values = (self.last_overflow_iter, rules.growth_factor, rules.growth_interval)
            state.update(zip(_DYNAMIC_KEYS, values, strict=True))
        return state | self._save_tensors()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume, before or after the model is loaded. A bad state changes nothing."""
        name = "FP16_Optimizer's state"
        check_keys(name, state_dict, ("dynamic_loss_scale", "cur_scale", "cur_iter"))
        iteration = int(saved_number("the saved cur_iter", state_dict["cur_iter"]))
        scale, last_overflow = state_dict["cur_scale"], -1
        if state_dict["dynamic_loss_scale"]:
            check_keys(name, state_dict, _DYNAMIC_KEYS)
            last_overflow, factor, window = (state_dict[key] for key in _DYNAMIC_KEYS)
            scaler = LossScaler("dynamic", scale, factor, window, **_LIMITS)
            scaler._unskipped = (iteration - last_overflow - 1) % window
        else:
            scaler = LossScaler(scale)
        optimizer_state, saved = self._read_tensors(state_dict)
        masters = [master for group in self.fp32_groups for master in group]
        self._load(optimizer_state, "the saved masters", saved, masters)
        self.loss_scaler, self.cur_iter, self.last_overflow_iter = scaler, iteration, last_overflow

    def _save_tensors(self) -> dict[str, Any]:
        return {
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_groups": [[master.detach() for master in group] for group in self.fp32_groups],
        }

    def _read_tensors(self, saved: Mapping[str, Any]) -> tuple[dict[str, Any], list[Tensor]]:
        """The optimizer's own state, and a master for each parameter."""
        check_keys("FP16_Optimizer's state", saved, ("optimizer_state_dict", "fp32_groups"))
        masters = [master for group in saved["fp32_groups"] for master in group]
        return saved["optimizer_state_dict"], masters
