"""Refuses a plain ``optimizer.step()`` that would go around MixedPrecision and train wrongly."""

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from halfstep.amp.masters import swapped_into
from halfstep.core.torch_private import OWN_HOOK, step_pre_hooks

_CURE = (
    "Call mp.backward(loss) in place of loss.backward(), and mp.step() in place of "
    "optimizer.step(). With transformers' Trainer or Lightning, use halfstep.integrations "
    "in place of MixedPrecision. mp.release() makes the optimizer an ordinary one again"
)


class StepGuard:
    """A hook before each step of an optimizer. Pickled optimizers refer to this class by name."""

    def __init__(self, optimizer: Optimizer, *, scales: bool, clips: bool) -> None:
        self._scales, self._clips = scales, clips
        self.is_open = False  # while halfstep itself steps the optimizer
        self._install(optimizer)

    def _install(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)  # a cycle would keep its state in memory
        for each in _with_inner(optimizer):
            step_pre_hooks(each)[OWN_HOOK] = self
        vars(optimizer)["__getstate__"] = self._state_of_optimizer

    def _state_of_optimizer(self) -> dict[str, Any]:
        """torch pickles no hooks, nor what ties masters to their weights. A copy needs both."""
        optimizer: Any = self._optimizer()
        kind: Any = type(optimizer)
        state = {**kind.__getstate__(optimizer), "_halfstep_guard": self}
        state.pop("__getstate__", None)
        return state | ({"zero_grad": optimizer.zero_grad} if swapped_into(optimizer) else {})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_optimizer": self._optimizer(), "is_open": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._install(state["_optimizer"])

    def __call__(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self.is_open:
            return
        self.check_scaler_can_step()
        if self._scales and not _is_inside_grad_scaler():
            raise RuntimeError(f"optimizer.step() would ignore the loss scale. {_CURE}")

    def check_scaler_can_step(self) -> None:
        """A loss scaler of the user's own takes care of the scale, but of nothing else."""
        optimizer = self._optimizer()
        if optimizer and (swapped := swapped_into(optimizer)) and swapped.stands_for_weights():
            raise RuntimeError(
                f"this optimizer holds fp32 masters, which only mp.step() gives gradients. {_CURE}"
            )
        if self._clips:
            raise RuntimeError(f"only mp.step() clips to MixedPrecision's max_grad_norm. {_CURE}")


def guard_of(optimizer: Optimizer) -> StepGuard | None:
    return step_pre_hooks(optimizer).get(OWN_HOOK)


def remove_guard(optimizer: Optimizer) -> None:
    for each in _with_inner(optimizer):
        step_pre_hooks(each).pop(OWN_HOOK, None)
    for name in ("__getstate__", "_halfstep_guard"):
        vars(optimizer).pop(name, None)


@contextlib.contextmanager
def past_the_guard(optimizer: Optimizer) -> Iterator[None]:
    if (guard := guard_of(optimizer)) is None or guard.is_open:
        yield
        return
    guard.is_open = True
    try:
        yield
    finally:
        guard.is_open = False


def _with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """A wrapper that skips Optimizer's constructor runs no hooks, but the optimizer in it does."""
    return [optimizer, *(each for each in vars(optimizer).values() if isinstance(each, Optimizer))]


def _is_inside_grad_scaler() -> bool:
    """torch's GradScaler leaves no mark on an optimizer that it steps."""
    frame, module = inspect.currentframe(), torch.amp.GradScaler.__module__
    while frame is not None and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None
