"""What the three FP16_Optimizers share: fp32 masters and a loss scale around an optimizer."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from apex.amp._accumulator import GradientAccumulator, accumulator_of, check_masters, load_masters
from apex.amp._patch import inner_optimizer
from apex.amp.scaler import LossScaler
from apex.migrations import restore_fp16_optimizer
from halfstep.amp.weights.masters import check_swappable
from halfstep.core.optimizer_state.interrupts import forget_unfinished_step
from halfstep.core.optimizer_state.optimizer_kind import check_same_kind


def _of_optimizer(name: str) -> Any:
    """A property that forwards to the wrapped optimizer's attribute."""
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class OptimizerWrapper:
    """Wraps an optimizer, and replaces the 16-bit parameters in its groups with fp32 masters."""

    _dynamic_defaults: Mapping[str, Any] = {}  # arguments of LossScaler
    param_groups, state = _of_optimizer("param_groups"), _of_optimizer("state")
    __setstate__ = restore_fp16_optimizer

    def __init__(
        self,
        init_optimizer: Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        inner = inner_optimizer(init_optimizer)
        check_swappable(inner)  # which also refuses what is not a torch optimizer
        if accumulator_of(init_optimizer) is not None:
            raise RuntimeError(
                "this optimizer went through amp.initialize; use only one of the two"
            )
        if dynamic_loss_scale:
            arguments = {**self._dynamic_defaults, **(dynamic_loss_args or {})}
            self.loss_scaler = LossScaler("dynamic", **arguments)
        else:
            self.loss_scaler = LossScaler(static_loss_scale)
        self.optimizer = init_optimizer
        self.verbose = verbose
        self.overflow = False
        self._accumulator = GradientAccumulator(inner, master_weights=True)

    @property
    def dynamic_loss_scale(self) -> bool:
        return self.loss_scaler.dynamic

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler._loss_scale = value

    def zero_grad(self, set_grads_to_None: bool = True, *, set_to_none: bool | None = None) -> None:
        self.optimizer.zero_grad(set_grads_to_None if set_to_none is None else set_to_none)
        self._accumulator.forget()
        self._accumulator.skips_step = False

    def _unscale(self) -> None:
        self._accumulator.unscale(self.loss_scaler)
        self._accumulator.skips_step |= self.loss_scaler.update_scale()
        self.overflow = self._accumulator.skips_step

    def _step(self, *arguments: Any) -> Any:
        if self._accumulator.skips_step and self.verbose:
            print(f"Overflow: skipping the step; the loss scale is now {self.loss_scale:g}")
        return self._accumulator.step(self.optimizer.step, *arguments)

    def _load(self, state: dict[str, Any], name: str, saved: Any, masters: list[Tensor]) -> None:
        """Load the optimizer's own state and the masters, once those are known to fit."""
        check_masters(name, saved, masters)
        check_same_kind(state, self._accumulator.optimizer)
        self.optimizer.load_state_dict(state)
        load_masters(saved, masters)
        forget_unfinished_step(self._accumulator.optimizer)
