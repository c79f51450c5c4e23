"""Explains Apex names that are not implemented, in errors that feature checks still catch."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from typing import Any

import halfstep  # noqa: F401  Its own finder knows modules that have moved, so it must come first.


def _explanation(name: str) -> str:
    return (
        f"{name} is out of scope for halfstep, which provides this apex package; "
        "halfstep's docs/apex.md lists what it has"
    )


def explain_missing(module: str) -> Callable[[str], Any]:
    """A module's ``__getattr__``. It also imports a submodule at its first use."""

    # Python asks the finders about `from module import name` only if the module has a path.
    vars(sys.modules[module]).setdefault("__path__", [])

    def find(name: str) -> Any:
        path = f"{module}.{name}"
        if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(path):
            return importlib.import_module(path)
        raise AttributeError(_explanation(path))

    return find


def _is_importing() -> bool:
    """Whether this is a real import, and not ``importlib.util.find_spec``, which expects None."""
    finders_caller = traceback.extract_stack(limit=4)[0]
    return finders_caller.name == "_find_and_load_unlocked"


class _ExplainingFinder:
    """Last on ``sys.meta_path``, so it is asked only for modules that do not exist."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith(("apex.", "fused_adam_cuda.")) and _is_importing():
            # No `name=`: with it, `from apex import x` swaps this message for Python's own.
            raise ModuleNotFoundError(_explanation(name))


sys.meta_path.append(_ExplainingFinder)
