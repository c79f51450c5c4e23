"""Changes an optimizer in place, since schedulers and trainers already hold it."""

import functools
import types
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from apex.amp._amp_state import _amp_state
from apex.amp._stash import Stash, check_masters, load_masters

_MASTERS_KEY = "fp32_masters"


def stash_of(optimizer: Optimizer) -> Stash | None:
    stash: Stash | None = getattr(optimizer, "_amp_stash", None)
    return stash


def patch_optimizer(optimizer: Optimizer, master_weights: bool) -> None:
    """Make it skip after an overflow; with ``master_weights``, also step and save masters."""
    stash = optimizer._amp_stash = Stash(optimizer, master_weights)  # type: ignore[attr-defined]

    def step(original: Any, *args: Any, **kwargs: Any) -> Any:
        closure = args[0] if args else kwargs.pop("closure", None)
        if callable(closure):
            if stash.masters():
                raise ValueError("a closure cannot be combined with master weights; use O1")
            args = (lambda: stash.until_finite(closure, _amp_state.loss_scalers), *args[1:])
        stash.settle()
        return stash.step(lambda: original(*args, **kwargs))

    def zero_grad(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        stash.forget()

    def state_dict(original: Any) -> Any:
        stash.refresh_masters()
        pairs = stash.pairs().items()
        masters = [None if master is param else master.detach() for param, master in pairs]
        return {**original(), _MASTERS_KEY: masters}

    def load_state_dict(original: Any, state_dict: Mapping[str, Any]) -> None:
        state, params = dict(state_dict), list(stash.pairs())
        saved = state.pop(_MASTERS_KEY, [None] * len(params))  # Apex did not save them
        check_masters(f"the saved {_MASTERS_KEY}", saved, params)
        values = {p: value for p, value in zip(params, saved, strict=True) if value is not None}
        stash.adopt(values)  # some may be frozen now
        original(state)
        load_masters(list(values.values()), list(map(stash.pairs().__getitem__, values)))

    _wrap_methods(optimizer, step, zero_grad)
    if master_weights:
        _wrap_methods(optimizer, state_dict, load_state_dict)


def _wrap_methods(optimizer: Optimizer, *wrappers: Any) -> None:
    """Each wrapper replaces the method of its name, and is given that method first."""

    def replacement(wrapper: Any, original: Any) -> types.MethodType:
        # A scheduler made earlier looks for its mark on step; one made later needs a bound method.
        @functools.wraps(original, assigned=("__name__", "__doc__"))
        def method(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        del method.__wrapped__  # the signature of a bound original would lose another argument
        return types.MethodType(method, optimizer)

    for wrapper in wrappers:
        name = wrapper.__name__
        setattr(optimizer, name, replacement(wrapper, getattr(optimizer, name)))
