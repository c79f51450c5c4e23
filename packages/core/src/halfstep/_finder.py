"""An import hook that resolves old pickles' module names, and explains a missing package.

A package whose modules have moved has a ``migrations`` module. ``MOVED`` maps each old module name
to the new one. ``REPLACED`` maps ``"old module:name"`` to an object that was renamed too.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from halfstep._packages import EXTRAS


class LastFinder:
    """Last on ``sys.meta_path``, so it is asked only for modules that do not exist."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in EXTRAS:
            # No `name=`: with it, `from halfstep import amp` swaps this message for Python's own.
            raise ModuleNotFoundError(
                f"{name} is not installed. Add the '{EXTRAS[name]}' extra: "
                f'run pip install ".[{EXTRAS[name]}]" in the halfstep checkout.'
            )
        is_moved = name in getattr(_migrations_of(name), "MOVED", ())
        return ModuleSpec(name, cls, is_package=True) if is_moved else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """Return None, so that Python creates an ordinary module."""

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        migrations = _migrations_of(old := module.__name__)
        successor = importlib.import_module(migrations.MOVED[old])
        replaced = getattr(migrations, "REPLACED", {})
        module.__getattr__ = lambda name: replaced.get(f"{old}:{name}") or getattr(successor, name)  # type: ignore[method-assign]


def _migrations_of(name: str) -> Any:
    """The ``migrations`` module of the package that this name is in, or None."""
    top, *parts = name.split(".")
    if top not in ("halfstep", "apex") or len(parts) < 2:
        return None
    package = f"halfstep.{parts[0]}" if top == "halfstep" else "apex"
    migrations = f"{package}.migrations"
    path = getattr(sys.modules.get(package), "__path__", [])
    return importlib.import_module(migrations) if PathFinder.find_spec(migrations, path) else None
