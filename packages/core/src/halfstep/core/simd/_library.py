"""One package's SIMD kernels, built or taken from the cache at the first call."""

import importlib.util
import os
import tempfile
import threading
import warnings
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from halfstep.core._errors import KernelsUnavailableError
from halfstep.core.simd import _cache
from halfstep.core.simd._build import Recipe, build, read_sources
from halfstep.core.simd._team import team
from halfstep.core.simd._toolchain import find_compiler, vector_width

# One lock for each process id: a fork may copy a held lock, which the child could never release.
_locks: dict[int, threading.Lock] = {}


class Library:
    """The functions that ``HALFSTEP_KERNEL`` marks in a package's ``.cpp`` files.

    ``call`` takes a kernel's arguments, without the leading ``Team``. A tensor or None becomes an
    ``Array``::

        Library("amp").call("scaled_norms", sources, targets, multiplier, norms)
    """

    def __init__(self, package: str) -> None:
        self.package = package
        self._module: ModuleType | None = None

    def call(self, kernel: str, *arguments: object) -> Any:
        return getattr(self._module or self.load(), kernel)(team(), *arguments)

    def load(self) -> ModuleType:
        with _locks.setdefault(os.getpid(), threading.Lock()):
            if self._module is None:
                self._module = self._find_or_build()
            return self._module

    def _find_or_build(self) -> ModuleType:
        recipe = Recipe(self.package, read_sources(self.package), find_compiler(), vector_width())
        stem = f"{self.package}-{recipe.width}-{recipe.key()}"
        if cached := _cache.find(stem):
            return self._import(cached)
        try:
            with tempfile.TemporaryDirectory(
                prefix="halfstep-build-", ignore_cleanup_errors=True
            ) as folder:
                built = build(recipe, Path(folder).absolute())
                _try_to_keep(stem, built)
                return self._import(_cache.find(stem) or built)
        except OSError as error:
            raise KernelsUnavailableError(
                f"the {self.package} kernels cannot be built ({error}); "
                "check that ninja runs, and that TMPDIR is a writable folder with free space"
            ) from error

    def _import(self, path: Path) -> ModuleType:
        # pybind11 keeps one module for each name, so the name must tell two builds apart.
        loader = ExtensionFileLoader(f"{path.stem}.halfstep_{self.package}", str(path))
        spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
        assert spec is not None
        try:
            module = importlib.util.module_from_spec(spec)
            loader.exec_module(module)
        except ImportError as error:
            raise KernelsUnavailableError(
                f"the {self.package} kernels were built but do not load ({error}); set "
                "HALFSTEP_CACHE_DIR to a folder that is not mounted noexec, or CXX to a compiler "
                "that matches this Python"
            ) from error
        return module


def _try_to_keep(stem: str, module: Path) -> None:
    try:
        _cache.publish(stem, module)
    except OSError as error:
        warnings.warn(
            f"halfstep cannot write to its cache ({error}), so each process builds its SIMD "
            "kernels again; set HALFSTEP_CACHE_DIR to a writable folder",
            RuntimeWarning,
            stacklevel=2,
        )
