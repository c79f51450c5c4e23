"""An import hook of last resort: it redirects moved modules, and explains missing packages."""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType

from halfstep._packages import EXTRAS

# Old pickles name these modules. Each has its successor, and the names that changed.
_MOVED = {
    "halfstep.core._subclass": ("halfstep.core.subclass", {}),
    "halfstep.amp._scale": ("halfstep.amp.scale_state", {"Scale": "ScaleState"}),
    "halfstep.amp._masters": ("halfstep.amp.masters", {}),
    "halfstep.amp._measure": ("halfstep.amp.tensor_norms", {}),
    "halfstep.amp._verdict": ("halfstep.amp.engine", {"Verdict": "GradientCheck"}),
    "apex.amp._stash": ("apex.amp._accumulator", {"Stash": "GradientAccumulator"}),
}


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
        return ModuleSpec(name, cls) if name in _MOVED else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """None asks for an ordinary module."""

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        successor, renamed = _MOVED[module.__name__]
        found = importlib.import_module(successor)
        module.__getattr__ = lambda name: getattr(found, renamed.get(name, name))  # type: ignore[method-assign]
