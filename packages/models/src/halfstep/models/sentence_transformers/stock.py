"""Tells whether a module runs sentence-transformers' own code, with nothing watching its calls."""

import functools
import inspect
import re
import sys
from collections.abc import Container
from typing import Any

from torch import nn

from halfstep.core.amp_modes import is_kept_in_fp32
from halfstep.core.subclass import original_class
from halfstep.core.torch_private import call_hooks, has_call_hooks

__all__ = ["stock_name", "why_not_stock"]

_PACKAGE = "sentence_transformers"
_RELEASES = (5, 4), (7, 0)  # the first whose code was read, and the first that is not trusted
_WRAPPERS = (_PACKAGE, "halfstep", "torch")  # whose decorators may be around its methods
# The methods that handle a batch's outputs, or the mask that the pooling applies.
_HANDLES_OUTPUTS = re.compile("forward|embed_minibatch|_from_mask|^(__call__|encode|_inference)$")

# For each class: its members when it was last checked, and the first of them that is a patch.
_checked: dict[type, tuple[list[Any], str | None]] = {}


def stock_name(kind: type) -> str | None:
    """The name of a class of sentence-transformers, or None. Releases move them between files."""
    return kind.__qualname__ if kind.__module__.partition(".")[0] == _PACKAGE else None


def why_not_stock(module: nn.Module, names: Container[str | None]) -> str | None:
    """Why code other than that of these stock classes may see a call of the module. Or None."""
    return why_other_class(module, names) or why_watched(module)


def why_other_class(module: nn.Module, names: Container[str | None]) -> str | None:
    kind = original_class(module)
    if stock_name(kind) not in names:
        return f"{kind.__name__} is not code that halfstep knows"
    if not _is_known(release := sys.modules[_PACKAGE].__version__):
        return f"halfstep does not know sentence-transformers {release}"
    for base in filter(stock_name, kind.__mro__):
        if patched := _patched_member(base):
            return f"{base.__name__}.{patched} has been patched"
    return f"{kind.__name__} has a precision of its own" if is_kept_in_fp32(module) else None


def why_watched(module: nn.Module) -> str | None:
    """Why this instance of a stock class may show its outputs to other code. Or None."""
    kind: Any = original_class(module)
    # The Matryoshka and adaptive losses put a forward on the instance, and leave the old one there.
    for name in vars(module).keys() & _methods_of(kind):
        if not _is_stock_code(vars(module)[name]):
            return f"{kind.__name__}'s {name} has been replaced"
    if has_call_hooks(module) and not all(map(_is_ours, call_hooks(module))):
        return f"{kind.__name__} has a hook"
    return None


@functools.cache
def _is_known(release: str) -> bool:
    return _RELEASES[0] <= tuple(map(int, release.split(".")[:2])) < _RELEASES[1]


@functools.cache
def _methods_of(kind: type) -> set[str]:
    bases = filter(stock_name, kind.__mro__)
    return {name for base in bases for name in _own_methods(base)}


def _own_methods(kind: type) -> list[str]:
    names = filter(_HANDLES_OUTPUTS.search, vars(kind))
    return [name for name in names if callable(getattr(kind, name))]


def _patched_member(kind: type) -> str | None:
    members = [*vars(kind).values()]
    if kind not in _checked or _checked[kind][0] != members:
        patched = (name for name in _own_methods(kind) if not _is_stock_code(getattr(kind, name)))
        _checked[kind] = members, next(patched, None)
    return _checked[kind][1]


def _is_stock_code(function: Any) -> bool:
    """It goes by the globals, since ``functools.wraps`` gives a patch the original's module."""
    if inspect.ismethod(function):
        function = function.__func__
    if not inspect.isfunction(function):
        return stock_name(type(function)) is not None
    package = function.__globals__.get("__name__", "").partition(".")[0]
    if hasattr(function, "__wrapped__"):
        return package in _WRAPPERS and _is_stock_code(function.__wrapped__)
    return bool(package == _PACKAGE)


def _is_ours(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("halfstep.")
