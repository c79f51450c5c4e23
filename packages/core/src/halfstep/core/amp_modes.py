"""Lets fused ops step outside the torch modes that amp puts around a forward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec

import torch
from torch import Tensor

from halfstep.core import torch_private
from halfstep.core.torch_private import current_function_mode, has_function_mode, pop_function_mode

__all__ = ["is_avoidable", "outside_function_mode", "outside_modes"]

Arguments = ParamSpec("Arguments")


def is_avoidable(mode: object) -> bool:
    """Whether this is one of amp's modes or wrappers, which halfstep's own ops do not need."""
    return hasattr(mode, "avoidable_by_halfstep")


def outside_function_mode(op: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    """Run an op outside amp's function mode, which slows even the reading of a tensor's shape."""

    @functools.wraps(op)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
        if (
            torch.compiler.is_compiling()
            or not has_function_mode()
            or not is_avoidable(current_function_mode())
        ):
            return op(*args, **kwargs)
        with pop_function_mode():
            return op(*args, **kwargs)

    return wrapper


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """Suspend amp's function and dispatch modes, around ops that upcast their own inputs."""
    with contextlib.ExitStack() as left:
        if has_function_mode() and is_avoidable(current_function_mode()):
            left.enter_context(pop_function_mode())
        if is_avoidable(torch_private.current_dispatch_mode()):
            left.enter_context(torch_private.pop_dispatch_mode())
        yield
