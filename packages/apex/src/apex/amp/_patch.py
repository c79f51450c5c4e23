"""Changes an optimizer in place, since schedulers and trainers already hold it."""

import contextlib
import functools
import types
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from apex.amp._accumulator import GradientAccumulator, check_masters, load_masters
from apex.amp._amp_state import _amp_state
from apex.amp._casts import disable_casts
from apex.amp.scaler import LossScaler
from apex.parallel.LARC import LARC

_MASTERS_KEY = "fp32_masters"


def inner_optimizer(optimizer: Any) -> Any:
    """amp patches the optimizer inside a LARC, which is stepped through it."""
    return optimizer.optim if isinstance(optimizer, LARC) else optimizer


def patch_optimizer(optimizer: Optimizer, master_weights: bool) -> GradientAccumulator:
    """Make it skip after an overflow; with ``master_weights``, also step and save masters."""
    accumulator = optimizer._amp_stash = GradientAccumulator(optimizer, master_weights)  # type: ignore[attr-defined]

    def step(original: Any, *args: Any, **kwargs: Any) -> Any:
        closure = args[0] if args else kwargs.pop("closure", None)
        if callable(closure):
            if accumulator.masters():
                raise ValueError("a closure cannot be combined with master weights; use O1")
            args = (lambda: accumulator.until_finite(closure, _scalers()), *args[1:])
        accumulator.unscale_pending()
        # Some optimizers multiply matrices. A closure runs the model, so it keeps the casts.
        is_cast = _amp_state.casts_everywhere and not callable(closure)
        with disable_casts() if is_cast else contextlib.nullcontext():
            return accumulator.step(original, *args, **kwargs)

    def zero_grad(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        accumulator.forget()

    def state_dict(original: Any) -> Any:
        accumulator.refresh_masters()
        pairs = accumulator.pairs().items()
        masters = [None if master is param else master.detach() for param, master in pairs]
        return {**original(), _MASTERS_KEY: masters}

    def load_state_dict(original: Any, state_dict: Mapping[str, Any]) -> None:
        state, params = dict(state_dict), list(accumulator.pairs())
        saved = state.pop(_MASTERS_KEY, [None] * len(params))  # Apex did not save them
        check_masters(f"the saved {_MASTERS_KEY}", saved, params)
        values = {p: value for p, value in zip(params, saved, strict=True) if value is not None}
        accumulator.adopt(values)  # even for parameters that have been frozen since
        original(state)
        load_masters(list(values.values()), list(map(accumulator.pairs().__getitem__, values)))

    _wrap_methods(optimizer, step, zero_grad)
    if master_weights:
        accumulator.show_true_model_gradients()
        _wrap_methods(optimizer, state_dict, load_state_dict)
        # Scripts call Apex's private methods around their own edits of the masters.
        vars(optimizer).update(
            _lazy_init_maybe_master_weights=accumulator.refresh_masters,
            _master_params_to_model_params=accumulator.copy_masters_to_model,
        )
    return accumulator


def _scalers() -> list[LossScaler]:
    handles = [_amp_state.handle._default_scaler] if _amp_state.casts_everywhere else []
    return [*getattr(_amp_state, "loss_scalers", ()), *handles]


def _wrap_methods(optimizer: Optimizer, *wrappers: Any) -> None:
    """Each wrapper replaces the method of its name, and is given that method first."""

    def replacement(wrapper: Any, original: Any) -> types.MethodType:
        # An LR scheduler tags `step`, so wraps copies the tag. A later one needs a bound method.
        @functools.wraps(original, assigned=("__name__", "__doc__"))
        def method(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        del method.__wrapped__  # or inspect.signature would drop `self` twice
        return types.MethodType(method, optimizer)

    for wrapper in wrappers:
        name = wrapper.__name__
        setattr(optimizer, name, replacement(wrapper, getattr(optimizer, name)))
