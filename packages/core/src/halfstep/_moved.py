"""Lets pickles find what has moved since a release wrote them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each module that is gone: the module that took over, and the names that changed.
_MOVED = {
    "halfstep.core._subclass": ("halfstep.core.subclass", {}),
    "halfstep.amp._scale": ("halfstep.amp.scale_state", {"Scale": "ScaleState"}),
    "halfstep.amp._masters": ("halfstep.amp.masters", {}),
    "halfstep.amp._measure": ("halfstep.amp.tensor_norms", {}),
    "halfstep.amp._verdict": ("halfstep.amp._gradient_check", {"Verdict": "GradientCheck"}),
    "apex.amp._stash": ("apex.amp._accumulator", {"Stash": "GradientAccumulator"}),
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
        successor, renamed = _MOVED[module.__name__]
        found = importlib.import_module(successor)
        module.__getattr__ = lambda name: getattr(found, renamed.get(name, name))  # type: ignore[method-assign]


def find_moved_modules() -> None:
    if _MovedModules not in sys.meta_path:
        sys.meta_path.append(_MovedModules)
