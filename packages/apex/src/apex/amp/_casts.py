"""Turns autocast on and off, and casts the arguments of a program's own functions under O1."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from apex.amp._amp_state import _amp_state
from apex.amp._options import Options
from halfstep.amp.forward.policy import Cast, Precision, computing_in
from halfstep.core.torch_private import tree_leaves

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_contexts = contextlib.ExitStack()  # what `start_casting` has entered


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    """Run ops in the dtypes of their operands: inside a model's forward, or around it."""
    previous, _amp_state.casts_disabled = _amp_state.casts_disabled, True
    was_everywhere = _amp_state.casts_everywhere
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        _amp_state.casts_disabled = previous
        if was_everywhere and not _amp_state.casts_everywhere:  # torch has just put them back
            torch.set_autocast_enabled(_device_type(), False)


def half_function(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Under O1, cast the floating-point arguments to 16 bits."""
    return _casting(function, lambda half, _: half)


def float_function(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Under O1, cast the floating-point arguments to fp32, and compute in that."""
    return _casting(function, lambda *_: torch.float32)


def promote_function(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Under O1, cast the floating-point arguments to the widest dtype among them."""

    def widest(half: torch.dtype, arguments: Any) -> torch.dtype:
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
        return functools.reduce(torch.promote_types, dtypes or [half])

    return _casting(function, widest)


def register_half_function(module: object, name: str) -> None:
    """Apply :func:`half_function` to ``module.name``."""
    _register(module, name, half_function)


def register_float_function(module: object, name: str) -> None:
    """Apply :func:`float_function` to ``module.name``."""
    _register(module, name, float_function)


def register_promote_function(module: object, name: str) -> None:
    """Apply :func:`promote_function` to ``module.name``."""
    _register(module, name, promote_function)


def _register(module: object, name: str, decorate: Callable[[Any], Any]) -> None:
    if not callable(getattr(module, name, None)):
        raise ValueError(f"{module!r} has no function named {name!r}")
    setattr(module, name, decorate(getattr(module, name)))


def _casting(
    function: Callable[Arguments, Result], choose: Callable[[torch.dtype, Any], torch.dtype]
) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (half := _half_dtype()) is None:
            return function(*args, **kwargs)
        cast = Cast(choose(half, (args, kwargs)))
        args, kwargs = cast.of_arguments((), args, kwargs)
        try:
            with contextlib.nullcontext() if cast.dtype.itemsize == 2 else disable_casts():
                return function(*args, **kwargs)
        finally:
            cast.write_back()

    return wrapper


def _half_dtype() -> torch.dtype | None:
    """None unless functions are being cast."""
    if not _amp_state.allows_casts:
        return None
    options: Options | None = getattr(_amp_state, "opt_properties", None)
    if options and options.enabled and options.patch_torch_functions:
        return options.half_dtype
    return torch.float16 if _amp_state.casts_everywhere else None


def _device_type() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def start_casting() -> None:
    """For ``amp.init``: turn autocast on in this thread, until ``stop_casting``."""
    stop_casting()
    _contexts.enter_context(computing_in(Precision(torch.float16, True), [_device_type()]))
    _amp_state.casting_thread = threading.get_ident()


def stop_casting() -> None:
    if _amp_state.casting_thread not in (None, threading.get_ident()):
        raise RuntimeError("only the thread that called amp.init can end its casts")
    _contexts.close()
    _amp_state.casting_thread = None


def _stop_in_child() -> None:
    """A DataLoader's workers prepare data, which must not be rounded."""
    if _amp_state.casting_thread == threading.get_ident():
        stop_casting()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_stop_in_child)
