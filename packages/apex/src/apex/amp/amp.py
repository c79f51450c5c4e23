"""Apex's API of 2018: ``init``, and decorators that set a function's precision under O1."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from apex.amp._amp_state import _amp_state
from apex.amp._casts import disable_casts
from apex.amp._options import Options
from apex.amp.frontend import initialize, load_state_dict, state_dict  # noqa: F401  As in Apex.
from apex.amp.handle import AmpHandle, NoOpHandle
from halfstep.amp.forward.policy import Cast
from halfstep.core.torch_private import tree_leaves

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> NoOpHandle:
    """Turn on autocast to fp16 in this thread, until the handle's ``_deactivate()``.

    It covers CUDA tensors, or on a machine with no GPU, CPU tensors::

        handle = amp.init()
        with handle.scale_loss(model(batch).mean(), optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()

    Args:
        enable_caching: casts of weights are never kept, so none can go stale.
        allow_banned: ``binary_cross_entropy`` always runs in fp32.
    """
    if not enabled:
        return NoOpHandle()
    handle = AmpHandle(loss_scale, enable_caching, verbose)
    handle._activate(everywhere=True)
    return handle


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
