"""Lets pickles find what has moved since a release wrote them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each module that is gone: the module that took over, and each name, old to new.
_MOVED = {
    "halfstep.core._subclass": ("halfstep.core.subclass", {"_new_instance": "_new_instance"}),
    "halfstep.amp._scale": ("halfstep.amp._scale_state", {"Rules": "Rules", "Scale": "Scale"}),
}


class _MovedModules:
    """Finds and loads a module of ``_MOVED``."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, cls) if name in _MOVED else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """None asks for an ordinary module."""

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        successor, names = _MOVED[module.__name__]
        for old, new in names.items():
            setattr(module, old, getattr(importlib.import_module(successor), new))


def find_moved_modules() -> None:
    if _MovedModules not in sys.meta_path:
        sys.meta_path.append(_MovedModules)
