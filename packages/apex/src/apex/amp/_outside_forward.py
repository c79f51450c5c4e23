"""Lets a program call a model's layers and methods itself, with 16-bit values beside fp32 ones.

Apex's O1 cast in the whole process. Here, what mixes dtypes outside forward computes in fp32.
Layers keep their classes, since programs compare those. Pickled models refer to this module.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from apex.amp._amp_state import _amp_state
from halfstep.amp.policy import Cast, entry_points, is_in_forward, widening_mode
from halfstep.core.subclass import original_class
from halfstep.core.tensors import HALF_DTYPES
from halfstep.core.torch_private import call_in_replicas, is_in_backward, tree_leaves

_IS_HOOKED = "_halfstep_is_hooked"


def widen_outside_forward(model: nn.Module, has_fp32_weights: bool) -> None:
    """Wrap all public methods; and with fp32 weights, hook all layers."""
    wrapped = set(entry_points(model).values())
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule) or next(module.parameters(), None) is None:
            continue
        if has_fp32_weights and module not in wrapped and _IS_HOOKED not in vars(module):
            vars(module)[_IS_HOOKED] = True
            module.register_forward_pre_hook(_widen_arguments, with_kwargs=True)
            if not _is_torchs(original_class(module)):  # those write to no argument
                module.register_forward_hook(_write_back)
        if methods := {name: _Method(module, name) for name in _own_methods(module)}:
            vars(module).update(methods)
            call_in_replicas(module, _drop_methods)


def _is_left_alone() -> bool:
    """Inside a forward, a layer runs as it is told, also when checkpointing repeats it."""
    return (
        torch.compiler.is_compiling()
        or torch.is_autocast_enabled("cuda")
        or torch.is_autocast_enabled("cpu")
        or _amp_state.casts_disabled
        or is_in_backward()
    )


class _Widened(tuple[Any, ...]):
    """A call's arguments, which take their cast along from the first hook to the second."""

    cast: Cast


def _widen_arguments(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if _is_left_alone() or is_in_forward():
        return None
    leaves = tree_leaves((args, kwargs))
    if not any(isinstance(leaf, Tensor) and leaf.dtype in HALF_DTYPES for leaf in leaves):
        return None
    if any(param.dtype in HALF_DTYPES for param in module.parameters()):
        return None
    cast = Cast(torch.float32)
    args, kwargs = cast.of_arguments((), args, kwargs)
    args = _Widened(args)
    args.cast = cast
    return args, kwargs


def _write_back(module: nn.Module, args: Any, output: Any) -> None:
    if isinstance(args, _Widened):
        args.cast.write_back()


class _Method:
    """Stands for a bound method. Unlike a closure, it follows its module into a copy or pickle."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.__self__, self.__name__ = module, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = getattr(type(self.__self__), self.__name__)
        if _is_left_alone():
            return method(self.__self__, *args, **kwargs)
        with widening_mode():
            return method(self.__self__, *args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)  # transformers reads the defining class from this

    @property
    def __func__(self) -> Any:
        return getattr(type(self.__self__), self.__name__)

    @property
    def __wrapped__(self) -> Any:
        """For ``inspect.signature``."""
        return self.__func__.__get__(self.__self__)


for _helper in (_widen_arguments, _write_back, _Method):
    _helper.avoidable_by_halfstep = True  # type: ignore[union-attr]


def _own_methods(module: nn.Module) -> list[str]:
    """The public methods that its class adds to nn.Module's, unless they have been replaced."""
    kind = original_class(module)
    names = {name for base in kind.__mro__ if not _is_torchs(base) for name in vars(base)}
    names -= vars(module).keys()
    public = sorted(name for name in names if not (name[0] == "_" or hasattr(nn.Module, name)))
    return [name for name in public if inspect.isfunction(inspect.getattr_static(kind, name))]


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.")


def _drop_methods(replica: nn.Module) -> None:
    """They would run the weights of the module that was copied."""
    for name in [name for name, value in vars(replica).items() if isinstance(value, _Method)]:
        del vars(replica)[name]
