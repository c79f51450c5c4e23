"""Refuses a plain ``optimizer.step()`` that would go around MixedPrecision and train wrongly."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

from halfstep.amp.weights.masters import swapped_into, weights_of, with_inner
from halfstep.core.torch_private import (
    OWN_HOOK,
    set_takes_grad_scaler,
    step_pre_hooks,
    takes_grad_scaler,
)

_HINT = (
    "Call mp.backward(loss) in place of loss.backward(), and mp.step() in place of "
    "optimizer.step(). With transformers' Trainer or Lightning, use halfstep.integrations "
    "in place of MixedPrecision. mp.release() makes the optimizer an ordinary one again"
)


class _GradScalerQuestion:
    """Just before a step, GradScaler asks whether the optimizer unscales by itself.

    This answers no, and notes the question, which is the only trace that GradScaler leaves.
    """

    was_asked = False

    def __bool__(self) -> bool:
        self.was_asked = True
        return False


class StepGuard:
    """A hook before each step of an optimizer. Pickled optimizers refer to this class by name."""

    def __init__(
        self, optimizer: Optimizer, *, scales: bool, clips: bool, hint: str | None
    ) -> None:
        self._scales, self._clips, self._hint = scales, clips, hint
        self.is_open = False  # while halfstep itself steps the optimizer
        self._prepare: Callable[[], Callable[[], None] | None] | None = None
        self._install(optimizer)

    def prepare_with(self, method: Callable[[], None]) -> None:
        """Call this method, while its object lives, before each step that is let through."""
        self._prepare = weakref.WeakMethod(method)

    def _install(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)  # a cycle would keep its state in memory
        for each in with_inner(optimizer):
            step_pre_hooks(each)[OWN_HOOK] = self
        vars(optimizer)["__getstate__"] = self._state_of_optimizer
        self._asked = _GradScalerQuestion()
        if not takes_grad_scaler(optimizer):
            set_takes_grad_scaler(optimizer, self._asked)

    def _state_of_optimizer(self) -> dict[str, Any]:
        """torch pickles no hooks, nor what ties masters to their weights. A copy needs both."""
        optimizer: Any = self._optimizer()
        kind: Any = type(optimizer)
        state = {**kind.__getstate__(optimizer), "_halfstep_guard": self}
        state.pop("__getstate__", None)
        return state | ({"zero_grad": optimizer.zero_grad} if swapped_into(optimizer) else {})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_optimizer": self._optimizer(), "is_open": False, "_prepare": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._install(state["_optimizer"])

    def __call__(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        was_asked, self._asked.was_asked = self._asked.was_asked, False
        if self.is_open:
            return
        has_closure = any(map(callable, (*args, *kwargs.values())))
        # Some programs step once with no gradients, only to keep a scheduler from warning.
        if has_closure or any(param.grad is not None for param in weights_of(optimizer)):
            is_given_scale = "found_inf" in vars(optimizer) or "grad_scaler" in kwargs
            self._check_nothing_is_left_out(is_scaled=was_asked or is_given_scale)
        self._prepare_step()

    def check_scaler_can_step(self) -> None:
        """A loss scaler of the user's own takes care of the scale, but of nothing else."""
        self._check_nothing_is_left_out(is_scaled=True)
        self._prepare_step()

    def _check_nothing_is_left_out(self, is_scaled: bool) -> None:
        optimizer = self._optimizer()
        if optimizer and (swapped := swapped_into(optimizer)) and swapped.stands_for_weights():
            missed = "give its fp32 masters no gradients"
        elif self._clips:
            missed = "ignore MixedPrecision's max_grad_norm"
        elif self._scales and not is_scaled:
            missed = "ignore the loss scale, and any overflow"
        else:
            return
        raise RuntimeError(
            f"stepping this optimizer by itself would {missed}. {self._hint or _HINT}"
        )

    def _prepare_step(self) -> None:
        if self._prepare is not None and (prepare := self._prepare()) is not None:
            prepare()


def guard_of(optimizer: Optimizer) -> StepGuard | None:
    return step_pre_hooks(optimizer).get(OWN_HOOK)


def remove_guard(optimizer: Optimizer) -> None:
    for each in with_inner(optimizer):
        step_pre_hooks(each).pop(OWN_HOOK, None)
    for name in ("__getstate__", "_halfstep_guard"):
        vars(optimizer).pop(name, None)
    for name in [k for k, value in vars(optimizer).items() if type(value) is _GradScalerQuestion]:
        delattr(optimizer, name)


@contextlib.contextmanager
def past_the_guard(optimizer: Optimizer) -> Iterator[None]:
    if (guard := guard_of(optimizer)) is None or guard.is_open:
        yield
        return
    guard.is_open = True
    try:
        yield
    finally:
        guard.is_open = guard._asked.was_asked = False
