"""Mixed-precision training for PyTorch.

The ops live in separately installed packages: ``halfstep.normalization``, ``halfstep.xentropy``,
``halfstep.optimizers`` and ``halfstep.amp``. This module chooses what they run on.
"""

from halfstep._extras import explain_missing_packages as _explain_missing_packages
from halfstep._version import __version__
from halfstep.core._backend import backend_for, set_backend

__all__ = ["__version__", "backend_for", "set_backend"]

_explain_missing_packages()
