"""Mixed-precision training for PyTorch.

The ops live in separately installed packages, such as ``halfstep.amp``. This module chooses what
they run on.
"""

import sys as _sys
import typing as _typing

from halfstep._finder import LastFinder as _LastFinder
from halfstep._version import __version__

__all__ = ["__version__", "backend_for", "set_backend"]

if _typing.TYPE_CHECKING:
    from halfstep.core._backend_mode import backend_for, set_backend
else:
    # These two import torch, and `halfstep doctor` must start even where that fails or crashes.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'halfstep' has no attribute {name!r}")
        from halfstep.core import _backend_mode

        return globals().setdefault(name, getattr(_backend_mode, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


if _LastFinder not in _sys.meta_path:
    _sys.meta_path.append(_LastFinder)
