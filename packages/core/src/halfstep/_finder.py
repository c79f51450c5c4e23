"""An import hook of last resort: it serves old pickles' modules, and explains missing packages.

A package whose modules have moved has a ``migrations`` module. Its ``MOVED`` gives the successor of
each old module, and its ``REPLACED`` the object for each ``"old module:name"`` that is not in that.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from halfstep._packages import EXTRAS


class LastFinder:
    """Stands at the end of ``sys.meta_path``."""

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
        """None asks for an ordinary module."""

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        migrations = _migrations_of(old := module.__name__)
        successor = importlib.import_module(migrations.MOVED[old])
        replaced = getattr(migrations, "REPLACED", {})
        module.__getattr__ = lambda name: replaced.get(f"{old}:{name}") or getattr(successor, name)  # type: ignore[method-assign]


def _migrations_of(name: str) -> Any:
    """Those of the package that would hold this module, or None."""
    top, *parts = name.split(".")
    if top not in ("halfstep", "apex") or len(parts) < 2:
        return None
    package = f"halfstep.{parts[0]}" if top == "halfstep" else "apex"
    migrations = f"{package}.migrations"
    path = getattr(sys.modules.get(package), "__path__", [])
    return importlib.import_module(migrations) if PathFinder.find_spec(migrations, path) else None
