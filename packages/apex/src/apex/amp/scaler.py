"""Apex's LossScaler, on halfstep's scale state. Checkpoints name this module and class."""

import warnings
from typing import Any

import torch
from torch import Tensor

from halfstep.amp.step.scale_state import Rules, ScaleState, check_scale
from halfstep.core.optimizer_state.saved_state import saved_number

# Apex has no floor by default. Below this one, a gradient of 1 is zero in fp16.
_DEFAULT_FLOOR = 2.0**-24
_SKIPS_AT_FLOOR = 10  # warn after this many skipped steps in a row at the lowest scale


class LossScaler:
    """A static scale, or for ``loss_scale="dynamic"`` one that follows the overflows.

    The scale stays on the host, since every decision to skip a step is made there.
    """

    def __init__(
        self,
        loss_scale: float | str,
        init_scale: float = 2.0**16,
        scale_factor: float = 2.0,
        scale_window: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float = 2.0**24,
    ) -> None:
        self.dynamic = loss_scale == "dynamic"
        floor = min_loss_scale or _DEFAULT_FLOOR
        if self.dynamic:
            for name, value in (
                ("init_scale", init_scale),
                ("min_loss_scale", floor),
                ("max_loss_scale", max_loss_scale),
            ):
                check_scale(name, value)
            if not scale_factor > 1:
                raise ValueError(f"scale_factor must be above 1, got {scale_factor}")
            start = max(min(init_scale, max_loss_scale), floor)
        else:
            check_scale("loss_scale", loss_scale)  # type: ignore[arg-type]
            start = floor = max_loss_scale = float(loss_scale)
        factors = scale_factor, 1 / scale_factor
        rules = Rules(*factors, scale_window, floor, max_loss_scale, _SKIPS_AT_FLOOR)
        self._state = ScaleState(start, rules)
        # Not zero once an overflow has been seen. Scripts that unscale by hand swap in their own.
        self._overflow_buf: Tensor = torch.zeros(1, dtype=torch.int32, device="cpu")
        self._overflowed = False

    def loss_scale(self) -> float:
        return self._loss_scale

    @property
    def _loss_scale(self) -> float:
        return self._state.value.item()

    @_loss_scale.setter
    def _loss_scale(self, value: float) -> None:
        check_scale("the loss scale", float(value))
        self._state.value.fill_(float(value))

    @property
    def _unskipped(self) -> int:
        return int(self._state.good_steps)

    @_unskipped.setter
    def _unskipped(self, count: int) -> None:
        last = self._state.rules.growth_interval - 1
        self._state.good_steps.fill_(min(int(saved_number("unskipped", count)), last))

    @property
    def _scale_seq_len(self) -> int:
        return self._state.rules.growth_interval

    @_scale_seq_len.setter
    def _scale_seq_len(self, count: int) -> None:
        # Scripts write a huge float, or inf, to stop the growth.
        self._state.change_rules(growth_interval=int(min(count, 2**31 - 1)))

    @property
    def _min_loss_scale(self) -> float:
        return self._state.rules.min_scale

    @_min_loss_scale.setter
    def _min_loss_scale(self, value: float | None) -> None:
        if self.dynamic:
            self._state.change_rules(min_scale=value or _DEFAULT_FLOOR)

    @property
    def _max_loss_scale(self) -> float:
        return self._state.rules.max_scale

    @_max_loss_scale.setter
    def _max_loss_scale(self, value: float) -> None:
        if self.dynamic:
            self._state.change_rules(max_scale=value)

    @property
    def _has_overflow(self) -> bool:
        """Whether the last pass overflowed. Setting it marks the current pass."""
        return self._overflowed

    @_has_overflow.setter
    def _has_overflow(self, overflowed: bool) -> None:
        self._overflowed = bool(overflowed)
        self._overflow_buf.fill_(self._overflowed)

    def clear_overflow_state(self) -> None:
        self._has_overflow = False

    def update_scale(self) -> bool:
        """Update the scale after a backward pass, and return whether that overflowed."""
        overflowed = self._overflowed = bool(self._overflow_buf.any())
        self._overflow_buf = torch.zeros_like(self._overflow_buf)
        self._state.update(torch.tensor(overflowed, device="cpu"))
        if self._state.has_diverged():
            warnings.warn(
                f"gradients keep overflowing at the lowest loss scale, {self._loss_scale:g}, so "
                "no step is being taken. Check the data and the loss for NaN, or lower the "
                f"{'learning rate' if self.dynamic else 'learning rate or the static loss scale'}.",
                RuntimeWarning,
                stacklevel=2,
            )
        return overflowed

    def __getstate__(self) -> dict[str, Any]:
        rules = self._state.rules
        return {
            "dynamic": self.dynamic,
            "_loss_scale": self._loss_scale,
            "_min_loss_scale": rules.min_scale,
            "_max_loss_scale": rules.max_scale,
            "_scale_factor": rules.growth_factor,
            "_scale_seq_len": rules.growth_interval,
            "_unskipped": self._unskipped,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load the attributes that Apex's own class pickles."""
        LossScaler.__init__(
            self,
            "dynamic" if state["dynamic"] else state["_loss_scale"],
            state["_loss_scale"],
            state.get("_scale_factor", 2.0),
            state["_scale_seq_len"],
            state.get("_min_loss_scale"),
            state.get("_max_loss_scale", 2.0**24),
        )
        self._unskipped = state["_unskipped"]


# torch.load refuses classes that it has not been told are plain data.
torch.serialization.add_safe_globals([LossScaler])
